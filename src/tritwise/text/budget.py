"""What one rendering of a template may make. Sizes are judged before the value exists."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2.sandbox import SecurityError
from jinja2.utils import Namespace

MAX_STEPS = 1_000_000  # turns of loops, and calls
MAX_LENGTH = 1 << 26  # characters of one value, and of the output
MAX_TOTAL = 1 << 30  # and of all the values together
ITEM = 16  # what an entry of a list or a dict counts for


@dataclass
class Budget:
    steps: int = 0
    total: int = 0


current: ContextVar[Budget] = ContextVar("budget")  # unset while compiling, so Jinja folds no guarded call


def take_step() -> None:
    budget = current.get()
    budget.steps += 1
    if budget.steps > MAX_STEPS:
        raise SecurityError(f"it takes over {MAX_STEPS} steps")


def spend(length: float) -> None:
    budget = current.get()
    budget.total += int(_checked(length))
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
        elif isinstance(value, Collection):
            _checked(total := total + ITEM * len(value))
            pending += [*value, *value.values()] if isinstance(value, Mapping) else value
    return total


def joined(parts: Iterable[str]) -> str:
    kept, length = [], 0
    for part in parts:
        _checked(length := length + len(part))
        kept.append(part)
    spend(length)
    return "".join(kept)


def spend_on_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For a filter, or for a method with its object first. Most make little more than they are given."""
    spend(sum(map(size, (*args, *kwargs.values()))))
    if name in _ADDED:
        spend(max(0, _ADDED[name](*args, **kwargs)))


def _checked(length: float) -> float:
    if length > MAX_LENGTH:
        raise SecurityError(f"it makes a value larger than {MAX_LENGTH}")
    return length


def _formatted(form: Any, /, *args: Any, **kwargs: Any) -> int:
    """Every field may print every argument, as wide as the largest number in the form."""
    form = str(form)
    if re.search(r"%(\([^%]*\))?[-+ #.\d]*\*|\{[^}]*:[^}]*\{[^{]", form):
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
    **dict.fromkeys(("format", "format_map"), _formatted),
    "indent": _indented,
    "join": lambda one, d="", attribute=None: len(one) * len(d),  # items and separator, in either order
    "replace": _replaced,
    "round": lambda value, precision=0, method=None: precision**2,
}
