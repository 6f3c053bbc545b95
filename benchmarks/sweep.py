"""Looks for cliffs: the kernels on shapes, strides and types that nothing was tuned to, beside PyTorch.

    OPENBLAS_THREAD_TIMEOUT=20 python -m benchmarks.sweep
    python -m benchmarks.sweep --device cuda --out rows.jsonl

Prints our speed over the peer's, worst first. For packed weights the peer has the same matrix in float32.
On a GPU the peer is PyTorch on CUDA, and each case is timed twice: as calls, and replayed without Python.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch.nn import functional

import tritwise as tw
from benchmarks.harness import Report, check
from tritwise.backends import get_backend
from tritwise.timing import alternate

TYPES = torch.float32, torch.bfloat16, torch.float16
RULES = "float", "int8", "int8_per_token"
TURN_SECONDS = 0.004
PAUSE = 0.015  # OpenMP's threads spin for some milliseconds after their work
GPU_TURN_SECONDS = 0.01  # a GPU takes 0.2 ms to go from one program's work to the other's
MOST_GPU_CALLS = 300
ROUNDS = 3


def quantized(n, k, kind, group, on):
    """The packed matrix, and the same in float32."""
    w = tw.quantize(torch.randn(n, k), kind, group_size=group)
    return w, torch.tensor(w.dequantize(), device=on)


def packed_case(name, x, w, dense, rule):
    return name, partial(tw.linear, x, w, activations=rule), partial(functional.linear, x, dense)


def packed(on):
    shapes = (7, 1000), (151669, 96), (1001, 1003), (333, 20011), (5000, 2304)
    for (n, k), (kind, group) in product(shapes, [("ternary", 128), ("ternary", 32), ("binary", None)]):
        w = quantized(n, k, kind, group, on)
        for m, rule in product((1, 5, 13, 37, 300), RULES):
            yield packed_case(f"{kind}/{group} {rule} {m}x{n}x{k}", torch.randn(m, k, device=on), *w, rule)
        yield packed_case(
            f"{kind}/{group} transposed x 19x{n}x{k}", torch.randn(k, 19, device=on).T, *w, "float"
        )


def rows(on):
    n, k = (9001, 3200) if on == "cuda" else (1500, 1664)
    w = quantized(n, k, "ternary", 128, on)
    for rule, m in product(RULES, [*range(1, 41), 65, 130, *[2500] * (on == "cuda")]):
        yield packed_case(f"ternary/128 {rule} {m}x{n}x{k}", torch.randn(m, k, device=on), *w, rule)


def dense(on):
    shapes = [(7, 1000), (30011, 50), (1001, 1003), (3000, 2304), *[(9001, 7000)] * (on == "cuda")]
    for (n, k), dtype, m in product(shapes, TYPES, (1, 3, 9, 37, 300)):
        x, w = torch.randn(m, k, device=on).to(dtype), torch.randn(n, k, device=on).to(dtype)
        for layout, each in ("", w), (" transposed w", w.T.contiguous().T):
            name = f"{str(dtype)[6:]}{layout} {m}x{n}x{k}"
            yield name, partial(tw.linear, x, each), partial(functional.linear, x, each)
    for (n, k), dtype, m in product(shapes[2:] if on == "cuda" else [], TYPES[1:], (1, 9, 37, 300)):
        x, w = torch.randn(m, k, device=on), torch.randn(n, k, device=on).to(dtype)
        yield (
            f"float32 on {str(dtype)[6:]} {m}x{n}x{k}",
            partial(tw.linear, x, w),
            partial(functional.linear, x, w.float()),
        )
    for batch, m, n, k in (8, 1, 1000, 128), (64, 4, 64, 64), (512, 1, 40, 128):
        x, w = torch.randn(batch, m, k, device=on), torch.randn(batch, n, k, device=on)
        yield f"batched {batch}x{m}x{n}x{k}", partial(tw.linear, x, w), partial(torch.bmm, x, w.mT)


def norms(on):
    shapes = [(50000, 7), (20000, 64), (999, 1001), (3, 500001), (1, 4096), *[(9000, 5003)] * (on == "cuda")]
    for (m, k), dtype in product(shapes, TYPES):
        x, weight = torch.randn(m, k, device=on).to(dtype), torch.randn(k, device=on).to(dtype)
        for layout, each in ("", x), (" transposed", x.T.contiguous().T):
            for ours, peer in (tw.layer_norm, functional.layer_norm), (tw.rms_norm, functional.rms_norm):
                name = f"{ours.__name__} {str(dtype)[6:]}{layout} {m}x{k}"
                yield name, partial(ours, each, weight), partial(peer, each, (k,), weight, eps=1e-5)


def matmuls(on):
    large = [(3001, 2999, 3003), (5000, 900, 5000)] * (on == "cuda")
    for m, n, k in (1, 3001, 2003), (333, 77, 1001), (2000, 2000, 3), (65, 65, 30000), *large:
        a, b = torch.randn(m, k, device=on), torch.randn(k, n, device=on)
        wide = torch.randn(m, 2 * k, device=on)[:, ::2]
        for layout, left, right in ("", a, b), (" transposed", a, b.T.contiguous().T), (" strided", wide, b):
            name = f"matmul{layout} {m}x{n}x{k}"
            yield name, partial(tw.matmul, left, right), partial(torch.matmul, left, right)


PARTS = {part.__name__: part for part in (packed, rows, dense, norms, matmuls)}


def moved(operand, device):
    """With its strides."""
    if isinstance(operand, tw.PackedMatrix) or not device.startswith("webgpu"):
        return tw.to_device(operand, device)
    memory = tw.to_device(operand.new_empty(0).set_(operand.untyped_storage()), device)
    strides = tuple(step * operand.itemsize for step in operand.stride())
    return replace(memory, shape=tuple(operand.shape), strides=strides)


def checked(part, device):
    """A part's cases, with our operands on the device, once each has given the peer's answer."""
    places = {}
    for name, ours, peer in PARTS[part]("cpu" if device == "cpu" else "cuda"):
        places = {each: places[each] if each in places else moved(each, device) for each in ours.args}
        placed = partial(ours.func, *map(places.get, ours.args), **ours.keywords)
        check(name, placed(), peer().double().cpu().numpy(), 0.03)
        yield name, placed, peer


def repeated(call, count, wait=lambda: None):
    for _ in range(count):
        call()
    wait()


def replayed(call, count, device):
    """A turn of calls as a function that leaves Python out, and waits."""
    backend = get_backend(device)
    if device.startswith("webgpu"):
        with backend.gpu.recording() as dispatches:
            call()
        commands = [backend.gpu.encode(dispatches * count) for _ in range(1 + ROUNDS)]
        return lambda: (backend.gpu.submit([commands.pop()]), backend.synchronize())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        repeated(call, count)
        graph.capture_end()
    return partial(repeated, graph.replay, 1, backend.synchronize)


def microseconds(ours, peer, device):
    """Ours and the peer's, for each way of calling."""
    if device == "cpu":
        started = time.perf_counter()
        ours(), peer()
        count, pause = 1 + int(TURN_SECONDS / (time.perf_counter() - started)), PAUSE
        ways = {"calls": [partial(repeated, call, count) for call in (ours, peer)]}
    else:
        pause, sides = lambda: None, [(ours, device), (peer, "cuda")]
        started = time.perf_counter()
        repeated(ours, 10, get_backend(device).synchronize)
        count = 10 + min(int(10 * GPU_TURN_SECONDS / (time.perf_counter() - started)), MOST_GPU_CALLS)
        ways = {
            "calls": [partial(repeated, call, count, get_backend(on).synchronize) for call, on in sides],
            "replayed": [replayed(call, count, on) for call, on in sides],
        }
    timings = {way: alternate(dict(enumerate(pair)), ROUNDS, pause) for way, pair in ways.items()}
    return {way: [round(t.seconds / count * 1e6, 1) for t in pair.values()] for way, pair in timings.items()}


def summarize(part, found, show):
    for way in found[0]["us"]:
        ratios = sorted(
            (row["us"][way][1] / row["us"][way][0], row["us"][way][0], row["case"]) for row in found
        )
        slower, middle = sum(ratio < 1 for ratio, *_ in ratios), ratios[len(ratios) // 2][0]
        print(f"{part}, {way}: {slower} of {len(found)} cases are slower than the peer; median {middle:.2f}")
        for ratio, us, name in ratios[:show]:
            print(f"{ratio:6.2f} {us:9.0f} us  {name}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--show", type=int, default=20, help="how many of the worst cases")
    parser.add_argument("--out", type=Path, help="save every case here")
    options = parser.parse_args()
    device, report = options.device, Report(options.device)
    torch.set_num_threads(tw.get_threads())
    for part in options.parts:
        cases = checked(part, device)
        found = [{"part": part, "case": name, "us": microseconds(*calls, device)} for name, *calls in cases]
        summarize(part, found, options.show)
        report.rows += found
    if options.out:
        report.save(options.out)


if __name__ == "__main__":
    main()
