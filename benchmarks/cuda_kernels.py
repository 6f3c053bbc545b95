"""The public kernels on an NVIDIA GPU, inside CUDA graphs, in turn with llama.cpp, cuBLAS and PyTorch.

    python -m benchmarks.cuda_kernels --ggml LLAMA_CPP/build/bin --out benchmarks/results/cuda_kernels.jsonl

A graph makes one call on each of many copies of the weights, so that none is still in L2. Times are per
call, and include the rounding of activations and a share of the graph's launch.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl

import tritwise as tw
from benchmarks.ggml_peer import Ggml, Products
from benchmarks.harness import LAYERS, ROW_COUNTS, Report, check, copies_of, geometric_mean
from tritwise.backends.reference import kernels
from tritwise.timing import random_weights

HEADS = [(151669, 2048), (151669, 4096)]
DENSE_HEAD = 128256, 2560
NORMS = [(1, 4096), (512, 4096), (1500, 1024), (65536, 1024), (16384, 4096)]
CHECKED_ROWS = 64  # of the weights; the reference is slow
LEAST_CALLS = 64  # in a graph of short kernels, so that launching and waiting add little to each
ERROR = {"float": 1e-5, "int8": 1e-2, "int8_per_token": 1e-5}
PARTS = ("packed", "dense", "norm", "matmul", "tiny")


def replay(calls: list[Callable]) -> Callable[[], None]:
    """One graph of `calls`, as a function that runs it and waits."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    torch.cuda.synchronize()

    def run(keep=calls) -> None:
        graph.replay()
        torch.cuda.current_stream().synchronize()

    return run


def cycle(call: Callable, copies: list, count: int) -> Callable[[], None]:
    return replay([partial(call, copies[index % len(copies)]) for index in range(count)])


def clones(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.clone() for _ in range(min(copies_of(tensor.nbytes), 512))]


