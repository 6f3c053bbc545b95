"""The CPU kernels through their public calls, each in turn with its peer.

    OPENBLAS_THREAD_TIMEOUT=20 python -m benchmarks.cpu --ggml LLAMA_CPP/build/bin --out ROWS.jsonl

The variable stops the threads of NumPy's BLAS from spinning on into the next rival's turn.

No call finds its weights in a cache: a turn cycles through 300 MB of copies. With M rows it takes only
one copy in M, and the caches are flushed before it.
"""

import argparse
import operator
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

import tritwise as tw
from benchmarks.ggml_peer import Ggml, Products
from benchmarks.harness import LAYERS, ROW_COUNTS, UNCACHED_BYTES, Report, check, copies_of
from tritwise.backends.cpu.backend import sweep
from tritwise.backends.reference import kernels
from tritwise.timing import random_weights

PAUSE = 0.02  # OpenMP's threads spin for some milliseconds after their work
FAMILIES = {"ternary": (2, "tq2_0"), "binary": (1, "q1_0")}  # bits, and llama.cpp's fastest type
MEMORY = np.ones(UNCACHED_BYTES, np.uint8)
CHECKED_ROWS = 256  # of the weights
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def each(function, operands):
    def run():
        for operand in operands:
            function(operand)

    return run


def flush():
    time.sleep(PAUSE)
    MEMORY.max()


def time_beside_reads(report, labels, rivals, copies, ours):
    """Also alternate with plain reads of memory, and note the share of the best one's rate that we reach."""
    reads = {f"read_{streams}": partial(sweep, MEMORY, streams) for streams in (2, 4, 8)}
    row = report.time(labels, rivals | reads, len(copies), 7, PAUSE)
    row["read_gb_s"] = round(MEMORY.nbytes / min(map(row["us"].pop, reads)) / len(copies) / 1e3, 1)
    row["bandwidth_share"] = round(copies[0].nbytes / row["us"][ours] / 1e3 / row["read_gb_s"], 3)


