"""The public kernels under autograd, autocast and torch.compile, and the ops behind them."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import tritwise as tw
from tests.nn.rule import error
from tritwise.nn import BitLinear, PackedLinear
from tritwise.torch_ops import packed

OPS = torch.ops.tritwise


def leaves(on, *shapes):
    return [torch.randn(shape, device=on, requires_grad=True) for shape in shapes]


def ternary(on):
    return tw.quantize(torch.randn(45, 256, device=on))


def batched(x, w, bias):
    return x @ w.repeat_interleave(len(x) // len(w), 0).mT + bias


PAIRS = {
    "linear": (tw.linear, functional.linear, [(2, 3, 40), (7, 40), (7,)]),
    "batched": (tw.linear, batched, [(4, 3, 40), (2, 7, 40), (7,)]),
    "matmul": (lambda a, b: tw.matmul(a.T, b), lambda a, b: a.T @ b, [(40, 5), (40, 7)]),
    "accumulate": (lambda c, a, b: tw.matmul(a, b, c.clone(), True), torch.addmm, [(5, 7), (5, 40), (40, 7)]),
    "layer_norm": (
        tw.layer_norm,
        lambda x, *p: functional.layer_norm(x, [40], *p),
        [(2, 3, 40), (40,), (40,)],
    ),
    "rms_norm": (tw.rms_norm, lambda x, w: functional.rms_norm(x, [40], w, 1e-5), [(2, 3, 40), (40,)]),
    "bare_norm": (tw.layer_norm, lambda x: functional.layer_norm(x, [40]), [(40,)]),
}


def assert_same(ours, theirs, inputs, tolerance=1e-5):
    y, expected = ours(*inputs), theirs(*inputs)
    grad = torch.randn_like(y)
    assert error(y, expected) < tolerance
    for pair in zip(
        torch.autograd.grad(y, inputs, grad), torch.autograd.grad(expected, inputs, grad), strict=True
    ):
        assert error(*pair) < tolerance


@pytest.mark.parametrize("name", PAIRS)
def test_public_kernels_are_differentiable(on, name):
    ours, theirs, shapes = PAIRS[name]
    assert_same(ours, theirs, leaves(on, *shapes))


def test_packed_weights_pass_gradients_on(on):
    w = ternary(on)
    floats = torch.from_numpy(w.dequantize()).to(on)
    inputs = leaves(on, (3, 11, 256), (45,))
    assert_same(lambda x, b: tw.linear(x, w, b), lambda x, b: functional.linear(x, floats, b), inputs)


def test_errors_are_ours_under_autograd():
    x, w = leaves("cpu", (2, 8), (4, 9))
    for call in (lambda: tw.linear(x, w), lambda: tw.linear(x, ternary("cpu")), lambda: tw.matmul(x, w)):
        with pytest.raises(tw.ShapeError):
            call()
    with pytest.raises(tw.DTypeError, match="must be a tensor"):
        tw.linear(x, w.detach().numpy())
    with pytest.raises(tw.ShapeError, match="out is"):
        tw.rms_norm(x, out=torch.empty(3, 2, 8))


@pytest.mark.parametrize("name", ["linear", "matmul", "norm", "packed_linear", "bit_linear"])
def test_opcheck(on, name):
    x, w, bias, gain = leaves(on, (3, 11, 256), (45, 256), (45,), (256,))
    arguments = {
        "linear": lambda: (x, w, bias),
        "matmul": lambda: leaves(on, (40, 5), (5, 7)),
        "norm": lambda: (x, gain, None, 1e-5, True),
        "packed_linear": lambda: (x, *packed.flatten(ternary(on)), bias, "int8_per_token", torch.float32),
        "bit_linear": lambda: (x, w, bias, 2, 0, False, "int8_per_token", torch.float32),
    }
    torch.library.opcheck(getattr(OPS, name).default, arguments[name]())


def test_opcheck_of_backward_ops(on):
    grad, x, w, scales = (torch.rand(shape, device=on) for shape in [(33, 45), (33, 256), (45, 256), (45, 1)])
    torch.library.opcheck(OPS.bit_linear_backward.default, (grad, x, w, scales, 2, 0, True, [True, True]))
    torch.library.opcheck(
        OPS.packed_linear_backward.default, (grad, *packed.flatten(ternary(on)), torch.float32)
    )


class Everything(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.matrix, self.frozen = ternary(on), PackedLinear.from_matrix(ternary(on))
        self.trained, self.dense = BitLinear(256, 45, True, on), nn.Parameter(torch.randn(45, 45, device=on))

    def forward(self, x):
        x = tw.rms_norm(x)
        h = tw.layer_norm(self.trained(x) + self.frozen(x) + tw.linear(x, self.matrix))
        return tw.matmul(tw.linear(h, self.dense).flatten(0, 1), self.dense)


@pytest.mark.parametrize("autocast", [False, True])
def test_compiles_whole(on, autocast):
    model = Everything(on)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast(on, torch.bfloat16, enabled=autocast):
        for rows in 11, 12:  # the second makes the shapes dynamic
            inputs = *leaves(on, (3, rows, 256)), *model.parameters()
            assert_same(lambda x, *_: compiled(x), lambda x, *_: model(x), inputs)


def test_inductor_and_inference_mode(on):
    model, x = Everything(on), torch.randn(3, 11, 256, device=on)
    with torch.inference_mode():
        assert error(torch.compile(model, fullgraph=True)(x), model(x)) < 1e-5


def test_one_compiled_function_serves_other_matrices(on):
    function, x = (
        torch.compile(tw.linear, fullgraph=True, backend="aot_eager"),
        torch.randn(33, 256, device=on),
    )
    for w in ternary(on), ternary(on), tw.quantize(torch.randn(16, 256, device=on), "binary", None):
        assert torch.equal(function(x, w), tw.linear(x, w))


def test_compiling_registers_the_ops_when_nothing_else_has():
    code = (
        "import torch, tritwise as tw; x = torch.ones(2, 8); out = torch.empty(2, 8);"
        "torch.compile(lambda: tw.rms_norm(x, eps=0.0, out=out), fullgraph=True, backend='eager')();"
        "assert out.equal(x)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
