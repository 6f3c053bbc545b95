"""What the kernel benchmarks share: shapes, the check of the answer, and rows of results."""

import json
import platform
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

from tritwise.arrays import to_host
from tritwise.backends import get_backend
from tritwise.timing import UNCACHED_BYTES as UNCACHED_BYTES
from tritwise.timing import alternate
from tritwise.timing import copies_of as copies_of

# N x K of the layers, with q, k, v and gate, up fused as the runtime has them
SHAPES = {
    "bonsai-1.7b": [(4096, 2048), (2048, 2048), (12288, 2048), (2048, 6144)],
    "bonsai-8b": [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],
    "bitnet-2b4t": [(3840, 2560), (2560, 2560), (13824, 2560), (2560, 6912)],
}
LAYERS = [shape for shapes in SHAPES.values() for shape in shapes]
ROW_COUNTS = (1, 2, 4, 16, 64, 512)
RESULTS = Path(__file__).parent / "results"


def check(name: str, actual, expected: np.ndarray, bound: float) -> float:
    """Stop unless the relative L2 error is within `bound`: a wrong answer has no speed."""
    error = float(np.linalg.norm(to_host(actual).astype(np.float64) - expected) / np.linalg.norm(expected))
    if not error <= bound:
        raise SystemExit(f"{name}: relative error {error:.2g} exceeds {bound:.2g}")
    return error


def geometric_mean(values) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


class Report:
    """Rows of timings, and the machine that gave them."""

    def __init__(self, device: str, **facts):
        versions = {"python": platform.python_version()}
        for package in "numpy", "numba", "torch", "triton", "wgpu":
            try:
                versions[package] = version(package)
            except PackageNotFoundError:
                continue
        self.about = {"hardware": get_backend(device).describe(), "versions": versions, **facts}
        self.rows: list[dict] = []

    def time(
        self,
        labels: dict,
        rivals: Mapping[str, Callable],
        calls: int = 1,
        rounds: int = 7,
        pause: float = 0.0,
    ) -> dict:
        """Alternate `rivals`, each of which makes `calls` calls and waits, and keep the time per call."""
        timings = alternate(rivals, rounds, pause)
        microseconds = {name: round(t.seconds / calls * 1e6, 2) for name, t in timings.items()}
        row = {**labels, "us": microseconds, "spread": round(max(t.spread for t in timings.values()), 3)}
        self.rows.append(row)
        print(json.dumps(row), flush=True)
        return row

    def save(self, path: Path) -> None:
        """One JSON object a line: first the machine, then the rows."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text("".join(json.dumps(line) + "\n" for line in (self.about, *self.rows)))
