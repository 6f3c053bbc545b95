"""Where each tensor lies in a model's safetensors files."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tritwise.checkpoints.problems import Problem, blaming, brief, first_bytes
from tritwise.checkpoints.settings import MAX_JSON_BYTES, read_settings
from tritwise.checkpoints.stored import File, Stored

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def shard_names(index: Path) -> list[str]:
    """The files that an index names, all of which must lie beside it."""
    with blaming(index):
        names = list(read_settings(index).section("weight_map").values.values())
        for name in names:
            if not isinstance(name, str) or not name.isprintable() or set(name) & set("/\\:"):
                raise Problem(f"it names the shard {brief(name)}, which is not a file in the same folder")
        if not names:
            raise Problem("its weight_map names no tensors")
    return sorted(set(names))


def read_tensors(paths: list[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in paths:
        with blaming(path):
            for tensor in _read_file(path):
                if tensor.name in tensors:
                    raise Problem(f"{brief(tensor.name)} is also in {tensors[tensor.name].file.path.name}")
                tensors[tensor.name] = tensor
    return tensors


def _read_file(path: Path) -> list[Stored]:
    """The library checks the header, but does not tell offsets, which a map without a copy needs."""
    length = int.from_bytes(first_bytes(path)[:8], "little")
    file = File.at(path)
    if not 0 < length <= min(MAX_JSON_BYTES, file.size - 8):
        raise Problem(
            f"it claims a header of {length} bytes, in a file of {file.size} and with a limit of "
            f"{MAX_JSON_BYTES}. It is not a safetensors file, or is truncated"
        )
    try:
        with safe_open(path, framework="numpy"):
            header = json.loads(file.map(8, length).tobytes())
    except (SafetensorError, ValueError) as error:
        raise Problem(f"it is truncated or damaged ({brief(str(error))}). Download it again") from None
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str) or 0 in entry["shape"]:
            raise Problem(f"the tensor {brief(name)} is empty or malformed")
        start, end = entry["data_offsets"]
        kind, shape = entry["dtype"].lower(), tuple(entry["shape"])
        tensors.append(Stored(name, kind, shape, file, 8 + length + start, end - start))
    return tensors
