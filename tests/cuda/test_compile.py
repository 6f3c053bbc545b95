"""Every kernel compiles, and fits, on cards that the tests do not have."""

from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from tests.cuda.offline import CARDS, CompilingGpu  # noqa: E402
from tritwise.backends.cuda.backend import CudaBackend  # noqa: E402
from tritwise.backends.cuda.forward import Forward  # noqa: E402
from tritwise.backends.cuda.message import shape_of  # noqa: E402
from tritwise.backends.cuda.operands import Source, Target  # noqa: E402
from tritwise.backends.cuda.packed import packed_product  # noqa: E402
from tritwise.backends.cuda.rotation import Signs  # noqa: E402
from tritwise.conformance.packed import random_matrix  # noqa: E402
from tritwise.models.decoder import record  # noqa: E402
from tritwise.models.synthetic import TINY_HYBRID, random_checkpoint  # noqa: E402
from tritwise.step import Sampling, Segment, Step  # noqa: E402

HOPPER_ONLY = "griddepcontrol", "wgmma"


@pytest.fixture(params=CARDS, ids="sm_{}".format)
def backend(request):
    """Afterwards, all that it compiled must suit the card."""
    gpu = CompilingGpu.of(request.param)
    yield CudaBackend("cuda", gpu)
    assert gpu.compiled
    for kernel in gpu.compiled:
        code = kernel.asm["ptx"]
        assert kernel.metadata.shared <= gpu.shared_bytes, kernel.name
        if gpu.hopper:
            assert "griddepcontrol.wait" in code, f"{kernel.name} could read what is not yet written"
        else:
            assert not any(word in code for word in HOPPER_ONLY), kernel.name


def last_code(backend):
    return backend.gpu.compiled[-1].asm["ptx"]


@pytest.mark.parametrize(
    ("coding", "rule", "m", "instruction"),
    [
        ("binary", "int8", 1, "dp4a"),
        ("ternary", "float", 1, "@p add.f32"),
        ("ternary", "int8", 512, ".f16.f16"),
        ("ternary_row", "int8_per_token", 16, ".s8.s8"),
        ("q4_k", "float", 16, ".bf16.bf16"),
    ],
)
def test_packed(backend, coding, rule, m, instruction):
    w = backend.pack(random_matrix(np.random.default_rng(0), coding, 4096, 512))
    backend.packed_linear(torch.empty(m, 512), w, None, rule, torch.empty(m, 4096))
    assert instruction in last_code(backend)


@pytest.mark.parametrize("backend", [90], indirect=True)
@pytest.mark.parametrize(("coding", "m"), [("ternary", 512), ("binary", 64), ("ternary_row", 16)])
def test_weights_are_unpacked_only_once_the_tensor_cores_have_read_the_last(backend, coding, m):
    w = backend.pack(random_matrix(np.random.default_rng(0), coding, 4096, 512))
    backend.packed_linear(torch.empty(m, 512), w, None, "int8", torch.empty(m, 4096))
    code = last_code(backend)
    assert code.index("wait_group.sync.aligned 0") < code.index("sub.f16x2") < code.index("wgmma.mma_async")


@pytest.mark.parametrize(("m", "first"), [(1, "image_kernel"), (64, "round_kernel")])
def test_the_kernel_that_rounds_also_rotates(backend, m, first):
    w = backend.pack(random_matrix(np.random.default_rng(0), "ternary", 4096, 512))
    source, target = Source.of(torch.empty(m, 512), torch.empty(512), 1e-6), Target.of(torch.empty(m, 4096))
    packed_product(backend.gpu, source, w, "int8", target, "store", Signs(torch.empty(512), 512))
    assert [kernel.name for kernel in backend.gpu.compiled[:-1]] == [first]


def test_dense_and_norm(backend):
    w, x = torch.empty(256, 1024, dtype=torch.bfloat16), torch.empty(2, 1024)
    backend.dense_linear(x, w, torch.empty(256), torch.empty(2, 256))
    backend.dense_linear(x, w.T.contiguous().T, None, torch.empty(2, 256))
    backend.norm(x, x[0], x[1], 1e-5, True, torch.empty_like(x))
    assert "ld.global.v4" in last_code(backend)


def test_matmul(backend):
    a = torch.empty(1024, 1024)
    backend.matmul(a, a.T, torch.empty_like(a), True)
    assert "tf32" in last_code(backend)


def test_plan(backend):
    """The products have been compiled above, so only the other ops' kernels are."""
    forward = Forward(backend.gpu, record(random_checkpoint(replace(TINY_HYBRID, head_dim=256), block=128)))
    forward._multiply = lambda op, values: torch.empty(len(values[op.x.x]), op.width)
    for tokens in [1], [1, 2]:
        forward.launch(shape_of(Step([Segment(0, 200, tokens, range(4), 1, Sampling())]), forward.limits))
    attention, delta_net = {"store", "prompt", "decode", "merge"}, {"convolve", "recur", "gate"}
    names = {kernel.name.removesuffix("_kernel") for kernel in backend.gpu.compiled}
    assert names == {"embed", "rotate", "survey", "draw"} | attention | delta_net
