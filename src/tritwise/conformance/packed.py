"""Cases for `linear` on quantised weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from tritwise.arrays import to_host
from tritwise.backends.base import MAX_COLUMNS
from tritwise.backends.reference import kernels
from tritwise.coded import CodedMatrix, pack_codes
from tritwise.conformance.case import (
    FLOAT_ERROR,
    Case,
    activations,
    guarded,
    require,
    require_close,
    strided,
)
from tritwise.matrix import PackedMatrix
from tritwise.ops import RULES, linear, to_device
from tritwise.plan import Rule

Rng = np.random.Generator

# bits, zero, group size (0 for a row), type of the scales, whether there are minimums
CODINGS: dict[str, tuple[int, int, int, type, bool]] = {
    "ternary": (2, 1, 128, np.float16, False),
    "binary": (1, 1, 128, np.float16, False),
    "ternary_row": (2, 1, 0, np.float32, False),
    "binary_row": (1, 1, 0, np.float32, False),
    "code3": (2, 1, 128, np.float16, False),
    "ternary64": (2, 1, 64, np.float16, False),
    "ternary256": (2, 1, 256, np.float16, False),
    "ternary48": (2, 1, 48, np.float32, False),
    "binary16": (1, 1, 16, np.float16, False),
    "affine2": (2, 0, 64, np.float16, True),
    "q4_0": (4, 8, 32, np.float16, False),
    "q4_k": (4, 0, 32, np.float32, True),
    "q6_k": (8, 32, 16, np.float32, False),
    "q8_0": (8, 128, 32, np.float16, False),
}
COMMON = [("ternary", "float"), ("ternary", "int8"), ("binary", "int8"), ("ternary_row", "int8_per_token")]
# M, N, K
SHAPES = [(1, 1, 1), (1, 7, 1000), (1, 531, 2048), (2, 130, 517), (3, 64, 256), (4, 200, 2560)]
SHAPES += [(7, 33, 300), (16, 256, 1024), (67, 211, 1160)]


def random_matrix(rng: Rng, coding: str, n: int, k: int) -> CodedMatrix:
    """Every code occurs, but in "ternary" matrices not code 3: back ends may have faster ways for those."""
    bits, zero, group, dtype, has_minimums = CODINGS[coding]
    group, levels = min(group or k, k), 3 if coding.startswith("ternary") else 1 << bits
    codes = pack_codes(rng.integers(0, levels, (n, k), np.uint8), bits)
    scales, minimums = (rng.uniform(0.01, 0.03, (2, n, -(-k // group))) / bits**2).astype(dtype)
    return CodedMatrix(codes, scales, k, bits, zero, group, minimums if has_minimums else None)


def int8_error(x: np.ndarray, w: CodedMatrix) -> float:
    """The L2 error of x @ w.T that rounding x to int8 with a scale per 32 would stay under.

    That is the expected error, plus four standard deviations of it: little, where there are many
    independent outputs.
    """
    starts, weights = np.arange(0, x.shape[1], kernels.INT8_BLOCK), w.dequantize(np.float64)
    steps = np.maximum.reduceat(np.abs(x.astype(np.float64)), starts, axis=1) / 127
    variances = np.square(steps) @ np.add.reduceat(np.square(weights).sum(0), starts) / 12
    if not variances.any():
        return 0.0
    gram, shares = weights[:256] @ weights[:256].T, variances / variances.sum()
    independent = min(gram.trace() ** 2 / np.square(gram).sum(), kernels.INT8_BLOCK) / np.square(shares).sum()
    return float(np.sqrt(variances.sum()) * (1 + 4 / np.sqrt(2 * independent)))


def require_product(
    y: Any, x: np.ndarray, w: CodedMatrix, rule: Rule, bias: np.ndarray | None = None
) -> None:
    """`y` keeps the rule's promise."""
    expected, bound = kernels.linear(x, w, bias, "float" if rule == "int8" else rule), FLOAT_ERROR
    if rule == "int8":
        bound += int8_error(x, w) / float(np.linalg.norm(expected) or 1)
    require_close(y, expected, bound)


