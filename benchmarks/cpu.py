"""The CPU kernels through their public calls, each in turn with its peer.

    python -m benchmarks.cpu --ggml LLAMA_CPP/build/bin --out benchmarks/results/cpu_kernels.jsonl

Weights are cycled through more memory than any cache holds, except for many rows, where arithmetic is the
limit and fewer copies serve.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits

import tritwise as tw
from benchmarks.ggml_peer import Ggml, Products
from benchmarks.harness import LAYERS, ROW_COUNTS, UNCACHED_BYTES, Report, check, copies_of
from tritwise.backends.cpu.backend import sweep
from tritwise.backends.reference import kernels
from tritwise.timing import BLAS_PAUSE, random_weights

PAUSE = 0.02  # OpenMP's threads spin for some milliseconds after their work
CHECKED_ROWS = 256  # of the weights
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def each(function, operands):
    def run():
        for operand in operands:
            function(operand)

    return run


def sweeps():
    """Rivals that only read UNCACHED_BYTES. The fastest gives the memory bandwidth of the moment."""
    memory = np.ones(UNCACHED_BYTES, np.uint8)
    return {f"read_{streams}": partial(sweep, memory, streams) for streams in (1, 2, 4, 8)}


def note_bandwidth(row, nbytes, calls):
    """Replace the sweeps in a row by the share of the best one's rate that we reached."""
    best = min(row["us"].pop(name) for name in list(row["us"]) if name.startswith("read_")) * calls
    row["read_gb_s"] = round(UNCACHED_BYTES / best / 1e3, 1)
    row["bandwidth_share"] = round(nbytes / row["us"]["tritwise"] / 1e3 / row["read_gb_s"], 3)


def packed(report, options):
    ggml, reads = Ggml(options.ggml, "cpu", options.threads), sweeps()
    for (kind, bits, peer_type), (n, k) in (
        (family, shape)
        for family in [("ternary", 2, "tq2_0"), ("binary", 1, "q1_0")]
        for shape in options.shapes
    ):
        coded = random_weights(n, k, bits)
        copies = [tw.PackedMatrix(coded)]
        copies += [tw.PackedMatrix(coded) for _ in range(copies_of(copies[0].nbytes) - 1)]
        data = copies[0].to_bytes(peer_type)
        for m in options.rows:
            x, used = normal(m, k), copies[: max(1, len(copies) // (1 if m <= 4 else m))]
            peer = Products(ggml, data, peer_type, n, x, len(used))
            expected, rivals = kernels.linear(x, coded[:CHECKED_ROWS]), {"llama.cpp": peer}
            check("llama.cpp", peer.result()[:, :CHECKED_ROWS], expected, 0.02)
            for name, rule, bound in ("tritwise", "int8", 0.007), ("tritwise_float", "float", 1e-5):
                check(name, tw.linear(x, used[0], activations=rule)[:, :CHECKED_ROWS], expected, bound)
                rivals[name] = each(partial(tw.linear, x, activations=rule), used)
            if m >= 16:
                rivals["dense_f32"] = each(partial(np.matmul, x), [coded.dequantize().T] * len(used))
            labels, rounds = {"kernel": kind, "m": m, "n": n, "k": k}, 3 if m >= 64 else 7
            pause = BLAS_PAUSE if m >= 16 else PAUSE
            row = report.time(labels, rivals | (reads if m == 1 else {}), len(used), rounds, pause)
            if m == 1:
                note_bandwidth(row, used[0].nbytes, len(used))


def bf16(report, options):
    for n, k in options.shapes:
        first = torch.from_numpy(normal(n, k)).bfloat16()
        tensors = [first.clone() for _ in range(copies_of(first.nbytes))]
        rivals = {}
        for m in 1, 2, 4:
            x = torch.from_numpy(normal(m, k))
            check("bf16", tw.linear(x, first), (x.double() @ first.double().T).numpy(), 1e-5)
            rivals[f"tritwise_{m}"] = each(partial(tw.linear, x), tensors)
            rivals[f"pytorch_{m}"] = each(partial(torch.nn.functional.linear, x.bfloat16()), tensors)
        report.time({"kernel": "bf16", "n": n, "k": k}, rivals, len(tensors), 5, PAUSE)


def layer_norm(report, options):
    for m, k in (1500, 1024), (512, 4096), (64, 2560), (16384, 1024):
        x, weight, bias = (torch.from_numpy(normal(*shape)) for shape in [(m, k), (k,), (k,)])
        out, calls = torch.empty_like(x), range(max(2, 40_000_000 // x.numel()))
        expected = kernels.norm(x.numpy(), weight.numpy(), bias.numpy(), 1e-5, True)
        check("layer norm", tw.layer_norm(x, weight, bias), expected, 1e-6)
        rivals = {
            "tritwise_out": partial(tw.layer_norm, weight=weight, bias=bias, out=out),
            "tritwise": partial(tw.layer_norm, weight=weight, bias=bias),
            "pytorch": partial(
                torch.nn.functional.layer_norm, normalized_shape=(k,), weight=weight, bias=bias
            ),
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
        report.time({"kernel": "gemm", "n": size}, rivals, calls, 7, BLAS_PAUSE)


def tiny(report, options):
    """What a call costs apart from its work, on NumPy arrays and on tensors."""
    x, w = normal(1, 128), normal(16, 128)
    tensor_x, tensor_w, ternary = torch.from_numpy(x), torch.from_numpy(w), tw.quantize(w)
    half_w, functional = w.astype(bfloat16), torch.nn.functional
    peers = (
        partial(functional.linear, weight=tensor_w),
        partial(functional.layer_norm, normalized_shape=(128,)),
    )
    for call, on_arrays, on_tensors, peer in [
        ("packed", partial(tw.linear, w=ternary), partial(tw.linear, w=ternary), peers[0]),
        ("dense", partial(tw.linear, w=half_w), partial(tw.linear, w=tensor_w), peers[0]),
        ("layer_norm", tw.layer_norm, tw.layer_norm, peers[1]),
        (
            "matmul",
            partial(tw.matmul, b=w.T),
            partial(tw.matmul, b=tensor_w.T),
            partial(torch.matmul, other=tensor_w.T),
        ),
    ]:
        rivals = {
            "tritwise": (on_arrays, x),
            "tritwise_torch": (on_tensors, tensor_x),
            "pytorch": (peer, tensor_x),
        }
        rivals = {name: each(run, [operand] * 2000) for name, (run, operand) in rivals.items()}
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
