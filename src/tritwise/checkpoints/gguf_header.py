"""The header of a GGUF file: its metadata and its table of tensors.

Nothing is allocated for a count until the count has passed the limits below.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tritwise.checkpoints.problems import Problem, brief, first_bytes
from tritwise.checkpoints.stored import File

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # of keys, of tensors, and of arrays inside arrays
MAX_STRINGS = 1 << 21  # in all arrays; the largest vocabularies have 800,000 with their merges
MAX_NESTING = 8
MAX_DIMENSIONS = 4

STRING, ARRAY = 8, 9
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # outermost first, the reverse of the file's order
    type_id: int
    offset: int  # from the start of the file
    room: int  # bytes up to the next tensor, or to the end of the file


@dataclass(frozen=True)
class Header:
    file: File
    metadata: dict[str, Any]  # arrays of numbers are NumPy arrays; other arrays are lists
    entries: list[Entry]  # in the order of their data
    alignment: int


def read_header(path: Path) -> Header:
    start = first_bytes(path)
    if not start.startswith(MAGIC):
        raise Problem(f"it is not a GGUF file: it starts with {brief(start[:8])}")
    file = File.at(path)
    cursor = _Cursor(file.map(0, min(file.size, MAX_HEADER_BYTES)).data)
    cursor.take(len(MAGIC))
    version = cursor.number("I")
    if version not in (2, 3):
        kind = "big-endian" if version and not version & 0xFFFF else f"GGUF version {version}"
        raise Problem(f"it is {kind}, but tritwise reads little-endian versions 2 and 3")
    tensor_count, key_count = cursor.count("tensors", MAX_ENTRIES), cursor.count("keys", MAX_ENTRIES)

    metadata = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise Problem(f"it has the key {brief(key)} twice, so it is damaged")
        metadata[key] = cursor.value(cursor.number("I"))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
        raise Problem(f"general.alignment is {brief(alignment)}, but must be a power of two")

    table = sorted(cursor.tensor() for _ in range(tensor_count))
    data = cursor.position + -cursor.position % alignment
    ends = [*(data + offset for offset, *_ in table[1:]), file.size]
    if table and data + table[-1][0] >= file.size:
        raise Problem(
            f"the tensor {brief(table[-1][1])} starts at byte {data + table[-1][0]}, but the file has only "
            f"{file.size}. It is truncated or damaged: download it again"
        )
    entries = [
        Entry(name, shape, type_id, data + offset, end - data - offset)
        for (offset, name, shape, type_id), end in zip(table, ends, strict=False)
    ]
    return Header(file, metadata, entries, alignment)


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self.data, self.position = data, 0
        self.strings_left, self.arrays_left = MAX_STRINGS, MAX_ENTRIES

    def overrun(self) -> Problem:
        if len(self.data) == MAX_HEADER_BYTES:
            return Problem(f"its header runs past the limit of {MAX_HEADER_BYTES} bytes, so it is damaged")
        return Problem(
            "its header runs past the end of the file. It is truncated or damaged: download it again"
        )

    def take(self, length: int) -> memoryview:
        start, self.position = self.position, self.position + length
        if self.position > len(self.data):
            raise self.overrun()
        return self.data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise Problem(f"it claims {count} {what}, but the limit is {limit}, so it is damaged")
        return count

    def string(self) -> str:
        return str(self.take(self.number("Q")), "utf-8", "replace")

    def strings(self, count: int) -> list[str]:
        """`string` in a tight loop, since a vocabulary has hundreds of thousands."""
        data, end, length_at, strings = self.data, self.position, struct.Struct("<Q").unpack_from, []
        limit = len(data)
        for _ in range(count):
            start = end + 8
            if start > limit or (end := start + length_at(data, end)[0]) > limit:
                raise self.overrun()
            strings.append(str(data[start:end], "utf-8", "replace"))
        self.position = end
        return strings

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.number(_code(kind))
        kind = self.number("I")
        if kind == STRING:
            count = self.count("more strings", self.strings_left)
            self.strings_left -= count
            return self.strings(count)
        if kind == ARRAY:
            count = self.count("more arrays in arrays", self.arrays_left if depth < MAX_NESTING else 0)
            self.arrays_left -= count
            return [self.value(ARRAY, depth + 1) for _ in range(count)]
        dtype = np.dtype("<" + _code(kind))
        return np.frombuffer(self.take(self.number("Q") * dtype.itemsize), dtype).copy()

    def tensor(self) -> tuple[int, str, tuple[int, ...], int]:
        name = self.string()
        rank = self.count(f"dimensions for {brief(name)}", MAX_DIMENSIONS, "I")
        shape = tuple(self.number("Q") for _ in range(rank))[::-1]
        type_id = self.number("I")
        return self.number("Q"), name, shape, type_id


def _code(kind: int) -> str:
    if kind not in NUMBERS:
        raise Problem(f"its metadata has a value of the unknown type {kind}, so it is damaged")
    return NUMBERS[kind]
