"""One-line errors that name the file at fault."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tritwise.errors import ArgumentError, FormatError, ModelError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxother, _BRIEF.maxlevel = 100, 60, 2

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"<!doctype": "a web page. Download the file itself, from its `resolve` address and not `blob`",
    b"<html": "a web page. Download the file itself, from its `resolve` address and not `blob`",
    b"pk\x03\x04": "a zip archive or a PyTorch pickle. Use the model's safetensors or GGUF files",
}


class Problem(Exception):
    """What is wrong with a file, said by code that need not know the file's name."""


def brief(value: Any) -> str:
    """A value from a file, fit to be quoted in one line."""
    return " ".join(_BRIEF.repr(value).splitlines())


@contextmanager
def blaming(path: Path, part: str | None = None) -> Iterator[None]:
    place = f"open {path}" if part is None else f"read {brief(part)} from {path}"
    try:
        yield
    except (Problem, FormatError, ArgumentError) as error:
        raise ModelError(f"Cannot {place}: {str(error).rstrip('.')}.") from None
    except OSError as error:
        raise ModelError(f"Cannot {place}: {error.strerror or error}.") from None


def first_bytes(path: Path) -> bytes:
    """The start of a file, unless it is one of the things that a failed download leaves behind."""
    if path.exists() and not path.is_file():
        raise Problem("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise Problem("it is empty. Download it again")
    for sign, what in _IMPOSTORS.items():
        if start.lstrip().lower().startswith(sign):
            raise Problem(f"it is {what}")
    return start