def _product(x: np.ndarray, w: CodedMatrix, rule: Rule, device: str) -> np.ndarray:
    return to_host(linear(to_device(x, device), PackedMatrix(w, device), activations=rule))


def _shape(coding: str, rule: Rule, shape: tuple[int, int, int], device: str, rng: Rng) -> None:
    m, n, k = shape
    x, w = activations(rng, m, k), random_matrix(rng, coding, n, k)
    with guarded(np.full((m, n), np.nan, np.float32), device) as out:
        linear(to_device(x, device), PackedMatrix(w, device), activations=rule, out=out)
        require_product(out, x, w, rule)


def _round_trip(coding: str, device: str, rng: Rng) -> None:
    for n, k in (1, 1), (35, 1000), (64, 512):
        w = random_matrix(rng, coding, n, k)
        back = PackedMatrix(w, device).coded()
        require(back.coding == w.coding, f"{w.coding} came back as {back.coding}")
        require(np.array_equal(back.levels(), w.levels()), "codes changed")
        require(np.array_equal(back.scales, w.scales), "scales changed")
        require(np.array_equal(back.dequantize(), w.dequantize()), "weights changed")


def _views(dtype: type, rule: Rule, m: int, device: str, rng: Rng) -> None:
    """Strided 3-D input and output, a strided bias, and 16-bit types."""
    n, k = 205, 384
    x: np.ndarray = activations(rng, 2 * m, k).astype(dtype)
    w, step = random_matrix(rng, "ternary", n, k), 1 + m % 2
    bias: np.ndarray = rng.standard_normal(n).astype(dtype)
    with guarded(np.zeros((2, m, n), dtype), device, step) as out:
        rows = strided(x.reshape(2, m, k), device, step)
        linear(rows, PackedMatrix(w, device), strided(bias, device, 2), rule, out)
        require_product(to_host(out).reshape(-1, n), x, w, rule, bias)


def _int8_accuracy(coding: str, m: int, device: str, rng: Rng) -> None:
    """On enough rows to tell, calls of `m` rows are as accurate as a scale per 32."""
    x, w = activations(rng, 96, 2048), random_matrix(rng, coding, 256, 2048)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    packed = PackedMatrix(w, device)
    parts = [linear(to_device(x[i : i + m], device), packed, activations="int8") for i in range(0, len(x), m)]
    expected = kernels.linear(x, w)
    peer = np.linalg.norm(kernels.linear(x, w, None, "int8") - expected) / np.linalg.norm(expected)
    require_close(np.concatenate([to_host(part) for part in parts]), expected, 1.03 * float(peer))


def _outliers(m: int, device: str, rng: Rng) -> None:
    """Huge inputs that meet zero weights must not cost their neighbours any accuracy."""
    n, k, loud = 200, 640, [3, 200, 201, 639]
    codes = rng.integers(0, 3, (n, k), np.uint8)
    codes[:, loud] = 1
    silent = replace(random_matrix(rng, "ternary", n, k), codes=pack_codes(codes, 2))
    for size in 1e2, 1e3, 1e4, 1e7, 1e20:
        x = rng.standard_normal((m, k)).astype(np.float32)
        x[::2, loud] *= size
        for w in silent, random_matrix(rng, "ternary", n, k), random_matrix(rng, "binary_row", n, k):
            for actual, expected in zip(_product(x, w, "float", device), kernels.linear(x, w), strict=True):
                require_close(actual, expected)


def _magnitudes(rule: Rule, m: int, device: str, rng: Rng) -> None:
    w = random_matrix(rng, "ternary", 200, 512)
    for size in 0.0, 1e-25, 1e-7, 1e25:
        x = activations(rng, m, 512) * np.float32(size)
        x[:, 128:288] = 0
        require_product(_product(x, w, rule, device), x, w, rule)


