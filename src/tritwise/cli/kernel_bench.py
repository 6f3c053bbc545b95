"""The five kernels, timed through their public calls, in turn with NumPy and a plain read of memory."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tritwise.backends import get_backend
from tritwise.backends.reference import kernels
from tritwise.conformance.case import require_close
from tritwise.matrix import PackedMatrix
from tritwise.ops import layer_norm, linear, matmul, to_device
from tritwise.plan import Rule
from tritwise.timing import BLAS_PAUSE, UNCACHED_BYTES, alternate, copies_of, random_weights

N, K = 12288, 2048  # the gate and up matrices of a 1.7B model
ERRORS: dict[Rule, float] = {"float": 1e-5, "int8": 7e-3}


class Work(NamedTuple):
    name: str
    ours: list[Callable[[], Any]]  # one call for each copy of the operands
    numpy: Callable[[], Any]  # the same job in float32
    nbytes: int = 0  # moved by a call, where memory is the limit


def bench_kernels(device: str, repeats: int, as_json: bool) -> None:
    backend, console = get_backend(device), Console(stderr=True)

    def run_all(calls: list[Callable[[], Any]]) -> None:
        for call in calls:
            call()
        backend.synchronize()

    rows = []
    reads = {f"read {index}": partial(run_all, [read]) for index, read in enumerate(_reads(backend.name))}
    rate = UNCACHED_BYTES / min(timing.seconds for timing in alternate(reads, repeats).values())
    for work in _works(backend.name):
        console.print(f"Timing {work.name}", style="dim", highlight=False)
        times = alternate({"ours": partial(run_all, work.ours), "numpy": work.numpy}, repeats, BLAS_PAUSE)
        seconds = times["ours"].seconds / len(work.ours)
        row = {"kernel": work.name, "us": seconds * 1e6, "numpy_us": times["numpy"].seconds * 1e6}
        rows.append(row | {"bandwidth_share": work.nbytes / seconds / rate or None})
    report = {"device": backend.name, "hardware": backend.describe(), "read_gb_s": rate / 1e9, "rows": rows}
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)


def _reads(device: str) -> list[Callable[[], Any]]:
    """Ways to read UNCACHED_BYTES. On a GPU, a float32 matrix times a vector is as quick as any."""
    memory = np.ones((UNCACHED_BYTES // (4 * K), K), np.float32)
    if device != "cpu":
        return [partial(linear, to_device(memory[0], device), to_device(memory, device))]
    from tritwise.backends.cpu.backend import sweep

    return [partial(sweep, memory, streams) for streams in (2, 4, 8)]


def _works(device: str) -> Iterator[Work]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((512, K), np.float32)
    there = to_device(x, device)
    for name, bits in ("ternary", 2), ("1-bit", 1):
        coded = random_weights(N, K, bits)
        dense, packed = coded.dequantize(), [PackedMatrix(coded, device)]
        packed += [PackedMatrix(coded, device) for _ in range(copies_of(packed[0].nbytes) - 1)]
        cases: list[tuple[int, Rule]] = [(1, "int8"), (1, "float"), (512, "int8")]
        for m, rule in cases:
            calls: list = [
                partial(linear, there[:m], w, activations=rule) for w in packed[: 2 if m > 1 else None]
            ]
            require_close(calls[0]()[:, :64], kernels.linear(x[:m], coded[:64]), ERRORS[rule])
            label, traffic = f"{name} x {rule}, {m} row{'s' * (m > 1)}", packed[0].nbytes * (m == 1)
            yield Work(label, calls, partial(np.matmul, x[:m], dense.T), traffic)
    halves = [to_device(dense.astype(bfloat16), device) for _ in range(copies_of(dense.nbytes // 2))]
    for m in 1, 4:
        calls = [partial(linear, there[:m], w) for w in halves]
        require_close(calls[0]()[:, :64], kernels.linear(x[:m], dense[:64].astype(bfloat16)))
        yield Work(
            f"bf16, {m} row{'s' * (m > 1)}", calls, partial(np.matmul, x[:m], dense.T), dense.nbytes // 2
        )

    normalise = partial(layer_norm, there, out=to_device(np.empty_like(x), device))
    require_close(normalise(), kernels.norm(x, None, None, 1e-5, True))
    yield Work(f"layer norm, 512 x {K}", [normalise] * 20, partial(_numpy_layer_norm, x))
    multiply = partial(matmul, there, to_device(dense[:K], device).T)
    require_close(multiply(), kernels.linear(x, dense[:K]))
    yield Work(f"f32 GEMM, 512 x {K} x {K}", [multiply], partial(np.matmul, x, dense[:K].T))


def _numpy_layer_norm(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _show(report: dict[str, Any]) -> None:
    table = Table(Column("Kernel", no_wrap=True), box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "us", "NumPy, us", "Speed-up", "Of bandwidth":
        table.add_column(heading, justify="right")
    for row in report["rows"]:
        ours, theirs, share = row["us"], row["numpy_us"], row["bandwidth_share"]
        table.add_row(
            row["kernel"], f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.1f}x", share and f"{share:.0%}"
        )
    print(f"{report['device']}: {report['hardware']}. Memory reads at {report['read_gb_s']:.0f} GB/s.")
    print(f"Weights are {N} x {K}, and never in cache for up to four rows. NumPy uses float32 on the CPU.")
    Console().print(table)
