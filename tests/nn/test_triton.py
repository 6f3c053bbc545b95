"""What can be checked of the CUDA training kernels without a GPU."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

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
    assert all(
        "ld.global.v4" in kernel.asm["ptx"]
        for kernel in backend.gpu.compiled[:6]
        if kernel.name != "fence_kernel"
    )


@pytest.mark.parametrize(("rows", "launches"), [(1, 4), (33, 5), (4096, 4)])
def test_a_repeat_makes_the_same_launches_on_its_own_memory(monkeypatch, rows, launches):
    from tritwise.backends.cuda import training
    from tritwise.backends.cuda.gpu import Gpu, Launch

    started, allocated = [], []

    def start(launch, index, arguments):
        leaves = [each.data_ptr() if torch.is_tensor(each) else each for each in tree_leaves(list(arguments))]
        started.append((launch.compiled, launch.grid, leaves))

    class Listening(Gpu):
        def launch(self, kernel, grid, *arguments, **options):
            (launch := Launch(kernel, grid, arguments)).start(0, arguments)
            return launch

        def stream(self):
            return 0

    def empty(*shape, allocate=torch.empty, **options):
        allocated.append(allocate(*shape, **options))
        return allocated[-1]

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(Launch, "start", start)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    backend, calls = SimpleNamespace(gpu=Listening(torch.device("cpu"), 132, 9, 232448)), []
    for _ in range(2):
        inputs = torch.empty(rows, 2560), torch.empty(64, 2560), torch.empty(64)
        outputs = training.forward(backend, *inputs, Recipe(2, WHOLE, False), "int8_per_token", torch.float32)
        calls.append([*inputs, *outputs])
    assert len(started) == 2 * launches and [t.shape for t in calls[0]] == [t.shape for t in calls[1]]

    moved = {old.data_ptr(): new.data_ptr() for old, new in zip(*calls, strict=True)}
    at = allocated.pop().data_ptr()  # the repeat's only allocation for temporaries
    for old in allocated:
        if old.data_ptr() not in moved:
            moved[old.data_ptr()], at = at, at + old.nbytes + -old.nbytes % 512
    for (kernel, grid, arguments), repeated in zip(started[:launches], started[launches:], strict=True):
        assert repeated == (kernel, grid, [moved.get(each, each) for each in arguments])
