"""Cases for `linear` on dense weights, `matmul` and the norms."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from tritwise.arrays import to_host
from tritwise.backends.reference import kernels
from tritwise.conformance.case import Case, activations, guarded, require, require_close, strided
from tritwise.ops import layer_norm, linear, matmul, rms_norm, to_device

Rng = np.random.Generator
TYPES = (bfloat16, np.float16, np.float32)
GEMM_ERROR = 2e-6  # what float32 sums of a few thousand terms lose
NORM_ERROR = 2e-6


def _normal(rng: Rng, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(dtype)


def _linear(dtype: type, m: int, n: int, k: int, device: str, rng: Rng) -> None:
    x, w = activations(rng, m, k), _normal(rng, (n, k), dtype)
    require_close(linear(to_device(x, device), to_device(w, device)), kernels.linear(x, w))


def _linear_views(x_type: type, w_type: type, m: int, step: int, device: str, rng: Rng) -> None:
    """Eight strided inputs on two strided weights."""
    x, w, bias = _normal(rng, (8, m, 301), x_type), _normal(rng, (2, 37, 301), w_type), _normal(rng, (37,))
    with guarded(np.zeros((8, m, 37), x_type), device, step) as out:
        linear(strided(x, device, step), strided(w, device, step), to_device(bias, device), out=out)
        require_close(out, kernels.linear(x, w, bias))


def _linear_transposed(m: int, device: str, rng: Rng) -> None:
    x, w = _normal(rng, (200, m)), _normal(rng, (200, 70), bfloat16)
    require_close(linear(to_device(x, device).T, to_device(w, device).T), kernels.linear(x.T, w.T))


def _linear_batches(shared: int, batches: int, m: int, k: int, device: str, rng: Rng) -> None:
    x, w = _normal(rng, (shared * batches, m, k)), _normal(rng, (batches, 70, k), bfloat16)
    require_close(linear(to_device(x, device), to_device(w, device)), kernels.linear(x, w))


def _rows_alone(dtype: type, k: int, flip: bool, device: str, rng: Rng) -> None:
    x, w = to_device(activations(rng, 4, k), device), _normal(rng, (133, k), dtype)
    w = to_device(w.T.copy(), device).T if flip else to_device(w, device)
    alone = np.stack([to_host(linear(x[row], w)) for row in range(4)])
    for m in 2, 3, 4:
        require(np.array_equal(to_host(linear(x[:m], w)), alone[:m]), f"{m} rows differ from each alone")


def _linear_non_finite(m: int, device: str, rng: Rng) -> None:
    x, w = _normal(rng, (m, 100)), _normal(rng, (20, 100), bfloat16)
    x[0, 99], x[1, 0] = np.inf, np.nan
    y = to_host(linear(to_device(x, device), to_device(w, device)))
    require(not np.isfinite(y[:2]).any(), "non-finite inputs left finite outputs in their rows")
    require_close(y[2:], kernels.linear(x[2:], w))


def _matmul(shape: tuple[int, int, int], flips: str, accumulate: bool, device: str, rng: Rng) -> None:
    """`flips` has a letter each for a, b and out: as is, transposed, or with every other column."""
    m, n, k = shape
    a, b, c = _normal(rng, (m, k)), _normal(rng, (k, n)), _normal(rng, (m, n))

    def operand(array: np.ndarray, flip: str) -> Any:
        return strided(array.T, device).T if flip == "t" else strided(array, device, 1 + (flip == "s"))

    before = c if accumulate else np.full_like(c, np.nan)
    with guarded(before.T if flips[2] == "t" else before, device, 1 + (flips[2] == "s")) as out:
        out = out.T if flips[2] == "t" else out
        matmul(operand(a, flips[0]), operand(b, flips[1]), out, accumulate)
        require_close(out, kernels.linear(a, b.T, c if accumulate else None), GEMM_ERROR)


def _matmul_range(size: int, device: str, rng: Rng) -> None:
    """Rows that span many orders of magnitude, and an infinity, are as right as in plain float32."""
    spread = (10.0 ** rng.uniform(-12, 12, size)).astype(np.float32)
    a, b = _normal(rng, (size, size)) * spread, _normal(rng, (size, size)) / spread[:, None]
    require_close(matmul(to_device(a, device), to_device(b, device)), kernels.linear(a, b.T), GEMM_ERROR)
    a, b = _normal(rng, (size, size)), _normal(rng, (size, size))
    a[0, 5] = np.inf
    with np.errstate(invalid="ignore"):
        c = to_host(matmul(to_device(a, device), to_device(b, device)))
    require(np.array_equal(c[0], np.inf * b[5]), "an infinite input did not give infinite outputs")
    require_close(c[1:], kernels.linear(a[1:], b.T), GEMM_ERROR)


def _norm(center: bool, shape: tuple[int, ...], dtype: type, step: int, device: str, rng: Rng) -> None:
    run = layer_norm if center else rms_norm
    x, weight, bias = _normal(rng, shape, dtype), _normal(rng, shape[-1:], dtype), _normal(rng, shape[-1:])
    require_close(run(to_device(x, device)), kernels.norm(x, None, None, 1e-5, center), NORM_ERROR)
    with guarded(np.zeros_like(x), device, step) as out:
        run(strided(x, device, step), strided(weight, device, step), to_device(bias, device), 0.01, out)
        require_close(out, kernels.norm(x, weight, bias, 0.01, center), NORM_ERROR)
    with guarded(x, device, step) as both:
        run(both, to_device(weight, device), out=both)
        require_close(both, kernels.norm(x, weight, None, 1e-5, center), NORM_ERROR)


def _norm_transposed(dtype: type, device: str, rng: Rng) -> None:
    x = _normal(rng, (3, 45, 37), dtype)
    with guarded(x, device, 1) as both:
        rows = both[1].T
        layer_norm(rows, out=rows)
        require_close(rows, kernels.norm(x[1].T, None, None, 1e-5, True), NORM_ERROR)


def _norm_far_mean(k: int, device: str, rng: Rng) -> None:
    x = _normal(rng, (5, k)) + np.float32(1000)
    error = np.abs(to_host(layer_norm(to_device(x, device))) - kernels.norm(x, None, None, 1e-5, True)).max()
    require(error <= 1e-4, f"off by {error:.2g} where the mean is 1000 times the spread")


def _norm_non_finite(center: bool, device: str, rng: Rng) -> None:
    x = _normal(rng, (4, 100))
    x[0, 7], x[1, 99] = np.nan, np.inf
    y = to_host((layer_norm if center else rms_norm)(to_device(x, device)))
    require(not np.isfinite(y[:2]).all(axis=1).any(), "a non-finite input left its row finite")
    require_close(y[2:], kernels.norm(x[2:], None, None, 1e-5, center), NORM_ERROR)


def cases() -> Iterator[Case]:
    def case(kernel: str, check: Any, *arguments: Any) -> Case:
        words = [np.dtype(a).name if isinstance(a, type) else str(a) for a in arguments]
        label = "-".join([check.__name__.strip("_"), *words]).replace(", ", "x").replace(",", "")
        return Case(
            kernel, label, partial(check, *arguments), common=kernel != "dense" or bfloat16 in arguments[:1]
        )

    for dtype in TYPES:
        for shape in (1, 1, 1), (1, 7, 1001), (3, 260, 2048), (4, 50, 9000), (9, 33, 75), (130, 140, 520):
            yield case("dense", _linear, dtype, *shape)
        for k in 1000, 4096:
            yield case("dense", _rows_alone, dtype, k, False)
        yield case("dense", _linear_views, np.float32, dtype, 3, 1)
        yield case("dense", _linear_views, dtype, dtype, 21, 1)
    yield case("dense", _linear_views, np.float16, bfloat16, 2, 2)
    yield case("dense", _rows_alone, bfloat16, 50, False)
    yield case("dense", _rows_alone, bfloat16, 300, True)
    yield case("dense", _linear, np.float32, 2, 5, 20000)
    yield case("dense", _linear, np.float16, 37, 70, 3004)
    for sizes in (1, 200, 3, 130), (2, 2, 300, 40):
        yield case("dense", _linear_batches, *sizes)
    for m in 4, 40:
        yield case("dense", _linear_transposed, m)
        yield case("dense", _linear_non_finite, m)

    for flips, accumulate in product(("nnn", "tnn", "ntn", "ttn", "ntt", "sss"), (False, True)):
        yield case("matmul", _matmul, (67, 45, 131), flips, accumulate)
    for shape in (1, 1, 1), (1, 300, 7), (300, 1, 50), (5, 3, 3000), (260, 270, 1), (3, 301, 2003):
        yield case("matmul", _matmul, shape, "nnn", True)
    yield case("matmul", _matmul, (1030, 1100, 1050), "tnn", True)
    for size in 64, 1024:
        yield case("matmul", _matmul_range, size)

    for center in True, False:
        for lengths in (1,), (3, 7), (300, 1024), (2, 3, 4, 130), (2, 70001):
            yield case("norm", _norm, center, lengths, np.float32, 1)
        for dtype in TYPES:
            yield case("norm", _norm, center, (2, 3, 2, 2, 50), dtype, 2)
        yield case("norm", _norm_non_finite, center)
    for dtype in bfloat16, np.float32:
        yield case("norm", _norm_transposed, dtype)
    for k in 100, 1024, 50000:
        yield case("norm", _norm_far_mean, k)
