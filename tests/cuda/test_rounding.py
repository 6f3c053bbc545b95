"""What CUDA's two ways of rounding for "int8" cost a real model, worked out in the reference back end."""

import numpy as np

import tritwise as tw
from tests.support.smollm import smollm_q8_0
from tritwise.backends.reference import kernels
from tritwise.runtime.scoring import divergence


def as_in_llama_cpp(x, w):
    return kernels.round_activations(x, "int8") @ w.dequantize().T


def as_in_decoding(x, w):
    """As `staging.py` does it: int8 with a step per 16 values."""
    blocks = x.reshape(-1, 16)
    step = np.maximum(np.abs(blocks).max(1, keepdims=True), 1e-35) / 127
    return (np.rint(blocks / step) * step).reshape(x.shape) @ w.dequantize().T


def as_in_prompts(x, w):
    """As `rounding.py` and `gemm.py` do it: both operands in float16, each row's peak near 2**14."""
    scale = 2.0 ** (15 - np.frexp(np.abs(x).max(1, keepdims=True))[1])
    return (x * scale).astype(np.float16) / scale @ w.dequantize().astype(np.float16).astype(float).T


def test_neither_loses_more_than_llama_cpps_scale_per_32(tmp_path, monkeypatch):
    path, ids, expected = smollm_q8_0(tmp_path)
    model, losses = tw.load(path, "reference"), {}
    monkeypatch.setattr("tritwise.runtime.engine.MAX_OUTPUTS", len(ids))  # one step, which is quicker
    for product in as_in_llama_cpp, as_in_decoding, as_in_prompts:
        monkeypatch.setattr(kernels, "linear", lambda x, w, *_, product=product: product(x, w))
        losses[product.__name__] = divergence(expected, model.logits(ids))
    print(f"KL divergence: {losses}")
    assert max(losses.values()) == losses["as_in_llama_cpp"]
