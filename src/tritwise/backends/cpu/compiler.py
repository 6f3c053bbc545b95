"""Turns kernels into C functions on first use, and keeps the machine code on disk.

Numba keys its cache on a function's own file only, and writes it without a lock. So ours lies in a folder
named for all of the kernels' source, and one process at a time may touch it. Numba would also run code
that a power cut has left with holes, so each file has a checksum beside it.
"""

import hashlib
import logging
import os
import shutil
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from platformdirs import user_cache_path

from tritwise.backends.cpu.simd.isa import ISA
from tritwise.backends.cpu.simd.language import OPTIONS
from tritwise.interrupts import HeldInterrupt

log = logging.getLogger("tritwise.compile")  # one INFO record for each kernel that was not on disk
lock = threading.RLock()
LOCK_SECONDS = 10  # a kernel compiles in less

Kernel = Callable[[int, int, int, int], None]  # (arguments, first unit, end unit, the thread's scratch)
_compiled: dict[tuple, Any] = {}

binding.initialize_native_asmparser()  # for inline assembly


def compiled(make: Callable[..., Callable[..., None]], *constants: Hashable) -> int:
    """The address of the kernel make(*constants)."""
    key = (make, *constants)
    if key not in _compiled:
        with lock, HeldInterrupt():  # LLVM's callbacks would lose it
            if key not in _compiled:
                _compiled[key] = _load_or_compile(make(*constants))
                if not _compiled[key].cache_hits:
                    log.info("Compiled the CPU kernel %s (once for this machine)", make.__name__)
    return _compiled[key].address


@cache
def cache_folder() -> Path:
    digest, here = hashlib.sha256(numba.__version__.encode()), Path(__file__).parent
    for source in (*sorted(here.glob("*/*.py")), here / "pool.py", here.parent.parent / "step.py"):
        digest.update(source.read_bytes())
    root = os.environ.get("TRITWISE_CACHE_DIR") or user_cache_path("tritwise", appauthor=False)
    return Path(root, "kernels", f"{ISA.name}-{digest.hexdigest()[:16]}")


def _signature(kernel: Callable) -> Any:
    return numba.void(*[numba.intp] * kernel.__code__.co_argcount)


def _load_or_compile(kernel: Kernel) -> Any:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder().with_suffix(".lock"), timeout=LOCK_SECONDS):
            try:
                return _through_cache(kernel)
            except numba.errors.NumbaError:
                raise
            except Exception:  # a damaged cache can fail in any way
                shutil.rmtree(cache_folder())
                return _through_cache(kernel)
    except (OSError, RuntimeError):  # no home, a read-only or full disk, or a stopped process has the lock
        return numba.cfunc(_signature(kernel), **OPTIONS)(kernel)


def _through_cache(kernel: Kernel) -> Any:
    config: Any = numba.config
    _discard_damaged(maker := kernel.__qualname__.partition(".")[0])
    with global_compiler_lock:  # the setting is Numba's own, so put it back
        theirs, config.CACHE_DIR = config.CACHE_DIR, str(cache_folder())
        try:
            function = numba.cfunc(_signature(kernel), cache=True, **OPTIONS)(kernel)
        finally:
            config.CACHE_DIR = theirs
    if not function.cache_hits:
        for _, seal, checksum in _sealed_files(maker):
            seal.write_bytes(checksum)
    return function


@cache
def _discard_damaged(maker: str) -> None:
    for file, seal, checksum in _sealed_files(maker):
        if not seal.exists() or seal.read_bytes() != checksum:
            file.unlink()


def _sealed_files(maker: str) -> Iterator[tuple[Path, Path, bytes]]:
    """The files of one kernel's variants, each with the place of its checksum and what that should be."""
    for file in list(cache_folder().glob(f"*/*.{maker}.*.nb[ic]")):
        yield file, file.with_name(f"{file.name}.crc"), b"%08x" % zlib.crc32(file.read_bytes())
