"""Which of the files in a folder or repository to open, judged by their names alone."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tritwise.checkpoints.gguf_tensors import SPLIT
from tritwise.checkpoints.problems import Problem, brief
from tritwise.checkpoints.safetensors_files import INDEX, SINGLE

# Best first. The low-bit types of one model hold the same weights, so they go by size and speed of loading.
LOW_BIT = ("pq2_0", "q2_0", "q2_0_g64", "q2_g64", "i2_s", "tq2_0", "iq2_bn", "ptq1_0", "tq1_0", "q1_0")
UNLABELLED = ""
RANKING = (*LOW_BIT, UNLABELLED, "q8_0", "bf16", "f16", "fp16", "f32", "q6_k", "q4_k_m", "q4_0", "iq4_nl")
LABEL = re.compile(r"(?:^|[-_.])((?:[pit]{0,2}q\d|i2_s|tl\d)(?:_[a-z0-9]+)*|(?:bf|fp?)(?:16|32))(?=[-.]|$)")
ACCESSORY = re.compile(r"mmproj|imatrix|draft|dspark|[-_.]mtp\b")


def choose(names: Iterable[str], wanted: str | None = None, local: bool = False) -> list[str]:
    """The parts of one GGUF model, or one safetensors file, or the index of several.

    `wanted` is a GGUF's name or type. A local folder may hold anything, so no guess is made between
    models there, and its safetensors come before any conversion of them.
    """
    names = sorted(names)
    ggufs = [name for name in names if name.lower().endswith(".gguf") and not name.startswith("._")]
    if wanted is not None:
        key = wanted.lower()
        found = [name for name in ggufs if key in (name.lower(), _whole(name).lower(), _label(name))]
        if not found:
            raise Problem(f"it has no GGUF file with the name or type {brief(wanted)}, only {_list(ggufs)}")
        return _parts(_only(found), ggufs)

    ggufs = [name for name in ggufs if not ACCESSORY.search(name.lower())] or ggufs
    weights = _safetensors(names)
    if weights and (local or not any(_label(name) in LOW_BIT for name in ggufs)):
        if any(name.startswith("adapter_model.") for name in names):
            raise Problem(
                f"it has an adapter, which tritwise does not apply. Name {weights} to run the base model"
            )
        return [weights]
    if not ggufs:
        pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in names)
        advice = ". PyTorch pickles are not read: save the model as safetensors" if pickled else ""
        raise Problem(f"it has no GGUF file and no {SINGLE}{advice}")
    if local and len({_model(name) for name in ggufs}) > 1:
        raise Problem(f"it holds several models. Name one of {_list(ggufs)}")
    best = min(map(_rank, ggufs))
    if best == len(RANKING) and not local:
        raise Problem(f"none of its files is of a type that tritwise reads: {_list(ggufs)}")
    return _parts(_only([name for name in ggufs if _rank(name) == best]), ggufs)


def _safetensors(names: list[str]) -> str | None:
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if SINGLE in found:
        return SINGLE
    if INDEX in names:
        return INDEX
    return found[0] if len(found) == 1 else None


def _whole(name: str) -> str:
    """The name that a split file would have in one piece."""
    return SPLIT.sub("", name)


def _stem(name: str) -> str:
    return PurePosixPath(_whole(name)).stem.lower()


def _label(name: str) -> str:
    labels = LABEL.findall(_stem(name))
    return labels[-1].removesuffix("_g128") if labels else UNLABELLED


def _model(name: str) -> str:
    return LABEL.sub("", _stem(name))


def _rank(name: str) -> int:
    return RANKING.index(_label(name)) if _label(name) in RANKING else len(RANKING)


def _only(names: list[str]) -> str:
    if len(set(map(_whole, names))) > 1:
        raise Problem(f"several files fit equally. Name one of {_list(names)}")
    return names[0]


def _parts(chosen: str, names: list[str]) -> list[str]:
    if not SPLIT.search(chosen):
        return [chosen]
    return [name for name in names if SPLIT.search(name) and _whole(name) == _whole(chosen)]


def _list(names: list[str]) -> str:
    shown = [brief(name) for name in names[:8]]
    return ", ".join([*shown, "..."] if len(names) > 8 else shown) or "other files"
