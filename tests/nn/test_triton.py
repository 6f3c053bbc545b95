"""What can be checked of the CUDA training kernels without a GPU."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tritwise.backends.recipe import WHOLE, Recipe

pytest.importorskip("triton")


def test_kernels_follow_the_rule_in_the_interpreter():
    subprocess.run([sys.executable, "-m", "tests.nn.on_triton"], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(("capability", "recipe"), [(90, Recipe(2, WHOLE, False)), (80, Recipe(1, 32, True))])
def test_kernels_compile(capability, recipe):
    from tests.cuda.offline import CompilingGpu
    from tritwise.backends.cuda import training

    backend = SimpleNamespace(gpu=CompilingGpu.of(capability))
    weight = torch.empty(64, 2560, dtype=torch.bfloat16)
    packed, scales = training.quantize(backend, weight, recipe)
    for operands in (weight, weight), (None, weight), (weight, None):
        training.round_operands(backend, *operands, scales, recipe, weight.dtype)
    training.dequantize(backend, packed, weight.dtype)
    assert all("ld.global.v4" in kernel.asm["ptx"] for kernel in backend.gpu.compiled[:5])
