import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations.bitnet import AutoBitLinear

import tritwise as tw
from tests.nn import rule
from tests.nn.rule import error
from tritwise.nn import BitLinear

TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
RECIPES = [
    (256, {}),
    (77, {}),
    (200, {"group_size": None}),
    (256, {"group_size": 128, "scale_dtype": torch.float16}),
    (48, {"group_size": 16}),
    (77, {"kind": "binary", "scale_dtype": torch.float16}),
    (384, {"kind": "binary", "group_size": 32}),
    (48, {"kind": "binary", "group_size": 16}),
    (256, {"activations": "float", "group_size": 64}),
]


def compare(layer, x, options, tolerance, call=None, steps=1):
    """Outputs and accumulated gradients against the plain rule."""
    ours = [x.requires_grad_(), *layer.parameters()]
    theirs = [tensor.detach().clone().requires_grad_() for tensor in ours]
    for _ in range(steps):
        y, expected = (call or layer)(x), rule.bit_linear(*theirs, **options)
        assert error(y, expected) < tolerance
        grad = torch.randn_like(y)
        y.backward(grad)
        expected.backward(grad.double())
    for actual, wanted in zip(ours, theirs, strict=True):
        assert actual.grad.dtype == actual.dtype and error(actual.grad, wanted.grad) < tolerance
    return y


@pytest.mark.parametrize(("columns", "options"), RECIPES, ids=str)
def test_follows_the_rule_with_accumulation(on, columns, options):
    layer = BitLinear(columns, 45, True, on, **options)
    compare(layer, torch.randn(3, 11, columns, device=on), options, TOLERANCE[torch.float32], steps=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_layers(on, dtype):
    x = torch.randn(33, 256, device=on, dtype=dtype)
    assert compare(BitLinear(256, 45, True, on, dtype), x, {}, TOLERANCE[dtype]).dtype is dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_its_type_and_keeps_the_master_weights(on, dtype):
    layer, x = BitLinear(256, 45, True, on), torch.randn(33, 256, device=on, dtype=dtype)
    y = compare(layer, x, {}, TOLERANCE[torch.bfloat16], torch.autocast(on, torch.bfloat16)(layer.forward))
    assert y.dtype is torch.bfloat16


def test_one_row_long_rows_and_views(on):
    compare(BitLinear(256, 45, device=on), torch.randn(256, device=on), {}, 2e-6)
    compare(BitLinear(9000, 5, device=on), torch.randn(3, 9000, device=on), {}, 2e-6)
    layer = BitLinear(256, 45, device=on)
    layer.weight = nn.Parameter(torch.randn(256, 45, device=on).T)
    compare(layer, torch.randn(256, 11, 3, device=on).permute(2, 1, 0), {}, 2e-6)


@pytest.mark.parametrize("rows", [1, 33, 600])
def test_later_calls_of_one_shape_use_their_own_operands(on, rows):
    for _ in range(3):
        compare(BitLinear(256, 45, True, on), torch.randn(rows, 256, device=on), {}, 2e-6)


def test_matches_transformers():
    ours, theirs, x = (
        BitLinear(256, 64),
        AutoBitLinear(256, 64, False, online_quant=True),
        torch.randn(9, 256),
    )
    theirs.load_state_dict(ours.state_dict())
    with torch.compiler.set_stance("force_eager"):
        results = [
            (y := layer(x), *torch.autograd.grad(y.square().sum(), layer.weight)) for layer in (ours, theirs)
        ]
    assert all(error(*pair) < 1e-5 for pair in zip(*results, strict=True))


def test_frozen_weights_or_inputs_and_results_changed_in_place(on):
    layer, x = BitLinear(256, 45, True, on), torch.randn(3, 11, 256, device=on, requires_grad=True)
    both = torch.autograd.grad(layer(x).relu_().sum(), [x, layer.weight])
    assert torch.equal(torch.autograd.grad(layer(x.detach()).relu_().sum(), layer.weight)[0], both[1])
    layer.requires_grad_(False)
    assert torch.equal(torch.autograd.grad(layer(x).relu_().sum(), x)[0], both[0])


def test_checkpointing_and_copies(on):
    layer = copy.deepcopy(BitLinear(256, 45, device=on))
    compare(
        layer, torch.randn(33, 256, device=on), {}, 2e-6, lambda x: checkpoint(layer, x, use_reentrant=False)
    )


def test_sees_every_change_of_the_weights(on):
    layer, x = BitLinear(256, 45, device=on), torch.randn(33, 256, device=on)
    with torch.inference_mode():
        before = layer(x)
    layer.weight.data.mul_(-2)
    assert torch.equal(layer(x), -2 * before)


def test_no_rows_zeros_and_values_that_are_not_finite(on):
    layer = BitLinear(256, 45, device=on)
    layer(torch.empty(0, 3, 256, device=on)).sum().backward()
    assert not layer.weight.grad.any()
    x = torch.randn(33, 256, device=on)
    x[0], x[1, 5] = 0, torch.inf
    y = layer(x)
    assert not y[0].any() and not y[1].isfinite().any() and y[2:].isfinite().all()
    layer.weight.data[3, 3] = torch.nan
    assert layer(x[2:].repeat(2, 1)[:33]).isnan().all()
    with pytest.raises(tw.ArgumentError, match="diverged"):
        layer.coded()


def test_keeps_nothing_but_its_inputs_and_scales():
    layer, x, saved = BitLinear(256, 45), torch.randn(33, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        layer(x)
    own = [tensor for tensor in saved if tensor.data_ptr() not in (x.data_ptr(), layer.weight.data_ptr())]
    assert sum(tensor.numel() for tensor in own) == 45


def test_a_second_derivative_is_refused():
    x = torch.randn(3, 32, requires_grad=True)
    (grad,) = torch.autograd.grad(BitLinear(32, 8)(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()


@pytest.mark.parametrize(
    "options",
    [{"kind": "int4"}, {"group_size": 48}, {"group_size": 0}, {"group_size": "row"}, {"group_size": 64},
     {"scale_dtype": torch.int8}, {"activations": "int4"}],
    ids=str,
)  # fmt: skip
def test_bad_options_are_named(options):
    with pytest.raises(tw.ArgumentError, match=next(iter(options))):
        BitLinear(96, 8, **options)


def test_bad_inputs_are_named():
    with pytest.raises(tw.ShapeError, match="same K"):
        BitLinear(32, 8)(torch.randn(2, 33))
    with pytest.raises(tw.DTypeError, match="float64"):
        BitLinear(32, 8)(torch.randn(2, 32).double())
    assert BitLinear(32, 8, device="meta")(torch.empty(2, 32, device="meta")).shape == (2, 8)
