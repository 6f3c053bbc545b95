"""The rates of `benchmarks.models` on an NVIDIA GPU, in a fraction of the time.

    python -m benchmarks.cuda_models --peer LLAMA_BENCH --out benchmarks/results/cuda_models.jsonl

On a GPU, starting a program takes longer than any test. So each model is loaded once here, and a turn of
llama-bench runs all of a model's tests. To check the answers: `python -m benchmarks.models --tests`.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import tritwise as tw
from benchmarks.harness import Report
from benchmarks.model_files import model_file
from benchmarks.models import MODELS, PROMPT, TOKENS, output_of
from tritwise.cli.model_bench import measure

DEPTH = 4096
REPEATS = 5
WITHOUT_PEER = {"2b4t"}  # llama.cpp leaves its head on the CPU


def our_turn(model, deep: bool, prompts: list[int]) -> dict[str, float]:
    fresh = measure(model, PROMPT, TOKENS, 0, REPEATS, "all")
    rates = {"decode": fresh["decode_tps"], "prompt": fresh["prompt_tps"]}
    rates |= {f"prompt {n}": measure(model, n, 0, 0, 3, "all")["prompt_tps"] for n in prompts}
    if deep:
        rates["deep"] = measure(model, 0, TOKENS, DEPTH, 3, "all")["decode_tps"]

    def generate() -> float:
        started = time.perf_counter()
        return len(model.generate("a", TOKENS, ignore_eos=True).tokens) / (time.perf_counter() - started)

    return rates | {"generate": median(generate() for _ in range(3))}


def peer_turn(program: Path, file: Path, deep: bool, prompts: list[int]) -> dict[str, float]:
    """Its first samples of a prompt are slow, even after its own warm-up, so its best one counts."""
    names = {(PROMPT, 0): "prompt", (0, 0): "decode", (0, DEPTH): "deep"}
    names |= {(n, 0): f"prompt {n}" for n in prompts}
    runs = [["-p", PROMPT, "-n", TOKENS, "-d", f"0,{DEPTH}" if deep else 0]]
    if prompts:
        runs.append(["-p", ",".join(map(str, prompts)), "-n", 0])
    rates = {}
    for sizes in runs:
        text = output_of([program, "-m", file, "-ngl", 99, "-fa", 1, *sizes, "-r", 3, "-o", "json"])
        for test in json.loads(text[text.index("[\n") :]):
            if name := names.get((test["n_prompt"], test["n_depth"])):
                rates[name] = max(test["samples_ts"])
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", type=Path, help="llama-bench, built with CUDA")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=[name for name in MODELS if name != "tiny"]
    )
    parser.add_argument("--prompts", nargs="*", type=int, default=[], help="more lengths of prompt")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each program gets")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "tritwise-models")
    parser.add_argument("--out", type=Path, help="save the rows here too")
    args = parser.parse_args()

    report = Report("cuda", rounds=args.rounds, depth=DEPTH)
    for name in args.models:
        shape, our_kind, _, peer_kind, _ = MODELS[name]
        model = tw.load(model_file(args.folder, shape, our_kind, rotated=True), "cuda")
        deep, samples = shape.startswith("bonsai-"), defaultdict(lambda: defaultdict(list))
        for _ in range(args.rounds):
            turns = {"tritwise": our_turn(model, deep, args.prompts)}
            if args.peer and name not in WITHOUT_PEER:
                turns["llama.cpp"] = peer_turn(
                    args.peer, model_file(args.folder, shape, peer_kind), deep, args.prompts
                )
            for program, rates in turns.items():
                for test, rate in rates.items():
                    samples[test][program].append(round(rate, 1))
        for test, own in samples.items():
            medians = {program: median(rates) for program, rates in own.items()}
            row = {"model": name, "test": test, "unit": "tokens/s", "medians": medians, "samples": own}
            if len(medians) > 1:
                row["ratios"] = {"tritwise / llama.cpp": round(medians["tritwise"] / medians["llama.cpp"], 2)}
            report.rows.append(row)
            print(json.dumps(row), flush=True)
        if args.out:
            report.save(args.out)


if __name__ == "__main__":
    main()
