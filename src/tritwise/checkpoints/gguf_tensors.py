"""Which format each tensor of a GGUF model is in, and where it lies, across all parts of a split file."""

import re
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path

import numpy as np

from tritwise.checkpoints.gguf_header import Entry, Header, read_header
from tritwise.checkpoints.problems import Problem, blaming, brief
from tritwise.checkpoints.stored import FLOATS, Stored
from tritwise.formats import FORMATS
from tritwise.formats.layouts import Blocks
from tritwise.formats.orders import compact, has_code_three

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
CONTESTED_ID = 42  # forks gave it to several formats
REUSED_IDS = (142, 143)  # ik_llama.cpp once gave them to other formats
SAMPLE_BLOCKS = 256
TYPES = {
    0: "f32", 1: "f16", 30: "bf16", 2: "q4_0", 8: "q8_0", 12: "q4_k", 14: "q6_k", 20: "iq4_nl",
    34: "tq1_0", 35: "tq2_0", 36: "i2_s", 41: "q1_0", 135: "iq2_bn", 142: "pq2_0", 143: "ptq1_0",
}  # fmt: skip
UNSUPPORTED = {
    3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 10: "Q2_K", 11: "Q3_K", 13: "Q5_K", 16: "IQ2_XXS", 17: "IQ2_XS",
    18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 38: "TL1",
    39: "TL2 or MXFP4", 40: "NVFP4 or an early 1-bit type", 134: "IQ1_BN", 335: "IQ2_BN_R4",
}  # fmt: skip


def read_headers(path: Path) -> list[Header]:
    """The header of each part of the model, whichever part `path` is."""
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if type(count) is int and count in (0, 1):
        return [given]
    named = SPLIT.search(path.name)
    if type(count) is not int or not named or int(named[2]) != count:
        raise Problem(f"it is one of {brief(count)} parts, so it needs a name like model-00001-of-00003.gguf")
    headers = []
    for index in range(count):
        part = path.with_name(SPLIT.sub(f"-{index + 1:05}-of-{count:05}", path.name))
        if not part.exists():
            raise Problem(f"its part {part.name} is missing. Download all {count} parts into one folder")
        with blaming(part):
            header = given if part == path else read_header(part)
            place = [header.metadata.get(key) for key in ("split.no", "split.count")]
            if any(type(number) is not int for number in place) or place != [index, count]:
                raise Problem(f"split.no and split.count are {brief(place)}, which contradicts its name")
        headers.append(header)
    return headers


def stored_tensors(
    headers: Sequence[Header], left_out: Callable[[str], bool] = lambda name: False
) -> dict[str, Stored]:
    contested = _contested_format(headers)
    tensors = {}
    for header in headers:
        for entry in header.entries:
            if left_out(entry.name):
                continue
            if entry.name in tensors:
                raise Problem(f"it has the tensor {brief(entry.name)} twice, so it is damaged")
            with blaming(header.file.path):
                tensors[entry.name] = _stored(header, entry, contested)
    return tensors


def _stored(header: Header, entry: Entry, contested: str | None) -> Stored:
    name, kind = brief(entry.name), contested if entry.type_id == CONTESTED_ID else TYPES.get(entry.type_id)
    if kind is None:
        raise Problem(
            f"the tensor {name} has type {entry.type_id} ({UNSUPPORTED.get(entry.type_id, 'unknown')}), "
            f"which tritwise does not read. Use a file in one of q2_0, {', '.join(TYPES.values())}"
        )
    size = _size(entry, kind)
    if size is None:
        raise Problem(f"the tensor {name} has shape {entry.shape}, which {kind} cannot have")
    may_have_slack = entry is header.entries[-1] and entry.type_id not in REUSED_IDS and size <= entry.room
    if not may_have_slack and not _fills(header, entry, size):
        cause = (
            "truncated or damaged: download it again" if size > entry.room else "damaged, or of another type"
        )
        raise Problem(f"the tensor {name} takes {size} bytes as {kind}, but has {entry.room}. It is {cause}")
    return Stored(entry.name, kind, entry.shape, header.file, entry.offset, size)


def _size(entry: Entry, kind: str) -> int | None:
    if not entry.shape or not prod(entry.shape):
        return None
    if kind in FLOATS:
        return prod(entry.shape) * FLOATS[kind].itemsize
    shape = prod(entry.shape[:-1]), entry.shape[-1]
    return None if FORMATS[kind].misfit(shape) else FORMATS[kind].nbytes(shape)


def _fills(header: Header, entry: Entry, size: int | None) -> bool:
    """Only the size tells apart the types that share an id, so it must match, give or take padding."""
    return size is not None and size <= entry.room <= size + -size % header.alignment


def _contested_format(headers: Sequence[Header]) -> str | None:
    contested = [(h, entry) for h in headers for entry in h.entries if entry.type_id == CONTESTED_ID]
    if not contested:
        return None
    kinds = [
        kind
        for kind in ("q2_0", "pq2_0")
        if all(_fills(header, entry, _size(entry, kind)) for header, entry in contested)
    ]
    if not kinds:
        raise Problem(
            f"the sizes of its tensors of type {CONTESTED_ID} fit neither groups of 64 nor of 128. "
            "It is truncated or damaged, or holds TL2 or STQ1_0, which tritwise does not read"
        )
    if len(kinds) > 1:
        raise Problem(f"its tensors of type {CONTESTED_ID} are too small to tell groups of 64 from 128")
    if kinds == ["q2_0"]:
        return "q2_0"

    version = headers[0].metadata.get("general.quantization_version")
    scale_last = isinstance(version, str) and version == "TQ2_0_G128"
    declared, other = ("tq2_0_g128", "pq2_0") if scale_last else ("pq2_0", "tq2_0_g128")
    header, entry = max(contested, key=lambda pair: pair[1].room)
    sample = header.file.map(entry.offset, 34 * min(SAMPLE_BLOCKS, entry.room // 34))
    if not _looks_ternary(sample, declared) and _looks_ternary(sample, other):
        raise Problem(
            f"general.quantization_version is {brief(version)}, which makes type {CONTESTED_ID} {declared}, "
            f"but the data of {brief(entry.name)} is {other}. Convert the model again"
        )
    return declared


def _looks_ternary(sample: np.ndarray, kind: str) -> bool:
    record = FORMATS[kind]
    assert isinstance(record, Blocks)
    codes, scales = record.parts(sample)
    return not has_code_three(compact(codes)) and bool((np.isfinite(scales) & (scales >= 0)).all())
