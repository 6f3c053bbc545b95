"""BitNet's rule in plain PyTorch: the statement that the layers are held to."""

import torch
from torch.nn import functional


def straight_through(x, rounded):
    return rounded.detach() + (x - x.detach())


def rounded_weights(w, kind="ternary", group_size="tensor", scale_dtype=torch.float32):
    groups = (
        w.detach().double().reshape(-1, {"tensor": w.numel(), None: w.shape[1]}.get(group_size, group_size))
    )
    scale = groups.abs().mean(1, keepdim=True).clamp(min=1e-5).float().to(scale_dtype).double()
    levels = torch.where(groups < 0, -1.0, 1.0) if kind == "binary" else (groups / scale).round().clamp(-1, 1)
    return (levels * scale).reshape(w.shape)


def rounded_tokens(x):
    x = x.detach().float()
    peak = x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    scale = torch.full_like(peak, 127) / peak
    return (x * scale).round().clamp(-128, 127).double() / scale


def bit_linear(x, w, bias=None, activations="int8_per_token", **options):
    """In float64, apart from what the rule says is rounded."""
    inputs = (
        straight_through(x.double(), rounded_tokens(x)) if activations == "int8_per_token" else x.double()
    )
    weights = straight_through(w.double(), rounded_weights(w, **options))
    return functional.linear(inputs, weights, None if bias is None else bias.double())


def error(actual, expected):
    assert actual.shape == expected.shape
    return float(
        (actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm()
    )
