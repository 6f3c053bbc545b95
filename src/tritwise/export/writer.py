"""The bytes of a GGUF file, which appears whole or not at all."""

import os
import secrets
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tritwise.checkpoints.gguf_header import ARRAY, MAGIC, NUMBERS, STRING
from tritwise.checkpoints.gguf_tensors import CONTESTED_ID, TYPES
from tritwise.errors import ArgumentError

VERSION, ALIGNMENT = 3, 32
MOVE_BYTES = 1 << 19
TYPE_IDS = {name: number for number, name in TYPES.items()} | {"q2_0": CONTESTED_ID}
VALUE_TYPES = {np.dtype(code): number for number, code in NUMBERS.items()}


class Encoded(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str
    data: bytes | np.ndarray


def check_target(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path} is not a file. Name the file to write, such as model.gguf.")
    if os.path.lexists(path) and not overwrite:
        raise ArgumentError(f"{path} exists. Choose another name, or pass --overwrite (overwrite=True).")
    if not path.parent.is_dir():
        raise ArgumentError(f"The folder {path.parent} does not exist. Create it first.")


def write_gguf(path: Path, keys: Mapping[str, Any], tensors: Iterable[Encoded], overwrite: bool) -> None:
    """Holds one tensor at a time. The header names each one's type, so it is put in front of them last."""
    partial = path.with_name(f"{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb+") as file:
            table = [_append(file, *tensor) for tensor in tensors]
            header = bytearray(MAGIC + struct.pack("<IQQ", VERSION, len(table), len(keys)))
            for key, value in keys.items():
                number, data = _value(value)
                header += _string(key) + struct.pack("<I", number) + data
            header += b"".join(table)
            _prepend(file, bytes(header + bytes(-len(header) % ALIGNMENT)))
            file.flush()
            os.fsync(file.fileno())
        _publish(partial, path, overwrite)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def _append(file: BinaryIO, name: str, shape: tuple[int, ...], kind: str, data: bytes | np.ndarray) -> bytes:
    """Gives the table's entry. `data` must not outlive this: Windows replaces no file that is mapped."""
    place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], TYPE_IDS[kind], file.tell())
    file.write(data if isinstance(data, bytes) else data.reshape(-1).view(np.uint8).data)
    file.write(bytes(-file.tell() % ALIGNMENT))
    return _string(name) + place


def _prepend(file: BinaryIO, header: bytes) -> None:
    """In place, so that the disk never needs room for two copies."""
    end = file.tell()
    for start in reversed(range(0, end, MOVE_BYTES)):
        file.seek(start)
        piece = file.read(min(MOVE_BYTES, end - start))
        file.seek(start + len(header))
        file.write(piece)
    file.seek(0)
    file.write(header)


def _publish(partial: Path, path: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            return os.link(partial, path)  # unlike a rename, this fails if the name has been taken meanwhile
        except OSError:  # it has, or this file system has no links
            check_target(path, overwrite)
    os.replace(partial, path)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> tuple[int, bytes]:
    """Python's numbers become uint32 and float32 where those have room, which is what llama.cpp expects."""
    if isinstance(value, str):
        return STRING, _string(value)
    if isinstance(value, list) and all(type(item) is str for item in value):  # vocabularies are long
        return ARRAY, struct.pack("<IQ", STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, list):
        items = [_value(item) for item in value]
        head = struct.pack("<IQ", items[0][0], len(items))
        return ARRAY, head + b"".join(data for _, data in items)
    if type(value) is int:
        code = "I" if 0 <= value < 1 << 32 else "Q" if value > 0 else "i" if value >= -(1 << 31) else "q"
        value = np.array(value, code)
    elif type(value) is float:
        value = np.array(value, "d" if np.finfo("f").max.item() < abs(value) < np.inf else "f")
    array = np.asarray(value)
    number, data = VALUE_TYPES[array.dtype], array.tobytes()
    return (ARRAY, struct.pack("<IQ", number, array.size) + data) if array.ndim else (number, data)
