"""Jinja as chat templates expect it. A template comes with the model, so it is not trusted.

It cannot reach Python's objects or the file system, and a runaway loop or string is stopped.
"""

import json
from collections.abc import Iterable, Iterator, Sized
from datetime import datetime
from itertools import count
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from tritwise.errors import ArgumentError

MAX_STEPS = 1_000_000  # turns of loops, and calls
MAX_LENGTH = 1 << 26  # of the output, and of what `+`, `~` and `*` make
_STEPS = "steps taken"  # no template can spell this name


def compile_template(source: str) -> Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters |= {"tojson": _to_json, "counted": _counted, "bounded": _bounded}
    sandbox.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    tree = sandbox.parse(source)
    for joined in list(tree.find_all(nodes.Concat)):
        joined.nodes = [_filtered(part, "bounded") for part in joined.nodes]
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _filtered(loop.iter, "counted")
    return sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]


def render(template: Template, variables: dict[str, Any]) -> str:
    parts, length = [], 0
    for part in template.generate({**variables, _STEPS: count()}):
        _check_length(length := length + len(part))
        parts.append(part)
    return "".join(parts)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            raise SecurityError("it takes a power")
        sizes = [len(side) if isinstance(side, Sized) else abs(side) for side in (left, right)]
        _check_length(sizes[0] * sizes[1] if operator == "*" else sum(sizes))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _take_step(context)
        return super().call(context, function, *args, **kwargs)


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _bounded(value: Any) -> Any:
    _check_length(len(value) if isinstance(value, Sized) else 0)
    return value


@pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _take_step(context)
        yield item


def _take_step(context: Context) -> None:
    if next(context[_STEPS]) > MAX_STEPS:
        raise SecurityError(f"it takes over {MAX_STEPS} steps")


def _check_length(length: float) -> None:
    if length > MAX_LENGTH:
        raise SecurityError(f"it makes a value larger than {MAX_LENGTH}")


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"The model's chat template refuses these messages: {reason}")