@triton.jit
def _read(words, out, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * BLOCK
    tl.store(out + tl.program_id(0), tl.max(tl.load(words + first + tl.arange(0, BLOCK))))


def bandwidth(report: Report) -> None:
    """What a kernel that only reads, and a plain copy, reach on 2 GiB."""
    words = torch.randint(1 << 30, (1 << 29,), dtype=torch.int32, device="cuda")
    out = torch.empty_like(words)
    rivals = {
        "read": replay([lambda: _read[(len(words) // 8192,)](words, out, 8192, num_warps=8)] * 8),
        "copy": replay([lambda: out.copy_(words)] * 8),
    }
    us = report.time({"kernel": "bandwidth", "bytes": words.nbytes}, rivals, 8)["us"]
    report.about["read_gb_s"] = round(words.nbytes / us["read"] / 1e3)
    report.about["copy_gb_s"] = round(2 * words.nbytes / us["copy"] / 1e3)


def packed_copies(matrix) -> list:
    """Each copy has memory of its own."""
    first = tw.PackedMatrix(matrix, "cuda")
    return [first, *(tw.PackedMatrix(matrix, "cuda") for _ in range(copies_of(first.nbytes) - 1))]


def packed(report: Report, ggml: Ggml, bits: int, n: int, k: int, row_counts: list[int]) -> None:
    """Scales per 128 against llama.cpp; and, as BitNet has them, one scale a row with the per-token rule."""
    grouped, kind = random_weights(n, k, bits), "q1_0" if bits == 1 else "q2_0"
    by_row = replace(grouped, scales=grouped.scales[:, :1].astype(np.float32), group_size=k)
    data, copies = tw.PackedMatrix(grouped, "reference").to_bytes(kind), packed_copies(grouped)
    modes = {"int8": (grouped, copies), "float": (grouped, copies)}
    dense = {}
    if max(row_counts) >= 16:
        modes["int8_per_token"] = by_row, packed_copies(by_row)
        weights = torch.randn(n, k, device="cuda")
        dense = {"cublas_bf16": clones(weights.bfloat16()), "cublas_f32": clones(weights)}
    for m in row_counts:
        x = np.random.default_rng(m).standard_normal((m, k), np.float32)
        rows, out = tw.to_device(x, "cuda"), torch.empty(m, n, device="cuda")
        count = max(len(copies), LEAST_CALLS if m <= 16 else 0)
        peer = Products(ggml, data, kind, n, x, len(copies), count)
        check(kind, peer.result()[:, -CHECKED_ROWS:], kernels.linear(x, grouped[-CHECKED_ROWS:]), 2e-2)
        rivals: dict[str, Callable] = {"llama.cpp": peer}
        for rule, (matrix, own) in modes.items():
            rivals[rule] = cycle(partial(tw.linear, rows, activations=rule, out=out), own, count)
            out.fill_(torch.nan)
            rivals[rule]()
            expected = kernels.linear(x, matrix[-CHECKED_ROWS:], None, "float" if rule == "int8" else rule)
            check(f"{rule} {m}x{n}x{k}", out[:, -CHECKED_ROWS:], expected, ERROR[rule])
        if m >= 16:  # with the types of rows and results that cuBLAS has
            halved = partial(tw.linear, rows.bfloat16(), activations="int8_per_token", out=out.bfloat16())
            rivals["per_token_bf16"] = cycle(halved, modes["int8_per_token"][1], count)
        for name, own in dense.items() if m >= 16 else ():
            rivals[name] = cycle(partial(torch.nn.functional.linear, rows.to(own[0].dtype)), own, count)
        labels = {"kernel": "ternary" if bits == 2 else "binary", "m": m, "n": n, "k": k}
        report.time(labels | {"bytes": copies[0].nbytes}, rivals, count, rounds=5)


def dense(report: Report, n: int, k: int) -> None:
    """We take float32 rows; cuBLAS is given them in bfloat16."""
    copies = clones(torch.randn(n, k, device="cuda").bfloat16())
    count = max(len(copies), LEAST_CALLS)
    for m in 1, 2, 4:
        x = torch.randn(m, k, device="cuda")
        check(
            "bf16",
            tw.linear(x, copies[0])[:, -99:],
            (x.double() @ copies[0][-99:].double().T).cpu().numpy(),
            1e-5,
        )
        rivals = {
            "tritwise": cycle(partial(tw.linear, x), copies, count),
            "cublas_bf16": cycle(partial(torch.nn.functional.linear, x.bfloat16()), copies, count),
        }
        report.time({"kernel": "bf16", "m": m, "n": n, "k": k, "bytes": 2 * n * k}, rivals, count)


def norm(report: Report, m: int, k: int) -> None:
    copies, (weight, bias) = clones(torch.randn(m, k, device="cuda")), torch.randn(2, k, device="cuda")
    theirs = partial(torch.nn.functional.layer_norm, normalized_shape=(k,), weight=weight, bias=bias)
    ours, count = partial(tw.layer_norm, weight=weight, bias=bias), max(len(copies), LEAST_CALLS)
    check("layer_norm", ours(copies[0])[-99:], theirs(copies[0][-99:]).double().cpu().numpy(), 1e-6)
    rivals = {"tritwise": cycle(ours, copies, count), "pytorch": cycle(theirs, copies, count)}
    report.time({"kernel": "layer_norm", "m": m, "k": k, "bytes": 8 * m * k}, rivals, count)


def matmul(report: Report, size: int) -> None:
    a, b = torch.randn(2, size, size, device="cuda")
    products, exact = (
        {"tritwise": tw.matmul, "cublas_f32": torch.matmul},
        (a.double() @ b.double()).cpu().numpy(),
    )
    errors = {name: check(name, product(a, b), exact, 2e-6) for name, product in products.items()}
    rivals = {name: replay([partial(product, a, b)] * 4) for name, product in products.items()}
    report.time({"kernel": "matmul", "m": size, "n": size, "k": size, "errors": errors}, rivals, 4)


def tiny(report: Report) -> None:
    """What a call costs the host, with no graph."""
    x, w = torch.randn(1, 64, device="cuda"), torch.randn(64, 64, device="cuda")
    functional = torch.nn.functional
    pairs = {
        "packed": (
            partial(tw.linear, x, tw.PackedMatrix(random_weights(64, 64, 2, 64), "cuda")),
            partial(functional.linear, x, w),
        ),
        "dense": (partial(tw.linear, x, w), partial(functional.linear, x, w)),
        "matmul": (partial(tw.matmul, x, w), partial(torch.matmul, x, w)),
        "layer_norm": (partial(tw.layer_norm, x), partial(functional.layer_norm, x, (64,))),
    }

    def many(call: Callable) -> None:
        for _ in range(500):
            call()
        torch.cuda.synchronize()

    for name, (ours, theirs) in pairs.items():
        rivals = {"tritwise": partial(many, ours), "pytorch": partial(many, theirs)}
        report.time({"kernel": "tiny", "call": name}, rivals, 500)


def summarise(report: Report) -> None:
    """Geometric means of the peer's time over ours on the layers, and shares of bandwidth on large data."""
    ratios = defaultdict(list)
    for row in report.rows:
        kernel, us = row["kernel"], row["us"]
        if (row.get("n"), row.get("k")) in LAYERS:
            pairs = [("int8", "llama.cpp"), ("float", "llama.cpp"), ("float", "cublas_f32")]
            pairs += [(ours, "cublas_bf16") for ours in ("int8_per_token", "per_token_bf16", "tritwise")]
            for ours, peer in pairs:
                for rows in row["m"], "16 to 512" if row["m"] >= 16 else "1 to 4":
                    if ours in us and peer in us:
                        ratios[f"{kernel} {ours} over {peer}, M = {rows}"].append(us[peer] / us[ours])
        if row.get("bytes", 0) > 20e6 and (row.get("m") == 1 or kernel == "layer_norm"):
            rate = row["bytes"] / us.get("int8", us.get("tritwise")) / 1e3
            name = f"{kernel} {row['bytes'] / 1e6:.0f} MB, share of read bandwidth"
            ratios[name].append(rate / report.about["read_gb_s"])
    print(
        json.dumps(
            {name: round(geometric_mean(values), 2) for name, values in sorted(ratios.items())}, indent=0
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ggml", type=Path, help="the folder of libggml.so, built with CUDA")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--rows", nargs="+", type=int, default=ROW_COUNTS, help="values of M for packed weights"
    )
    parser.add_argument("--out", type=Path, help="save the rows here too")
    args = parser.parse_args()
    if "packed" in args.parts and not args.ggml:
        parser.error("the part `packed` needs --ggml")

    report = Report("cuda")
    jobs = {
        "dense": [partial(dense, report, *shape) for shape in (*LAYERS, DENSE_HEAD)],
        "norm": [partial(norm, report, *shape) for shape in NORMS],
        "matmul": [partial(matmul, report, size) for size in (512, 2048, 4096)],
        "tiny": [partial(tiny, report)],
    }
    if "packed" in args.parts:
        ggml = Ggml(args.ggml, "cuda")
        shapes = [(*shape, args.rows) for shape in LAYERS] + [(*shape, [1]) for shape in HEADS]
        jobs["packed"] = [partial(packed, report, ggml, bits, *shape) for bits in (2, 1) for shape in shapes]
    bandwidth(report)
    for part in args.parts:
        for job in jobs[part]:
            job()
            torch.cuda.empty_cache()
            if args.out:
                report.save(args.out)
    summarise(report)


if __name__ == "__main__":
    main()
