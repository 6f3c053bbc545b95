"""A transformers model in memory as a checkpoint, with the weights that its forward pass uses."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tritwise.checkpoints import Checkpoint, Config, Tensor, hybrid
from tritwise.checkpoints.checkpoint import common_rule
from tritwise.checkpoints.hf_config import describe
from tritwise.checkpoints.hf_model import CONFIG, gguf_name
from tritwise.coded import HostMatrix
from tritwise.errors import DTypeError, ModelError
from tritwise.models.tensors import EMBEDDING, HEAD
from tritwise.nn.contents import host_values, low_bit_contents
from tritwise.plan import Rule
from tritwise.quantizer import pack_if_low_bit


@contextmanager
def as_checkpoint(model: Any, tokenizer: Any) -> Iterator[Checkpoint]:
    """Settings and tokenizer go through a temporary folder, to be read as those of a saved model are."""
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or hasattr(
        model, "_orig_mod"
    ):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise ModelError(
            "The model has adapters, which GGUF's matrices cannot hold. Unload them, or merge them if the "
            "layers are floats: merged into ternary layers they give other logits."
        )
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise DTypeError(f"The model is a {type(model).__name__}, but must be a transformers language model.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _save_settings(model, tokenizer, folder)
        config = describe(folder / CONFIG).config
        tensors, rule = _tensors(model, config)
        if config.recurrence:
            hybrid.fold_parameters(tensors, offsets=True)
        name = Path(model.name_or_path or type(model).__name__)
        yield Checkpoint(name, replace(config, rule=rule), tensors, folder=folder)


def _save_settings(model: Any, tokenizer: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)  # the layers themselves say how they round
    config.save_pretrained(folder)
    if settings := getattr(model, "generation_config", None):
        settings.to_json_file(folder / "generation_config.json")
    if tokenizer is None and model.name_or_path:
        from transformers import AutoTokenizer
        from transformers.utils import cached_file

        with suppress(OSError):  # the one that came with the model, if that is on this machine
            if cached_file(model.name_or_path, "tokenizer.json", local_files_only=True):
                tokenizer = AutoTokenizer.from_pretrained(
                    model.name_or_path, local_files_only=True, trust_remote_code=False
                )
    if tokenizer is not None:
        if not hasattr(tokenizer, "save_pretrained"):
            raise DTypeError(f"tokenizer is a {type(tokenizer).__name__}, but must be one of transformers.")
        tokenizer.save_pretrained(folder)
        if not (folder / "tokenizer.json").exists():
            raise ModelError(
                f"{type(tokenizer).__name__} has no tokenizer.json. Pass the model's fast tokenizer."
            )


def _tensors(model: Any, config: Config) -> tuple[dict[str, Tensor], Rule]:
    tensors: dict[str, Tensor] = {}
    rules: dict[str, Rule] = {}
    sources: dict[str, torch.Tensor] = {}

    def renamed(module: str) -> str:
        short = module.replace("._orig_mod", "").replace("language_model.", "")
        if (name := gguf_name(short, config.recurrence is not None)) is None:
            raise ModelError(f"The model has {module}, which tritwise's {config.family} model does not use.")
        return name

    for path, module in model.named_modules(remove_duplicate=False):
        if hybrid.NOT_TEXT.match(path + "."):
            continue
        if contents := low_bit_contents(module):
            if contents.bias is not None or contents.norm is not None:
                raise ModelError(
                    f"{path} has a bias or a norm of its own, which tritwise's models do not have."
                )
            matrix = contents.matrix
            tensors[name := renamed(path)] = Tensor(
                matrix.shape, "packed", matrix.codes.nbytes, partial(_same, matrix)
            )
            rules[name] = contents.activations
            if type(module) is nn.Linear:
                sources[name] = module.weight
        else:
            for part, parameter in module.named_parameters(recurse=False):
                name = renamed(path if part == "weight" else f"{path}.{part}")
                sources[name] = values = parameter.squeeze(1) if parameter.ndim == 3 else parameter
                tensors[name] = Tensor(tuple(values.shape), "float", values.nbytes, partial(_read, values))
    if HEAD in sources and sources[HEAD] is sources.get(EMBEDDING):
        del tensors[HEAD]
    return tensors, common_rule(tensors, rules, "float")


def _same(matrix: HostMatrix) -> HostMatrix:
    return matrix


def _read(parameter: torch.Tensor) -> HostMatrix:
    values = host_values(parameter.contiguous())
    if values.dtype == np.float64:
        raise DTypeError("The model is in float64, but must be in float32, float16 or bfloat16.")
    if not np.isfinite(values).all():
        raise ModelError("Some of the model's weights are not finite, so training has diverged.")
    return values.astype(np.float32) if values.ndim == 1 else pack_if_low_bit(values) or values
