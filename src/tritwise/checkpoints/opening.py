"""From what a user names to a checkpoint."""

import os
from pathlib import Path

from tritwise.checkpoints.checkpoint import Checkpoint
from tritwise.checkpoints.choice import choose
from tritwise.checkpoints.gguf_header import MAGIC
from tritwise.checkpoints.gguf_model import open_gguf
from tritwise.checkpoints.hf_model import CONFIG, open_safetensors
from tritwise.checkpoints.hub import SHORT_NAMES, HubName, fetch
from tritwise.checkpoints.problems import Problem, blaming, brief, first_bytes
from tritwise.checkpoints.safetensors_files import INDEX, SINGLE, shard_names
from tritwise.errors import DTypeError, ModelError


def open_checkpoint(source: str | os.PathLike) -> Checkpoint:
    """Open a GGUF or safetensors file, a folder, `org/repo[@revision][:file or type]` or a short name.

    Only headers and a few samples are read here; each tensor is read when it is asked for.
    """
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(f"A model is named by a string or a path, not by {type(source).__name__}.")
    text = os.fsdecode(source)
    if os.path.exists(path := os.path.expanduser(text)):
        return _open_path(Path(path).absolute())
    if isinstance(source, str) and (name := HubName.parse(text)):
        return _open_path(fetch(name), name.master_weights)
    raise ModelError(
        f"There is no file or folder {text[:400]!r}. Give a path, a Hugging Face name such as org/repo, "
        f"or one of {', '.join(SHORT_NAMES)}."
    )


def _open_path(path: Path, master_weights: bool = False) -> Checkpoint:
    if path.name == CONFIG:
        path = path.parent
    with blaming(path):
        if path.is_dir():
            path /= choose((entry.name for entry in path.iterdir()), local=True)[0]
    with blaming(path):
        start = first_bytes(path)
        if start.startswith(MAGIC) or path.suffix.lower() == ".gguf":
            return open_gguf(path)
        if path.name != INDEX and path.suffix.lower() != ".safetensors":
            raise Problem(f"it is neither GGUF nor safetensors: it starts with {brief(start[:8])}")
        index = path.with_name(INDEX)
        is_shard = path.name != SINGLE and index.exists() and path.name in shard_names(index)
    return open_safetensors(index if is_shard else path, master_weights)
