"""Every device remembers how it ran a call. A later call of the same form must still be its own."""

import gc
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tritwise as tw
from tritwise.backends.reference import kernels
from tritwise.conformance.case import require_close


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("m", [1, 20])
def test_operands_are_read_anew_and_results_are_kept(device, m):
    results = []
    for seed in range(4):
        x, w, bias = normal(seed, m, 1024), normal(seed + 9, 48, 1024), normal(seed, 48)
        packed, narrow = tw.quantize(w), w.astype(bfloat16)
        rows, weights, shift, *others = (tw.to_device(each, device) for each in (x, w, bias, packed, narrow))
        for _ in range(2):
            tw.linear(rows, others[0], shift)  # a dropped result's memory may serve the next
            results += [
                (tw.linear(rows, others[0], shift), kernels.linear(x, packed.coded(), bias)),
                (tw.linear(rows, others[1], shift)[:, 1:], kernels.linear(x, narrow, bias)[:, 1:]),
                (tw.matmul(rows, weights.T), kernels.linear(x, w)),
                (tw.layer_norm(rows, weights[seed]), kernels.norm(x, w[seed], None, 1e-5, True)),
            ]
    for actual, expected in results:
        require_close(actual, expected)


def test_views_at_other_offsets(device):
    memory, w = normal(0, 1100), normal(1, 16, 1024)
    source, weights = tw.to_device(memory, device), tw.to_device(w, device)
    for start in 0, 0, 1, 4, 1, 67:
        part = slice(start, start + 1024)
        require_close(tw.linear(source[part], weights), kernels.linear(memory[part], w))


def test_rows_that_need_a_copy(device):
    w = normal(0, 16, 64)
    for seed in range(3):
        x = normal(seed, 2, 3, 64)
        require_close(tw.linear(tw.to_device(x, device)[:, :2], tw.to_device(w, device)), x[:, :2] @ w.T)


def test_operands_that_are_one_array_in_some_calls(device):
    for seed, same in enumerate([True, True, False, True, False]):
        a, b = normal(seed, 2, 4, 64)
        left, right = tw.to_device(a.copy(), device), tw.to_device(b.copy(), device)
        require_close(tw.matmul(left, (left if same else right).T), a @ (a if same else b).T)
        require_close(
            tw.rms_norm(left, out=left if same else right), kernels.norm(a, None, None, 1e-5, False)
        )
        require_close(right if same else left, b if same else a)


def test_out_is_still_checked(device):
    memory, w = tw.to_device(normal(0, 256), device), tw.to_device(np.eye(16, dtype=np.float32), device)
    for start in 0, 48, 80:
        require_close(tw.linear(memory[64:80], w, out=memory[start : start + 16]), normal(0, 256)[64:80])
    with pytest.raises(tw.ArgumentError, match="overlaps x"):
        tw.linear(memory[64:80], w, out=memory[52:68])


def test_no_operand_is_kept_alive(device):
    x, w = tw.to_device(normal(0, 20, 256), device), tw.quantize(normal(1, 32, 256)).to(device)
    y = tw.linear(x, w)
    watched = [weakref.ref(getattr(each, "buffer", each)) for each in (x, y, w.packed)]
    del x, w, y
    gc.collect()
    assert [each() for each in watched] == [None] * 3
