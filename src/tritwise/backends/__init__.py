"""Finds a back end by name. Each imports its toolchain only when it is first asked for.

A back end's package has two functions: `connect(which)` returns the `Backend` for the text after the
colon in "cuda:1" (or ""), or raises DeviceError; `hardware()` lists the names of its real devices.
"""

import threading
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from tritwise.backends.base import Backend
from tritwise.errors import DeviceError
from tritwise.plan import Plan

KINDS = ("cuda", "webgpu", "cpu")  # in the order that "auto" prefers them

_backends: dict[str, Backend] = {}
_connecting = threading.RLock()


def get_backend(device: Any) -> Backend:
    """The back end for "cpu", "cuda", "cuda:1", "webgpu", "auto" and so on; never a substitute."""
    name = str(device)  # a torch.device prints as its name
    if name not in _backends:
        kind, _, which = (next(_hardware()) if name == "auto" else name).partition(":")
        if kind not in (*KINDS, "reference"):
            raise DeviceError(f"Unknown device {device!r}. Choose from auto, {', '.join(KINDS)}.")
        with _connecting:
            backend = import_module(f"{__name__}.{kind}").connect(which)
            _backends[name] = _backends.setdefault(backend.name, backend)
    return _backends[name]


def backend_for(plan: Plan, device: Any) -> Backend:
    """As `get_backend`, but "auto" passes over the devices that lack an op of `plan`."""
    for name in _hardware() if str(device) == "auto" else [device]:
        backend = get_backend(name)
        if plan.extensions <= backend.extensions:
            break
    backend.require(plan)
    return backend


def devices() -> list[str]:
    """The usable devices, best first. Software renderers are left out, but can be asked for by name."""
    return list(_hardware())


def _hardware() -> Iterator[str]:
    for kind in KINDS:
        yield from import_module(f"{__name__}.{kind}").hardware()
