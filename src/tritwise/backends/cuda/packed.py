"""The product with a quantised matrix, for the public call and for plans alike."""

from tritwise.backends.cuda import tiles
from tritwise.backends.cuda.gemm import gemm
from tritwise.backends.cuda.gemv import gemv
from tritwise.backends.cuda.gpu import Gpu, Launch
from tritwise.backends.cuda.operands import Epilogue, Source, Target
from tritwise.backends.cuda.weights import CudaPacked
from tritwise.plan import Rule


def packed_product(
    gpu: Gpu, source: Source, w: CudaPacked, rule: Rule, target: Target, epilogue: Epilogue = "store"
) -> Launch | None:
    """Returns the launch, if there was only one."""
    tile = tiles.choose(gpu, w.layout, w.fits_float16, rule, source.x.shape[0], w.shape[0])
    if isinstance(tile, tiles.VectorTile):
        return gemv(gpu, source, w, rule, target, epilogue, tile)
    gemm(gpu, source, w, rule, target, epilogue, tile)
    return None
