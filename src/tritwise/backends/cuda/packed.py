"""The product with a quantised matrix, for the public call and for plans alike."""

from tritwise.backends.cuda import tiles
from tritwise.backends.cuda.gemm import gemm
from tritwise.backends.cuda.gemv import gemv
from tritwise.backends.cuda.gpu import Gpu
from tritwise.backends.cuda.operands import Epilogue, Source, Target
from tritwise.backends.cuda.rotation import Signs, rotate
from tritwise.backends.cuda.weights import CudaPacked
from tritwise.plan import Rule


def packed_product(
    gpu: Gpu,
    source: Source,
    w: CudaPacked,
    rule: Rule,
    target: Target,
    epilogue: Epilogue = "store",
    signs: Signs | None = None,
) -> None:
    if signs and rule != "int8":
        source, signs = Source.of(rotate(gpu, source, signs)), None
    tile = tiles.choose(gpu, w.layout, w.fits_float16, rule, source.x.shape[0], w.shape[0])
    if isinstance(tile, tiles.VectorTile):
        gemv(gpu, source, w, rule, target, epilogue, tile, signs)
    else:
        gemm(gpu, source, w, rule, target, epilogue, tile, signs)
