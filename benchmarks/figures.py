"""The CPU tables and the chart of docs/benchmarks.md, from the rows in benchmarks/results.

python -m benchmarks.figures
"""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.harness import RESULTS, ROW_COUNTS, geometric_mean

DOCS = Path(__file__).parent.parent / "docs"
FAMILIES = {"ternary": "Ternary", "binary": "1-bit"}


def rows_of(name):
    return [json.loads(line) for line in (RESULTS / name).read_text().splitlines()[1:]]


def matching(rows, **labels):
    """The rows whose labels have one of the given values each."""
    allowed = {key: value if isinstance(value, tuple) else (value,) for key, value in labels.items()}
    return [row for row in rows if all(row.get(key) in values for key, values in allowed.items())]


def ratio(rows, over, under="tritwise"):
    return geometric_mean(row["us"][over] / row["us"][under] for row in rows)


def share(rows):
    return f"{geometric_mean(row['bandwidth_share'] for row in rows):.0%}"


def table(headings, lines):
    lines = [headings, ["---"] * len(headings), *lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def packed_table(rows):
    lines = []
    for kernel, name in FAMILIES.items():
        for rule, ours, peer, shown in [
            ("int8", "tritwise", "llama.cpp", "llama.cpp"),
            ("float", "tritwise_float", "llama.cpp", "llama.cpp"),
            ("float", "tritwise_float", "dense_f32", "NumPy f32"),
        ]:
            each = [matching(rows, kernel=kernel, m=m) for m in ROW_COUNTS]
            cells = [f"{ratio(some, peer, ours):.2f}" if peer in some[0]["us"] else "" for some in each]
            lines.append([f"{name}, {rule}", shown, *cells])
    return table(["Weights, activations", "Peer", *(f"M = {m}" for m in ROW_COUNTS)], lines)


def other_table(rows):
    bf16, norm, gemm = (matching(rows, kernel=kernel) for kernel in ("bf16", "layer_norm", "gemm"))
    over_torch = ", ".join(f"{ratio(bf16, f'pytorch_{m}', f'tritwise_{m}'):.2f}" for m in (1, 2, 4))
    lines = [
        *([f"{name}, M = 1", "Share of memory bandwidth", share(matching(rows, kernel=kernel, m=1))]
          for kernel, name in FAMILIES.items()),
        ["bf16, M = 1", "Share of memory bandwidth", share(bf16)],
        ["bf16, M = 1, 2, 4", "Speed over PyTorch", over_torch],
        ["bf16", "Time of four rows over one", f"{ratio(bf16, 'tritwise_4', 'tritwise_1'):.2f}"],
        ["Layer norm into `out`", "Speed over PyTorch", f"{ratio(norm, 'pytorch', 'tritwise_out'):.2f}"],
        ["Layer norm into `out`", "Speed over a plain copy", f"{ratio(norm, 'copy', 'tritwise_out'):.2f}"],
        ["Layer norm", "Speed over PyTorch", f"{ratio(norm, 'pytorch'):.2f}"],
        ["f32 GEMM", "Speed over NumPy", f"{ratio(gemm, 'numpy'):.2f}"],
        ["f32 GEMM, accumulating", "Speed over NumPy",
         f"{ratio(gemm, 'numpy_accumulate', 'tritwise_accumulate'):.2f}"],
    ]  # fmt: skip
    for row in matching(rows, kernel="tiny"):
        times = ", ".join(f"{row['us'][name]:.1f}" for name in ("tritwise", "tritwise_torch", "pytorch"))
        lines.append([f"Tiny call, {row['call']}", "µs on arrays, on tensors, and PyTorch's", times])
    return table(["Kernel", "Measure", "Result"], lines)


def model_table(rows):
    lines = []
    for row in matching(rows, test=("decode", "prompt", "deep")):
        rates = {name.split(" -")[0]: rate for name, rate in row["medians"].items()}
        peers = [rates.get(name) for name in ("llama.cpp", "ik_llama.cpp")]
        for name in (name for name in rates if name.startswith("tritwise")):
            test = row["test"].replace("deep", "decode after 4096") + name.replace("tritwise", "").replace(
                " ", ", "
            )
            figures = [f"{rate:.1f}" if rate else "" for rate in (rates[name], *peers)]
            lines.append([row["model"], test, *figures, f"{rates[name] / max(filter(None, peers)):.2f}"])
    return table(["Shape", "Test", "tritwise", "llama.cpp", "ik_llama.cpp", "Over the faster"], lines)


def chart(panels, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False})
    figure, axes = plt.subplots(1, len(panels), figsize=(4.6 * len(panels), 3.2), sharey=True, squeeze=False)
    for axis, (title, rows) in zip(axes[0], panels.items(), strict=True):
        for side, (kernel, name) in zip((-0.2, 0.2), FAMILIES.items(), strict=True):
            ratios = [ratio(matching(rows, kernel=kernel, m=m), "llama.cpp") for m in ROW_COUNTS]
            axis.bar_label(
                axis.bar([i + side for i in range(len(ratios))], ratios, 0.4, label=name), fmt="%.1f"
            )
        axis.axhline(1, color="black", linewidth=0.8)
        axis.spines.right.set_visible(False)
        axis.set(
            title=title,
            xlabel="Rows of activations (M)",
            xticks=range(len(ROW_COUNTS)),
            xticklabels=ROW_COUNTS,
        )
    axes[0, 0].set_ylabel("Speed over llama.cpp")
    axes[0, 0].legend(frameon=False, loc="upper left")
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None})


def main():
    kernels, page = rows_of("cpu_kernels.jsonl"), DOCS / "benchmarks.md"
    text = page.read_text(encoding="utf-8")
    tables = {"packed": packed_table(kernels), "other": other_table(kernels)}
    for name, rendered in (tables | {"models": model_table(rows_of("cpu_models.jsonl"))}).items():
        text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{rendered}", text)
    page.write_text(text, encoding="utf-8")
    chart({"Zen 3 (AVX2), 2 threads": kernels, "H100": rows_of("cuda_kernels.jsonl")}, DOCS / "kernels.svg")


if __name__ == "__main__":
    main()
