"""Looks for cliffs: the CPU kernels on shapes, strides and types that nothing was tuned to, beside PyTorch.

    OPENBLAS_THREAD_TIMEOUT=20 python -m benchmarks.sweep

Prints our speed over the peer's, worst first. For packed weights the peer has the same matrix in float32.
"""

import argparse
import time
from functools import partial
from itertools import product

import torch
from torch.nn import functional

import tritwise as tw
from benchmarks.harness import check
from tritwise.timing import alternate

TYPES = torch.float32, torch.bfloat16, torch.float16
TURN_SECONDS = 0.004
PAUSE = 0.015  # OpenMP's threads spin for some milliseconds after their work


def packed():
    shapes = (7, 1000), (151669, 96), (1001, 1003), (333, 20011), (5000, 2304)
    for (n, k), (kind, group) in product(shapes, [("ternary", 128), ("ternary", 32), ("binary", None)]):
        w = tw.quantize(torch.randn(n, k), kind, group_size=group)
        dense = torch.from_numpy(w.dequantize())
        for m, rule in product((1, 5, 13, 37, 300), ("float", "int8", "int8_per_token")):
            x = torch.randn(m, k)
            name = f"{kind}/{group} {rule} {m}x{n}x{k}"
            yield name, partial(tw.linear, x, w, activations=rule), partial(functional.linear, x, dense)
        x = torch.randn(k, 19).T
        yield (
            f"{kind}/{group} transposed x 19x{n}x{k}",
            partial(tw.linear, x, w),
            partial(functional.linear, x, dense),
        )


def dense():
    for (n, k), dtype, m in product(
        [(7, 1000), (30011, 50), (1001, 1003), (3000, 2304)], TYPES, (1, 3, 9, 37, 300)
    ):
        x, w = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
        for layout, each in ("", w), (" transposed w", w.T.contiguous().T):
            name = f"{str(dtype)[6:]}{layout} {m}x{n}x{k}"
            yield name, partial(tw.linear, x, each), partial(functional.linear, x, each)
    for batch, m, n, k in (8, 1, 1000, 128), (64, 4, 64, 64), (512, 1, 40, 128):
        x, w = torch.randn(batch, m, k), torch.randn(batch, n, k)
        yield f"batched {batch}x{m}x{n}x{k}", partial(tw.linear, x, w), partial(torch.bmm, x, w.mT)


def norms():
    for (m, k), dtype in product([(50000, 7), (20000, 64), (999, 1001), (3, 500001), (1, 4096)], TYPES):
        x, weight = torch.randn(m, k).to(dtype), torch.randn(k).to(dtype)
        for layout, each in ("", x), (" transposed", x.T.contiguous().T):
            for ours, peer in (tw.layer_norm, functional.layer_norm), (tw.rms_norm, functional.rms_norm):
                name = f"{ours.__name__} {str(dtype)[6:]}{layout} {m}x{k}"
                yield name, partial(ours, each, weight), partial(peer, each, (k,), weight, eps=1e-5)


def matmuls():
    for m, n, k in (1, 3001, 2003), (333, 77, 1001), (2000, 2000, 3), (65, 65, 30000):
        a, b = torch.randn(m, k), torch.randn(k, n)
        wide = torch.randn(m, 2 * k)[:, ::2]
        for layout, left, right in ("", a, b), (" transposed", a, b.T.contiguous().T), (" strided", wide, b):
            yield (
                f"matmul{layout} {m}x{n}x{k}",
                partial(tw.matmul, left, right),
                partial(torch.matmul, left, right),
            )


PARTS = {part.__name__: part for part in (packed, dense, norms, matmuls)}


def repeated(call, count):
    for _ in range(count):
        call()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--show", type=int, default=20, help="how many of the worst cases")
    options = parser.parse_args()
    torch.set_num_threads(tw.get_threads())
    for part in options.parts:
        found = []
        for name, ours, peer in PARTS[part]():
            check(name, ours(), peer().double().numpy(), 0.03)
            started = time.perf_counter()
            ours(), peer()
            count = 1 + int(TURN_SECONDS / (time.perf_counter() - started))
            rivals = {"ours": partial(repeated, ours, count), "peer": partial(repeated, peer, count)}
            us, peer_us = (t.seconds / count * 1e6 for t in alternate(rivals, 3, PAUSE).values())
            found.append((peer_us / us, name, us))
        print(
            f"{part}: {sum(ratio < 1 for ratio, *_ in found)} of {len(found)} cases are slower than the peer"
        )
        for ratio, name, us in sorted(found)[: options.show]:
            print(f"{ratio:6.2f} {us:9.0f} us  {name}", flush=True)


if __name__ == "__main__":
    main()
