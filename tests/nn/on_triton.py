"""`python -m tests.nn.on_triton` runs the CUDA training kernels in Triton's interpreter."""

from tests.cuda.interpreter import install  # isort: skip - it must come before Triton

import numpy as np
import torch

from tests.nn import rule
from tritwise.backends import get_backend
from tritwise.backends.cuda import training
from tritwise.coded import CodedMatrix
from tritwise.nn.bit_linear import make_recipe

CASES = [
    (333, "ternary", "tensor", torch.float32),
    (77, "binary", None, torch.float16),
    (48, "ternary", 16, torch.float32),
    (384, "binary", 32, torch.float32),
    (256, "ternary", 128, torch.float16),
]


def main():
    install()
    torch.manual_seed(0)
    backend = get_backend("cuda")
    for columns, *options in CASES:
        weight, x = torch.randn(45, columns), torch.randn(3, columns)
        recipe, expected = make_recipe(weight.shape, *options), rule.rounded_weights(weight, *options)
        packed, scales = training.quantize(backend, weight, recipe)
        rounded, floats = training.round_operands(backend, x, weight, scales, recipe, torch.float32)
        assert rule.error(rounded, rule.rounded_tokens(x)) < 1e-6
        unpacked = torch.from_numpy(backend.unpack(packed).dequantize())
        for actual in floats, unpacked, training.dequantize(backend, packed, torch.float32):
            assert rule.error(actual, expected) < 1e-6, options
        y, same = training.forward(backend, x, weight, None, recipe, "int8_per_token", torch.float32)
        assert torch.equal(same, scales)
        assert rule.error(y, rule.rounded_tokens(x) @ expected.T) < 1e-6, options
    rounded, _ = training.round_operands(
        backend, x := torch.randn(2, 9000), None, scales, recipe, torch.float32
    )
    assert rule.error(rounded, rule.rounded_tokens(x)) < 1e-6
    rng = np.random.default_rng(0)
    scales, minimums = rng.random((2, 5, 3), np.float32)
    wide = CodedMatrix(rng.integers(0, 256, (5, 48), np.uint8), scales, 96, 4, 0, 32, minimums)
    assert np.allclose(training.dequantize(backend, backend.pack(wide), torch.float32), wide.dequantize())


if __name__ == "__main__":
    main()