def packed(report, options):
    ggml = Ggml(options.ggml, "cpu", options.threads)
    for (kind, (bits, peer_type)), (n, k) in product(FAMILIES.items(), options.shapes):
        coded = random_weights(n, k, bits)
        dense, copies = coded.dequantize().T, [tw.PackedMatrix(coded)]
        copies += [tw.PackedMatrix(coded) for _ in range(copies_of(copies[0].nbytes) - 1)]
        data = copies[0].to_bytes(peer_type)
        for m in options.rows:
            x, used = normal(m, k), copies[: max(1, len(copies) // m)]
            peer = Products(ggml, data, peer_type, n, x, len(used))
            expected, rivals = kernels.linear(x, coded[:CHECKED_ROWS]), {"llama.cpp": peer}
            check("llama.cpp", peer.result()[:, :CHECKED_ROWS], expected, 0.02)
            for name, rule, bound in ("tritwise", "int8", 0.007), ("tritwise_float", "float", 1e-5):
                check(name, tw.linear(x, used[0], activations=rule)[:, :CHECKED_ROWS], expected, bound)
                rivals[name] = each(partial(tw.linear, x, activations=rule), used)
            if m >= 16:
                rivals["dense_f32"] = each(partial(np.matmul, x), [dense] * len(used))
            labels = {"kernel": kind, "m": m, "n": n, "k": k}
            if m == 1:
                time_beside_reads(report, labels, rivals, used, "tritwise")
            else:
                report.time(labels, rivals, len(used), 3, flush)


def bf16(report, options):
    for n, k in options.shapes:
        first = torch.from_numpy(normal(n, k)).bfloat16()
        copies, rivals = [first.clone() for _ in range(copies_of(first.nbytes))], {}
        for m in 1, 2, 4:
            x = torch.from_numpy(normal(m, k))
            expected = (x.double() @ first[:CHECKED_ROWS].double().T).numpy()
            check("bf16", tw.linear(x, first)[:, :CHECKED_ROWS], expected, 1e-5)
            rivals[f"tritwise_{m}"] = each(partial(tw.linear, x), copies)
            rivals[f"pytorch_{m}"] = each(partial(functional.linear, x.bfloat16()), copies)
        time_beside_reads(report, {"kernel": "bf16", "n": n, "k": k}, rivals, copies, "tritwise_1")


def layer_norm(report, options):
    for m, k in (1500, 1024), (512, 4096), (64, 2560), (16384, 1024):
        x, weight, bias = (torch.from_numpy(normal(*shape)) for shape in [(m, k), (k,), (k,)])
        out, calls = torch.empty_like(x), range(max(2, 40_000_000 // x.numel()))
        expected = kernels.norm(x.numpy(), weight.numpy(), bias.numpy(), 1e-5, True)
        check("layer norm", tw.layer_norm(x, weight, bias), expected, 1e-6)
        rivals = {
            "tritwise_out": partial(tw.layer_norm, weight=weight, bias=bias, out=out),
            "tritwise": partial(tw.layer_norm, weight=weight, bias=bias),
            "copy": out.copy_,
            "pytorch": partial(functional.layer_norm, normalized_shape=(k,), weight=weight, bias=bias),
        }
        rivals = {name: each(run, [x] * len(calls)) for name, run in rivals.items()}
        report.time({"kernel": "layer_norm", "m": m, "k": k}, rivals, len(calls), 9, PAUSE)


def gemm(report, options):
    for size in 256, 1024, 2048:
        a, b, c = normal(size, size), normal(size, size), normal(size, size)
        check("gemm", tw.matmul(a, b), kernels.linear(a, b.T), 2e-6)
        rivals = {
            "tritwise": partial(tw.matmul, b=b),
            "numpy": lambda a, b=b: a @ b,
            "tritwise_accumulate": partial(tw.matmul, b=b, out=c, accumulate=True),
            "numpy_accumulate": lambda a, b=b, c=c: np.add(c, a @ b, out=c),
        }
        calls = (2048 // size) ** 3 // 4 or 1
        rivals = {name: each(run, [a] * calls) for name, run in rivals.items()}
        report.time({"kernel": "gemm", "n": size}, rivals, calls, 7, PAUSE)


def tiny(report, options):
    """What a call costs apart from its work, on NumPy arrays and on tensors."""
    x, w = normal(1, 128), normal(16, 128)
    tx, tensor_w, ternary = torch.from_numpy(x), torch.from_numpy(w), tw.quantize(w)
    calls = {  # our function, its other operands as arrays and as tensors, and PyTorch's with its own
        "packed": (tw.linear, [ternary], [ternary], functional.linear, [tensor_w]),
        "dense": (tw.linear, [w], [tensor_w], functional.linear, [tensor_w]),
        "layer_norm": (tw.layer_norm, [], [], functional.layer_norm, [(128,)]),
        "matmul": (tw.matmul, [w.T], [tensor_w.T], torch.matmul, [tensor_w.T]),
    }
    for call, (ours, arrays, tensors, peer, theirs) in calls.items():
        runs = partial(ours, x, *arrays), partial(ours, tx, *tensors), partial(peer, tx, *theirs)
        names = "tritwise", "tritwise_torch", "pytorch"
        rivals = {name: each(operator.call, [run] * 2000) for name, run in zip(names, runs, strict=True)}
        report.time({"kernel": "tiny", "call": call}, rivals, 2000, 15)


PARTS = {part.__name__: part for part in (packed, bf16, layer_norm, gemm, tiny)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ggml", type=Path, help="the folder that holds llama.cpp's libggml.so")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", nargs="+", type=int, default=ROW_COUNTS)
    parser.add_argument(
        "--shapes", nargs="+", type=lambda text: tuple(map(int, text.split("x"))), default=LAYERS
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if "packed" in options.parts and not options.ggml:
        parser.error("the packed kernels need --ggml")
    tw.set_threads(options.threads)
    torch.set_num_threads(options.threads)
    threadpool_limits(options.threads)
    report = Report("cpu")
    for part in options.parts:
        PARTS[part](report, options)
    if options.out:
        report.save(options.out)


if __name__ == "__main__":
    main()