def _non_finite(rule: Rule, m: int, device: str, rng: Rng) -> None:
    for coding, poison in ("ternary", np.nan), ("ternary_row", np.inf), ("binary", -np.inf):
        x, w = activations(rng, m, 300), random_matrix(rng, coding, 200, 300)
        x[m // 2, rng.integers(300)] = poison
        y, clean = _product(x, w, rule, device), np.arange(m) != m // 2
        require(not np.isfinite(y[m // 2]).any(), f"an input of {poison} left finite outputs in its row")
        if m > 1:
            require_product(y[clean], x[clean], w, rule)


def _extremes(coding: str, rule: Rule, m: int, k: int, device: str, rng: Rng) -> None:
    """The largest and smallest codes against the largest activations, all the way along K."""
    w = random_matrix(rng, coding, 2, 32)
    n, top = 2 if k == MAX_COLUMNS else 192, 0xAA if coding == "ternary" else 0xFF
    codes = np.broadcast_to(np.resize(np.array([top, 0], np.uint8), (n, 1)), (n, k * w.bits // 8))
    group = CODINGS[coding][2] or k
    w = CodedMatrix(codes, np.ones((n, k // group), w.scales.dtype), k, w.bits, w.zero, group)
    signs = np.resize(np.array([127, -127], np.float32), (m, 1))
    y = _product(np.repeat(signs, k, axis=1), w, rule, device)
    exact = signs.astype(np.float64) * k * w.levels()[:, 0]
    require_close(y, exact, 1e-3 if rule == "int8" else FLOAT_ERROR)  # a quarter of half an int8 step


def _ties(m: int, device: str, rng: Rng) -> None:
    """The training rule rounds halves to even, and with unit scales the sums are whole numbers."""
    x = (rng.integers(-127, 127, (m, 512)) + 0.5).astype(np.float32)
    x[:, 0] = 127
    w = replace(random_matrix(rng, "ternary_row", 200, 512), scales=np.ones((200, 1), np.float32))
    require_close(_product(x, w, "int8_per_token", device), np.rint(x) @ w.levels().T.astype(float), 1e-7)


def cases() -> Iterator[Case]:
    def case(label: str, check: Any, *arguments: Any, common: bool = False) -> Case:
        return Case("packed", label, partial(check, *arguments), common)

    for index, coding in enumerate(CODINGS):
        yield case(f"{coding}-round_trip", _round_trip, coding, common=True)
        for rule in RULES:
            for shape in SHAPES if index < 3 else [SHAPES[1], SHAPES[-1]]:
                common = (coding, rule) in COMMON and shape[0] in (1, SHAPES[-1][0])
                label = f"{coding}-{rule}-{'x'.join(map(str, shape))}"
                yield case(label, _shape, coding, rule, shape, common=common)
    yield case("vocabulary", _shape, "binary", "int8", (1, 151669, 128), common=True)
    for m in 1, 4, 48:
        yield case(f"outliers-{m}", _outliers, m)
        yield case(f"ties-{m}", _ties, m)
        for coding in "ternary", "binary", "ternary_row":
            yield case(f"{coding}-int8_accuracy-{m}", _int8_accuracy, coding, m)
    for rule in RULES:
        for dtype, m in (np.float32, 1), (np.float16, 2), (bfloat16, 19):
            yield case(f"views-{np.dtype(dtype).name}-{rule}", _views, dtype, rule, m)
        for m in 1, 20:
            yield case(f"magnitudes-{rule}-{m}", _magnitudes, rule, m)
            yield case(f"non_finite-{rule}-{m}", _non_finite, rule, m)
            for coding in "ternary", "code3", "binary", "q4_0", "q8_0":
                common = m == 1 and (coding, rule) in COMMON
                yield case(f"{coding}-extremes-{rule}-{m}", _extremes, coding, rule, m, 32768, common=common)
        for coding in "ternary_row", "binary_row":
            yield case(f"{coding}-largest_k-{rule}", _extremes, coding, rule, 2, MAX_COLUMNS)
