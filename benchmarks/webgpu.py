"""The WebGPU kernels against the device's memory bandwidth, cuBLAS and the published ternary shader.

    python -m benchmarks.webgpu --published ternary_matmul.wgsl --out rows.jsonl

Public calls are recorded once and replayed, as in a CUDA graph, so a time has the activation rounding and
every dispatch in it, but not Python. Whole models are in `webgpu_models.py`.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import wgpu
from ml_dtypes import bfloat16

import tritwise as tw
from benchmarks.harness import LAYERS, Report, check, copies_of
from tritwise.backends import get_backend
from tritwise.backends.reference import kernels
from tritwise.backends.webgpu.native import Dispatch
from tritwise.coded import CodedMatrix
from tritwise.timing import random_weights

ROUNDS = 5
ROUND_SECONDS = 0.02  # so that submitting and waiting are a hundredth of it
WARM_UP_SECONDS = 1.5  # under Vulkan, NVIDIA's driver raises the clock only after a while of work
CHECKED = 256  # rows of a result that are held to the reference
BOUNDS = {"float": 1e-5, "int8": 1e-2}
LARGE = (24576, 4096)
HEADS = [(151669, 2048), (151669, 4096)]

READ_ALL = """
@group(0) @binding(0) var<storage, read> data: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> sink: array<u32>;
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var all = vec4(0u);
    for (var i = 0u; i < 8u; i++) { all ^= data[(group.x * 8u + i) * 256u + thread]; }
    if ((all.x ^ all.y ^ all.z ^ all.w) == 1u) { sink[0] = 1u; }
}"""


class Bench:
    def __init__(self, device: str, shrink: int):
        self.device, self.shrink, self.gpu = device, shrink, get_backend(device).gpu
        self.rng, self.report = np.random.default_rng(0), Report(device, rounds=ROUNDS)
        self.bandwidth = None

    def normal(self, *shape: int, dtype: type = np.float32) -> np.ndarray:
        """Large arrays repeat a run of draws whose length is prime."""
        return np.resize(self.rng.standard_normal(1_000_003, np.float32).astype(dtype), shape)

    def put(self, array: np.ndarray):
        return tw.to_device(array, self.device)

    def copies(self, make: Callable, nbytes: int) -> list:
        return [make() for _ in range(max(copies_of(nbytes * self.shrink) // self.shrink, 1))]

    def recorded(self, calls: list[Callable]) -> list[Dispatch]:
        with self.gpu.recording() as dispatches:
            for call in calls:
                call()
        return dispatches

    def foreign(self, code: str, groups: int, bindings: list[list]) -> list[Dispatch]:
        """A dispatch of a shader that is not tritwise's, for each list of buffers."""
        device = self.gpu.device
        module = device.create_shader_module(code=code)
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        entries = [
            [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(each)] for each in bindings
        ]
        bind = partial(device.create_bind_group, layout=pipeline.get_bind_group_layout(0))
        return [Dispatch(pipeline, bind(entries=each), groups, 1) for each in entries]

    def replay(self, commands: Iterator) -> None:
        self.gpu.submit([next(commands)])
        self.gpu.synchronize()

    def seconds(self, dispatches: list[Dispatch]) -> float:
        commands = iter([self.gpu.encode(dispatches)])
        started = time.perf_counter()
        self.replay(commands)
        return time.perf_counter() - started

    def time(
        self, labels: dict, nbytes: int | None, calls: int, peer: Callable | None = None, **rivals
    ) -> dict:
        """Each of `rivals` is the dispatches of `calls` calls. `peer(count)` makes calls through CUDA."""
        ours = next(iter(rivals.values()))
        busy_until = time.perf_counter() + WARM_UP_SECONDS * (1 if self.bandwidth is None else 0.25)
        quickest = self.seconds(ours)
        while time.perf_counter() < busy_until:
            quickest = min(quickest, self.seconds(ours * 4) / 4)
        repeats = int(ROUND_SECONDS / quickest) + 1
        runs = {
            name: partial(self.replay, iter([self.gpu.encode(each * repeats) for _ in range(1 + ROUNDS)]))
            for name, each in rivals.items()
        }
        if peer:
            runs["cuBLAS"] = partial(peer, calls * repeats)
        row = self.report.time(labels, runs, calls * repeats, ROUNDS)
        if nbytes:
            rate = nbytes / next(iter(row["us"].values())) / 1e3
            self.bandwidth = self.bandwidth or rate
            row |= {"GB/s": round(rate), "of_bandwidth": round(rate / self.bandwidth, 3)}
        return row

    def read_bandwidth(self) -> None:
        size = min(self.gpu.binding_limit, 1 << 30) // self.shrink >> 15 << 15
        data = self.gpu.upload(
            np.resize(self.rng.integers(1 << 32, size=1_000_003, dtype=np.uint32), size // 4)
        )
        read = self.foreign(READ_ALL, size >> 15, [[data, self.gpu.allocate(16)]])
        self.time({"kernel": "read", "bytes": size}, size, 1, read=read)

    def packed(self, host: CodedMatrix, rule: str, m: int = 1, published: str | None = None) -> None:
        n, k = host.shape
        x, out = self.normal(m, k), self.put(np.zeros((m, n), np.float32))
        nbytes = host.codes.nbytes + host.scales.nbytes
        make = partial(tw.PackedMatrix, host, self.device)
        weights = self.copies(make, nbytes) if m <= 16 else [make()]
        calls = [partial(tw.linear, self.put(x), w, activations=rule, out=out) for w in weights]
        expected = kernels.linear(x, host[-CHECKED:])
        check("packed", calls[0]()[:, -CHECKED:], expected, BOUNDS[rule])
        rivals = {"tritwise": self.recorded(calls)}
        if published:
            rivals["published"] = self.published(published, host, x, expected, len(weights))
        kind = {"kernel": "ternary" if host.bits == 2 else "1-bit", "group": host.group_size, "rule": rule}
        self.time({**kind, "m": m, "n": n, "k": k}, nbytes if m == 1 else None, len(calls), **rivals)

    def published(
        self, code: str, host: CodedMatrix, x: np.ndarray, expected: np.ndarray, copies: int
    ) -> list:
        n, k = host.shape
        data, scales = tw.PackedMatrix(host).to_bytes("ternary_rows")
        sizes = self.gpu.device.create_buffer_with_data(
            data=np.array([n, k, k // 16, 0], np.uint32), usage=wgpu.BufferUsage.UNIFORM
        )
        upload, out = self.gpu.upload, self.put(np.zeros((1, n), np.float32))
        codes = np.frombuffer(data, np.uint8)
        bindings = [[upload(x), upload(codes), upload(scales), out.buffer, sizes] for _ in range(copies)]
        dispatches = self.foreign(
            code.replace("enable subgroups;", ""), n, bindings
        )  # wgpu rejects that line
        self.gpu.run(dispatches)
        check("published", out[:, -CHECKED:], expected, BOUNDS["float"])
        return dispatches

    def dense(self, m: int, n: int, k: int) -> None:
        x, w, out = (
            self.normal(m, k),
            self.normal(n, k, dtype=bfloat16),
            self.put(np.zeros((m, n), np.float32)),
        )
        calls = [
            partial(tw.linear, self.put(x), each, out=out)
            for each in self.copies(lambda: self.put(w), w.nbytes)
        ]
        check("bf16", calls[0]()[:, -CHECKED:], kernels.linear(x, w[-CHECKED:]), BOUNDS["float"])
        self.time(
            {"kernel": "bf16", "m": m, "n": n, "k": k}, w.nbytes, len(calls), tritwise=self.recorded(calls)
        )

    def layer_norm(self, m: int, k: int) -> None:
        x, (weight, bias) = self.normal(m, k), self.normal(2, k)
        call = partial(tw.layer_norm, *map(self.put, (x, weight, bias)), out=self.put(x))
        check("layer_norm", call()[-CHECKED:], kernels.norm(x[-CHECKED:], weight, bias, 1e-5, True), 1e-6)
        self.time({"kernel": "layer_norm", "m": m, "k": k}, 2 * x.nbytes, 1, tritwise=self.recorded([call]))

    def matmul(self, size: int) -> None:
        a, b = self.normal(2, size, size)
        call = partial(tw.matmul, self.put(a), self.put(b), out=self.put(a))
        error = check("matmul", call()[-CHECKED:], kernels.linear(a[-CHECKED:], b.T), 2e-6)
        labels = {"kernel": "matmul", "size": size, "error": float(f"{error:.2g}")}
        self.time(labels, None, 1, cublas(a, b), tritwise=self.recorded([call]))


def cublas(a: np.ndarray, b: np.ndarray) -> Callable | None:
    """True float32, which is PyTorch's default."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    left, right, out = (torch.from_numpy(each).cuda() for each in (a, b, a))

    def run(count: int) -> None:
        for _ in range(count):
            torch.matmul(left, right, out=out)
        torch.cuda.synchronize()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="webgpu")
    parser.add_argument("--published", type=Path, help="ternary_matmul.wgsl; needs subgroups of 32 or more")
    parser.add_argument("--layers", action="store_true", help="also time every layer shape of the models")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, to try the benchmark out")
    parser.add_argument("--out", type=Path, help="save the rows here too")
    args = parser.parse_args()

    bench, shrink = Bench(args.device, args.shrink), args.shrink
    bench.read_bandwidth()
    n, k = LARGE[0] // shrink, LARGE[1]
    ternary = random_weights(n, k, 2)
    by_row = CodedMatrix(ternary.codes, ternary.scales[:, :1].astype(np.float32), k, 2, 1, k)
    bench.packed(by_row, "float", published=args.published and args.published.read_text(encoding="utf-8-sig"))
    bench.packed(ternary, "float")
    for bits in 2, 1:
        for rows, columns in (LAYERS if args.layers else [LARGE]) + HEADS:
            bench.packed(random_weights(rows // shrink, columns, bits), "int8")
    for m in 4, 64, 512:
        bench.packed(ternary, "int8", m)
    for m, rows, columns in (1, *LARGE), (4, *LARGE), (1, 128256, 2560):
        bench.dense(m, rows // shrink, columns)
    for rows, columns in (65536, 1024), (16384, 4096):
        bench.layer_norm(rows // shrink, columns)
    bench.matmul(max(4096 // shrink, 16))
    for row in bench.report.rows:
        print(json.dumps(row))
    if args.out:
        bench.report.save(args.out)


if __name__ == "__main__":
    main()
