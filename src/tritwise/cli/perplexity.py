"""`tritwise perplexity`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tritwise.cli import options as opt
from tritwise.machine import set_threads


def perplexity(
    model: opt.Source,
    file: Annotated[Path, Argument(help="UTF-8 text, or - for standard input.")],
    window: Annotated[
        int, Option("--window", "-c", help="Tokens that are read before starting afresh.")
    ] = 512,
    as_json: opt.AsJson = False,
    device: opt.Device = "auto",
    threads: opt.Threads = None,
    activations: opt.Activations = None,
) -> None:
    """Measure how well a model predicts a text."""
    text = opt.read_text(None if str(file) == "-" else file)
    set_threads(threads)
    loaded = opt.open_model(model, device, activations)
    tokens, window = loaded.tokenize(text), min(window, loaded.config.context)
    value = loaded.perplexity(tokens, window)
    if as_json:
        print(json.dumps({"perplexity": value, "tokens": len(tokens), "window": window}))
    else:
        print(f"perplexity {value:.4f} over {len(tokens)} tokens, in windows of {window}")
