"""Tells the user why the first run on a machine is slow."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_compiling = logging.getLogger("tritwise.compile")


@contextmanager
def showing_compilation() -> Iterator[None]:
    """Print a line for each kernel that is compiled, unless that logger has been set up already."""
    if _compiling.handlers or _compiling.level:
        yield
        return
    handler = logging.StreamHandler(sys.stderr)
    _compiling.addHandler(handler)
    _compiling.setLevel(logging.INFO)
    _compiling.propagate = False
    try:
        yield
    finally:
        _compiling.propagate = True
        _compiling.setLevel(logging.NOTSET)
        _compiling.removeHandler(handler)
