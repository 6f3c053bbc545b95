"""Whole models on WebGPU, in turn with llama.cpp's CUDA and Vulkan back ends.

    python -m benchmarks.webgpu_models --cuda LLAMA_BENCH --vulkan LLAMA_BENCH --out rows.jsonl

Each model is loaded once. Ours is the median of a turn, as `tritwise bench` gives it, and a peer's is its
best sample. To check the answers: `python -m benchmarks.models --device webgpu --tests`.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import tritwise as tw
from benchmarks.harness import Report
from benchmarks.model_files import model_file
from benchmarks.models import MODELS, PROMPT, TOKENS, output_of
from tritwise.cli.model_bench import measure

REPEATS = 7  # the first few run before the driver has raised the clock


def our_turn(model) -> dict[str, float]:
    rates = measure(model, PROMPT, TOKENS, 0, REPEATS, "all")
    return {test: rates[f"{test}_tps"] for test in ("decode", "prompt")}


def peer_turn(program: str, file: Path, prompt: int) -> dict[str, float]:
    text = output_of(
        [program, "-m", file, "-ngl", 99, "-fa", 1, "-p", prompt, "-n", TOKENS, "-r", 4, "-o", "json"]
    )
    tests = json.loads(text[text.index("[\n") :])
    return {"prompt" if test["n_prompt"] else "decode": max(test["samples_ts"]) for test in tests}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="webgpu")
    parser.add_argument("--cuda", help="llama-bench, built with CUDA")
    parser.add_argument("--vulkan", help="llama-bench, built with Vulkan; it decodes the 1-bit models")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:4])
    parser.add_argument("--rounds", type=int, default=3, help="turns that each program gets")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "tritwise-models")
    parser.add_argument("--out", type=Path, help="save the rows here too")
    args = parser.parse_args()

    report = Report(args.device, rounds=args.rounds, repeats=REPEATS)
    for name in args.models:
        shape, our_kind, _, peer_kind, _ = MODELS[name]
        model = tw.load(model_file(args.folder, shape, our_kind, rotated=True), args.device)
        turns = {"tritwise": partial(our_turn, model)}
        for peer, program, prompt in ("CUDA", args.cuda, PROMPT), ("Vulkan", args.vulkan, 0):
            if program and (peer == "CUDA" or peer_kind == "q1_0"):
                file = model_file(args.folder, shape, peer_kind)
                turns[f"llama.cpp {peer}"] = partial(peer_turn, program, file, prompt)
        samples = defaultdict(lambda: defaultdict(list))
        for program, turn in list(turns.items()) * args.rounds:
            for test, rate in turn().items():
                samples[test][program].append(round(rate, 1))
        for test, own in samples.items():
            ours, *peers = (median(rates) for rates in own.values())
            ratios = {peer: round(ours / rate, 2) for peer, rate in zip(list(own)[1:], peers, strict=True)}
            report.rows.append({"model": name, "test": test, "tokens/s": own, "ratios": ratios})
            print(json.dumps(report.rows[-1]), flush=True)
        if args.out:
            report.save(args.out)


if __name__ == "__main__":
    main()
