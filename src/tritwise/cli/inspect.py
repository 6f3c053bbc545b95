"""`tritwise inspect`."""

import json
from collections import Counter
from dataclasses import asdict
from math import prod
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tritwise.cli import options as opt
from tritwise.cli.output import printable

if TYPE_CHECKING:
    from tritwise.checkpoints.checkpoint import Checkpoint


def inspect(
    model: opt.Source,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor.")] = False,
    as_json: opt.AsJson = False,
) -> None:
    """Describe a model without loading its weights."""
    checkpoint = opt.open_files(model)
    facts = _facts(checkpoint)
    if tensors:
        facts["tensors"] = {
            name: {"shape": list(tensor.shape), "format": tensor.format}
            for name, tensor in checkpoint.tensors.items()
        }
    if as_json:
        print(json.dumps(facts))
    else:
        _print_table(facts)


def _facts(checkpoint: "Checkpoint") -> dict[str, Any]:
    from tritwise.models.decoder import record
    from tritwise.models.tensors import HEAD
    from tritwise.runtime.options import SAMPLING, recommended_options
    from tritwise.text import has_tokenizer, load_tokenizer

    plan, tensors = record(checkpoint), checkpoint.tensors.values()
    tokenizer = load_tokenizer(checkpoint) if has_tokenizer(checkpoint) else None
    defaults = recommended_options(checkpoint)
    return {
        "path": str(checkpoint.path),
        **asdict(checkpoint.config),
        "tied_head": HEAD not in checkpoint.tensors,
        "parameters": sum(prod(tensor.shape) for tensor in tensors),
        "formats": dict(Counter(tensor.format for tensor in tensors).most_common()),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors),
        "cache_bytes_per_token": plan.cache_bytes_per_token,
        "state_bytes": plan.state_bytes,
        "rotated_matrices": len(checkpoint.rotations),
        "tokenizer": tokenizer is not None,
        "chat_template": bool(tokenizer and tokenizer.template),
        "stop_tokens": sorted(tokenizer.stops) if tokenizer else [],
        "sampling": {name: getattr(defaults, name) for name in SAMPLING},
        "notes": list(checkpoint.notes),
    }


def _print_table(facts: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(Column(style="bold", no_wrap=True), Column(overflow="fold"), box=None, show_header=False)
    for name, value in facts.items():
        if name == "tensors":
            rows = [(tensor, f"{each['format']} {each['shape']}") for tensor, each in value.items()]
        elif name == "notes":
            rows = [("note", note) for note in value]
        else:
            rows = [(name.replace("_", " "), _shown(value))]
        for row in rows:
            table.add_row(*map(printable, row))
    Console(markup=False, highlight=False, emoji=False).print(table)


def _shown(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:g}"
        case dict():
            return ", ".join(f"{key} {_shown(each)}" for key, each in value.items())
        case list():
            return " ".join(map(str, value)) or "none"
    return str(value or "none")
