"""`tritwise bench MODEL`: llama-bench's two tests, on the engine that `generate` uses.

Each token is drawn by the model and fed back to it, so decoding is as sequential as in real use.
"""

import json
import time
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from tritwise.backends import get_backend
from tritwise.cli.options import open_files
from tritwise.errors import ArgumentError
from tritwise.machine import get_threads
from tritwise.runtime import Model
from tritwise.runtime.options import Options
from tritwise.runtime.request import Request

# With "all", every logit is computed and brought to the host. The others let a back end take a shortcut.
LOGITS = {"all": Options(), "greedy": Options(), "top-k": Options(temperature=0.8, top_k=40, seed=0)}
MAX_TOKENS = 1 << 20


def bench_model(
    model: str,
    device: str = "auto",
    prompt: int = 512,
    tokens: int = 128,
    depth: int = 0,
    repeats: int = 5,
    logits: str = "all",
    as_json: bool = False,
) -> None:
    if logits not in LOGITS:
        raise ArgumentError(f"Unknown logits {logits!r}. Choose from {', '.join(LOGITS)}.")
    if min(prompt, tokens, depth, repeats - 1) < 0 or max(prompt, tokens, depth) > MAX_TOKENS:
        raise ArgumentError(f"Token counts must be from 0 to {MAX_TOKENS}, and repeats at least 1.")
    get_backend(device)  # a wrong device should not cost a download
    checkpoint = open_files(model)
    context = max(checkpoint.config.context, depth + max(prompt, tokens) + 1)  # llama-bench allows it too
    loaded = Model(replace(checkpoint, config=replace(checkpoint.config, context=context)), device)
    backend = get_backend(loaded.device)
    result: dict[str, Any] = {
        "model": model,
        "device": backend.name,
        "hardware": backend.describe(),
        "threads": get_threads(),
    }
    result |= measure(loaded, prompt, tokens, depth, repeats, logits)
    if as_json:
        print(json.dumps(result))
        return
    print(f"{checkpoint.name} on {backend.describe()}; logits: {logits}; median of {repeats}")
    for test, count in ("prompt", prompt), ("decode", tokens):
        if rates := result[f"{test}_samples"]:
            name = f"{test} {count}" + (f" after {depth}" if depth else "")
            print(f"{name:24}{median(rates):10.1f} tokens/s  ({min(rates):.1f} to {max(rates):.1f})")


def measure(model: Model, prompt: int, tokens: int, depth: int, repeats: int, logits: str) -> dict[str, Any]:
    """Tokens per second for a prompt and for decoding, each after `depth` tokens that are not timed."""
    rng, vocabulary = np.random.default_rng(0), model.config.vocabulary
    past = rng.integers(vocabulary, size=depth).tolist()
    model.engine.cache.idle_bytes = 0  # no run's leftovers are worth growing for

    def run(ids: list[int], count: int) -> float:
        started = time.perf_counter()
        request = Request(ids, count, LOGITS[logits], vocabulary, logits=logits == "all")
        for _ in model.engine.tokens(request):
            pass
        return time.perf_counter() - started

    def seconds(fresh: int, count: int) -> float:
        if past:
            run(past, 1)
        else:
            model.engine.forget()
        return run(past + rng.integers(vocabulary, size=fresh).tolist(), count)

    samples: dict[str, list[float]] = {"prompt": [], "decode": []}
    if prompt:
        seconds(prompt, 1)
        samples["prompt"] = [prompt / seconds(prompt, 1) for _ in range(repeats)]
    if tokens:
        seconds(1, min(tokens, 4))
        samples["decode"] = [tokens / seconds(1, tokens) for _ in range(repeats)]
    return {
        "prompt": prompt,
        "tokens": tokens,
        "depth": depth,
        "logits": logits,
        **{f"{test}_tps": median(rates) if rates else None for test, rates in samples.items()},
        **{f"{test}_samples": rates for test, rates in samples.items()},
    }
