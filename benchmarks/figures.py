"""The CPU tables and the chart of docs/benchmarks.md, from the rows in benchmarks/results.

python -m benchmarks.figures
"""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.harness import LAYERS, RESULTS, ROW_COUNTS, geometric_mean

DOCS = Path(__file__).parent.parent / "docs"
FAMILIES = {"ternary": "Ternary", "binary": "1-bit"}
PEERS = "llama.cpp", "ik_llama.cpp"
MODELS = {
    "1.7b-1bit": "1.7B 1-bit",
    "1.7b-ternary": "1.7B ternary",
    "8b-1bit": "8B 1-bit",
    "8b-ternary": "8B ternary",
    "2b4t": "2B4T",
    "bonsai2-2b": "Bonsai 2 2B",
}
TESTS = {
    "decode": "Decode",
    "deep": "Decode after 4096",
    "prompt": "Prompt",
    "short": "Prompt of 3",
    "long": "Prompt of 16,000, few layers",
}
TARGETS = {  # over the faster peer, where it is not 2
    "decode": {"1bit": 3, "2b4t": 1.4},
    "deep": {"1bit": 1.5, "ternary": 1.5},
    "prompt": {"1bit": 4, "ternary": 1.5, "2b4t": 1.8},
}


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
        for rule, ours, peer, target in [
            ("int8", "tritwise", "llama.cpp", f"{2 if kernel == 'ternary' else 3} at 1; 4 from 16"),
            ("float", "tritwise_float", "llama.cpp", "1.3 at 1"),
            ("float", "tritwise_float", "dense_f32", "1 from 16"),
        ]:
            each = [matching(rows, kernel=kernel, m=m) for m in ROW_COUNTS]
            cells = [f"{ratio(some, peer, ours):.2f}" if peer in some[0]["us"] else "" for some in each]
            lines.append([f"{name}, {rule}", peer.replace("dense_f32", "NumPy f32"), *cells, target])
    return table(["Weights, activations", "Peer", "M = 1", *map(str, ROW_COUNTS[1:]), "Target"], lines)


def other_table(rows):
    bf16, norm, gemm = (matching(rows, kernel=kernel) for kernel in ("bf16", "layer_norm", "gemm"))
    ternary, binary = (matching(rows, kernel=kernel, m=1) for kernel in FAMILIES)
    over_torch = ", ".join(f"{ratio(bf16, f'pytorch_{m}', f'tritwise_{m}'):.2f}" for m in (1, 2, 4))
    accumulating = ratio(gemm, "numpy_accumulate", "tritwise_accumulate")
    lines = [
        ["Ternary, M = 1", "Share of memory bandwidth", share(ternary), "85%"],
        ["1-bit, M = 1", "Share of memory bandwidth", share(binary), ""],
        ["bf16, M = 1", "Share of memory bandwidth", share(bf16), ""],
        ["bf16, M = 1, 2, 4", "Speed over PyTorch", over_torch, "2"],
        ["bf16", "Time of four rows over one", f"{ratio(bf16, 'tritwise_4', 'tritwise_1'):.2f}", "1.3"],
        ["Layer norm into `out`", "Speed over PyTorch", f"{ratio(norm, 'pytorch', 'tritwise_out'):.2f}", "2"],
        ["Layer norm", "Speed over PyTorch", f"{ratio(norm, 'pytorch'):.2f}", "1"],
        ["f32 GEMM", "Speed over NumPy", f"{ratio(gemm, 'numpy'):.2f}", "1"],
        ["f32 GEMM, accumulating", "Speed over NumPy", f"{accumulating:.2f}", "1"],
    ]
    for row in matching(rows, kernel="tiny"):
        times = ", ".join(f"{row['us'][name]:.1f}" for name in ("tritwise", "tritwise_torch", "pytorch"))
        target = f"{2 * row['us']['pytorch']:.1f}"
        lines.append([f"Tiny call, {row['call']}", "µs on arrays, on tensors; PyTorch's", times, target])
    return table(["Kernel", "Measure", "Result", "Target"], lines)


def medians(row):
    """By program, without its settings."""
    return {name.split(" -")[0]: value for name, value in row["medians"].items()}


def model_table(rows):
    lines = []
    for test, shown in TESTS.items():
        for row in matching(rows, test=test):
            rates = medians(row)
            peers = [rates[name] for name in PEERS]
            for name in (name for name in rates if name.startswith("tritwise")):
                how, model = name.removeprefix("tritwise").replace(" ", ", "), row["model"]
                target = 2 if how else TARGETS[test].get(model.split("-")[-1], 2) if test in TARGETS else 1
                figures = [f"{rate:.1f}" for rate in (rates[name], *peers)]
                lines.append(
                    [shown + how, MODELS[model], *figures, f"{rates[name] / max(peers):.2f}", str(target)]
                )
    return table(["Test", "Shape", "tritwise", *PEERS, "Over the faster", "Target"], lines)


def runtime_table(rows):
    forms = {
        "generate": ("`generate` over `bench`", "90%", lambda m: f"{m['tritwise'] / m['bench']:.0%}"),
        "busy": ("Rate kept beside two busy processes", "40%", lambda m: f"{m['tritwise'] / m['idle']:.0%}"),
        "startup": (
            "Seconds to the first token (llama.cpp's)",
            "Twice that; or 3 for 1.7B",
            lambda m: f"{m['tritwise']:.1f} ({m['llama.cpp']:.1f})",
        ),
        "memory": (
            "Peak MB (allowance)",
            "1.2 times the weights, the cache in use, and 400",
            lambda m: f"{m['tritwise']:.0f} ({m['allowance']:.0f})",
        ),
    }
    found = {(row["test"], row["model"]): medians(row) for row in rows if row["test"] in forms}
    models = [model for model in MODELS if any(model == each for _, each in found)]
    lines = [
        [name, *(form(found[test, model]) if (test, model) in found else "" for model in models), target]
        for test, (name, target, form) in forms.items()
    ]
    return table(["Measure", *map(MODELS.get, models), "Target"], lines)


def chart(panels, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False})
    figure, axes = plt.subplots(1, len(panels), figsize=(4.6 * len(panels), 3.2), sharey=True, squeeze=False)
    for axis, (title, (rows, ours)) in zip(axes[0], panels.items(), strict=True):
        for side, (kernel, name) in zip((-0.2, 0.2), FAMILIES.items(), strict=True):
            ratios = [ratio(matching(rows, kernel=kernel, m=m), "llama.cpp", ours) for m in ROW_COUNTS]
            axis.bar_label(
                axis.bar([i + side for i in range(len(ratios))], ratios, 0.4, label=name),
                fmt="%.1f",
                fontsize=8,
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
    models = rows_of("cpu_models.jsonl")
    tables |= {"models": model_table(models), "runtime": runtime_table(models)}
    tables["zen3"] = model_table(rows_of("cpu_models_zen3.jsonl"))
    for name, rendered in tables.items():
        text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{rendered}", text)
    page.write_text(text, encoding="utf-8")
    on_gpu = [row for row in rows_of("cuda_kernels.jsonl") if (row.get("n"), row.get("k")) in LAYERS]
    panels = {"Zen 5, 2 threads": (kernels, "tritwise"), "H100": (on_gpu, "int8")}
    chart(panels, DOCS / "kernels.svg")


if __name__ == "__main__":
    main()
