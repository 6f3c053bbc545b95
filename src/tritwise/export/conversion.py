"""From any source to one GGUF file."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tritwise.checkpoints import Checkpoint, Tensor, open_checkpoint
from tritwise.checkpoints.gguf_config import RULE_KEY
from tritwise.checkpoints.gguf_tensors import read_headers, stored_tensors
from tritwise.checkpoints.problems import blaming
from tritwise.checkpoints.stored import Stored, plain
from tritwise.errors import ArgumentError, DTypeError, FormatError
from tritwise.export import architecture, vocabulary
from tritwise.export.matrices import FLOAT_TYPES, FORK_TYPES, TYPES, Encoder
from tritwise.export.writer import Encoded, check_target, write_gguf
from tritwise.models.decoder import record
from tritwise.models.tensors import HEAD
from tritwise.runtime import Model
from tritwise.runtime.options import GGUF_KEYS, recommended_options
from tritwise.text import has_tokenizer, load_tokenizer

FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 32, "tq1_0": 36, "tq2_0": 37, "q1_0": 40, "q2_0": 41}  # llama.cpp's
STALE = ("general.alignment", "general.file_type", "general.quantization_version", "split.", "quantize.")


@dataclass(frozen=True)
class Conversion:
    path: Path
    types: Mapping[str, int]  # how many matrices have each
    scale_error: float  # the largest relative change of any weight: 0 unless scales were rounded
    notes: tuple[str, ...]


def convert(
    source: Any,
    output: str | os.PathLike[str],
    type: str | None = None,
    *,
    tokenizer: Any = None,
    round_scales: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Conversion:
    """Write a model as one GGUF file, with its tokenizer, chat template and activation rule.

    `source` is what `load` takes, a loaded `Model`, or a transformers model together with its `tokenizer`.
    `type` is that of the ternary or 1-bit matrices, by default "q2_0" or "q1_0". No weight changes: what
    `type` cannot hold raises FormatError, unless `round_scales` is enough to make it fit. `progress` is
    called with the number of tensors done, and of all.
    """
    kind = type.lower() if isinstance(type, str) else type
    if kind is not None and kind not in TYPES:
        raise ArgumentError(f"The type is {type!r}, but must be one of {', '.join(TYPES)}.")
    if not isinstance(output, str | os.PathLike):
        raise DTypeError(f"output is {output!r:.60}, but must be the path of the file to write.")
    path = Path(output).expanduser()
    check_target(path, overwrite)
    with ExitStack() as cleanup:
        checkpoint = _checkpoint(source, tokenizer, cleanup)
        record(checkpoint)  # what would not load is not written
        keys, notes = _keys(checkpoint)
        encoder = Encoder(kind, round_scales)

        def tensors() -> Iterator[Encoded]:
            yield from _encoded(checkpoint, encoder, progress)
            if kind and kind not in FLOAT_TYPES and not encoder.types[kind]:
                raise FormatError(
                    f"{checkpoint.name} has no ternary or 1-bit weights for {kind}, and rounding them would "
                    "ruin it. Leave out the type to keep them as they are."
                )
            if (commonest := encoder.types.most_common(1)[0][0]) in FILE_TYPES:
                keys["general.file_type"] = FILE_TYPES[commonest]

        write_gguf(path, keys, tensors(), overwrite)
    if encoder.scales_apart:
        notes.append(f"{encoder.scales_apart} matrices keep their exact scale in a tensor of its own.")
    if kind in FORK_TYPES or keys["general.architecture"] == "bitnet-b1.58":
        lack = f"type {kind}" if kind in FORK_TYPES else "BitNet with ReLU squared"
        notes.append(f"Stock llama.cpp will refuse this file, since it has no {lack}.")
    return Conversion(path, dict(+encoder.types), encoder.scale_error, tuple(notes))


def _checkpoint(source: Any, tokenizer: Any, cleanup: ExitStack) -> Checkpoint:
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.nn.Module):
        from tritwise.export.in_memory import as_checkpoint

        return cleanup.enter_context(as_checkpoint(source, tokenizer))
    if tokenizer is not None:
        raise ArgumentError("tokenizer= is for a transformers model in memory. Files bring their own.")
    return source.checkpoint if isinstance(source, Model) else open_checkpoint(source)


def _is_gguf(checkpoint: Checkpoint) -> bool:
    return "general.architecture" in checkpoint.metadata


def _keys(checkpoint: Checkpoint) -> tuple[dict[str, Any], list[str]]:
    config, old, notes = checkpoint.config, checkpoint.metadata, []
    keys: dict[str, Any] = {"general.architecture": architecture.architecture_name(config)}
    if _is_gguf(checkpoint) and config.recurrence:  # its keys also describe the draft block
        stale: tuple[str, ...] = STALE
    else:
        stale = (*STALE, "llm.", f"{old.get('general.architecture')}.")
        keys |= architecture.config_keys(config)
    keys |= {key: value for key, value in old.items() if key not in keys and not key.startswith(stale)}
    keys |= {"general.quantization_version": 2, RULE_KEY: config.rule}
    if not _is_gguf(checkpoint):
        keys |= architecture.rotation_keys(checkpoint)
        keys["general.name"] = checkpoint.name.encode(errors="replace").decode()
    if checkpoint.folder:
        options = recommended_options(checkpoint)
        for name, key in GGUF_KEYS.items():
            keys[f"general.sampling.{key}"] = (np.int32 if name == "top_k" else float)(getattr(options, name))
    if not has_tokenizer(checkpoint):
        keys["tokenizer.ggml.model"] = "none"
        notes.append("The model has no tokenizer, so the file can only be given token ids.")
    elif "tokenizer.ggml.tokens" not in old:
        tokenizer = load_tokenizer(checkpoint)
        keys |= vocabulary.tokenizer_keys(tokenizer, config.vocabulary)
        if vocabulary.composes_accents(tokenizer):
            notes.append("GGUF cannot ask for Unicode normalisation, so give the file text in the form NFC.")
    return keys | vocabulary.stock_splitting(keys), notes


def _encoded(checkpoint: Checkpoint, encoder: Encoder, progress: Callable | None) -> Iterator[Encoded]:
    """A GGUF's tensors are taken as they lie in it, so that types which we only read can be copied."""
    stored: dict[str, Stored] = {}
    if _is_gguf(checkpoint):
        checkpoint.tensors["output_norm.weight"].read()  # refuses a file that has changed since it was opened
        with blaming(checkpoint.path):
            stored = stored_tensors(read_headers(checkpoint.path))
            if HEAD not in checkpoint.tensors:
                stored.pop(HEAD, None)
            tensors: dict[str, Tensor] = {name: plain(tensor) for name, tensor in stored.items()}
    else:
        tensors = {
            name: architecture.in_file_order(checkpoint, name, t) for name, t in checkpoint.tensors.items()
        }
    tensors |= architecture.rope_divisors(checkpoint)
    for done, (name, tensor) in enumerate(tensors.items(), 1):
        values = tensor.read()
        if len(tensor.shape) == 1 or name.endswith(".ssm_conv1d.weight"):  # llama.cpp needs these in float32
            floats = values if isinstance(values, np.ndarray) else values.dequantize()
            yield Encoded(name, tensor.shape, "f32", np.ascontiguousarray(floats, np.float32))
        else:
            has_scale = name.removesuffix(".weight") + ".scale" in stored
            yield from encoder.encode(name, values, stored.get(name), has_scale)
        if progress:
            progress(done, len(tensors))
