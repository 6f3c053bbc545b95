"""What one rendering of a template may make, and how long it may take.

Sizes are judged before the value exists. The clock is read between operations, so none of them may be slow:
no value is larger than MAX_LENGTH, and a call whose work is a product of sizes is charged that product.
"""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from string import Formatter
from typing import Any

from jinja2.sandbox import SecurityError
from jinja2.utils import Namespace

MAX_SOURCE = 1 << 17  # characters of a template; published ones have up to 17,000
MAX_SECONDS = 5  # of the thread's own time on a processor
MAX_STEPS = 1_000_000  # turns of loops, and calls
MAX_LENGTH = 1 << 26  # characters of one value, and of the output
MAX_TOTAL = 1 << 30  # and of all the values together
MAX_WORK = 1 << 28  # comparisons of characters in one call
ITEM = 16  # what an entry of a list or a dict counts for


@dataclass
class Budget:
    steps: int = 0
    total: int = 0
    started: float = field(default_factory=time.thread_time)
    next_look: float = 0.0  # on the wall clock, which is much cheaper to read


class SizedList(list):
    """A sum of lists, which knows its `size`, so that adding to it again and again need not walk it."""

    _size = 0


current: ContextVar[Budget] = ContextVar("budget")  # unset while compiling, so Jinja folds no guarded call


def check_time() -> Budget:
    budget = current.get()
    if (now := time.monotonic()) >= budget.next_look:
        if (left := MAX_SECONDS - (time.thread_time() - budget.started)) <= 0:
            raise SecurityError(f"it takes over {MAX_SECONDS} seconds")
        budget.next_look = now + left
    return budget


def take_step() -> None:
    budget = check_time()
    budget.steps += 1
    if budget.steps > MAX_STEPS:
        raise SecurityError(f"it takes over {MAX_STEPS} steps")


def spend(length: float) -> None:
    budget = check_time()
    budget.total += int(checked(length))
    if budget.total > MAX_TOTAL:
        raise SecurityError(f"it makes over {MAX_TOTAL} characters")


def size(value: Any) -> int:
    """About the length of its text. A list that holds another twice counts it twice."""
    if isinstance(value, str | bytes):
        return len(value)
    total, pending = 0, [value]
    while pending:
        value = pending.pop()
        if isinstance(value, Namespace):
            value = value._Namespace__attrs
        if isinstance(value, str | bytes):
            total += len(value)
        elif isinstance(value, int):
            total += value.bit_length() // 3
        elif isinstance(value, SizedList):
            total += value._size
        elif isinstance(value, Collection):
            check_time()
            checked(total := total + ITEM * len(value))
            pending += [*value, *value.values()] if isinstance(value, Mapping) else value
    return int(checked(total))


def added(left: list | tuple, right: Any) -> list | tuple:
    """The entries have been paid for, but the sum must not hold them too often."""
    whole = checked(size(left) + size(right))
    spend(ITEM * (len(left) + len(right)))
    if isinstance(result := left + right, list):
        result = SizedList(result)
        result._size = int(whole)
    return result


def joined(parts: Iterable[str]) -> str:
    kept, length = [], 0
    for part in parts:
        checked(length := length + len(part))
        kept.append(part)
    spend(length)
    return "".join(kept)


def spend_on_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For a filter, or for a method with its object first. Most make little more than they are given."""
    spend(sum(map(size, (*args, *kwargs.values()))))
    if name in _ADDED:
        spend(max(0, _ADDED[name](*args, **kwargs)))
    if name in _WORK and _WORK[name](*args, **kwargs) > MAX_WORK:
        raise SecurityError(f"it calls {name} on too large a value")


def checked(length: float) -> float:
    if length > MAX_LENGTH:
        raise SecurityError(f"it makes a value larger than {MAX_LENGTH}")
    return length


def _formatted(braces: bool, form: Any, /, *args: Any, **kwargs: Any) -> int:
    """Every field may print every argument, as wide as the largest number in the form."""
    form = str(form)
    nested = braces and any("{" in (layout or "") for _, _, layout, _ in Formatter().parse(form))
    if nested or re.search(r"%(\([^%]*\))?[-+ #.\d]*\*", form):
        raise SecurityError("it takes the width of a field from an argument")
    widest = max((int(digits[:20]) for digits in re.findall(r"[1-9]\d*", form)), default=0)
    return (form.count("%") + form.count("{")) * (widest + size((args, kwargs)))


def _indented(text: Any, width: int | str = 4, *_: Any, **__: Any) -> int:
    return (len(str(text).splitlines()) + 1) * (width if isinstance(width, int) else len(width))


def _replaced(text: Any, old: Any, new: Any, *_: Any, **__: Any) -> int:
    return str(text).count(str(old)) * size(new)


_ADDED: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), lambda text, width=80, *_: width),
    **dict.fromkeys(
        ("batch", "slice"), lambda items, count, fill_with=None: count * (ITEM + size(fill_with))
    ),
    **dict.fromkeys(("format", "format_map"), partial(_formatted, True)),
    "%": partial(_formatted, False),
    "groupby": lambda items, attribute, default=None, *_, **__: len(items) * size(default),
    "indent": _indented,
    "join": lambda one, d="", attribute=None: len(one) * len(d),  # items and separator, in either order
    "replace": _replaced,
    "round": lambda value, precision=0, method=None: precision**2,
}
_WORK: dict[str, Callable[..., int]] = {
    **dict.fromkeys(
        ("lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"),
        lambda text, *others, **named: size(text) * size((*others, *named.values())) // ITEM,
    ),
    # Integers with one hash make a set as slow as a list.
    **dict.fromkeys(("dict", "sum", "unique"), lambda items=(), /, *_, **__: len(items) * size(items)),
    "int": lambda value, *_, **__: size(value) ** 2,  # long numbers are slow to divide
}
