"""Jinja as chat templates expect it. A template comes with the model, so it is not trusted.

It cannot reach Python's objects or the file system, and whatever it makes is charged to a budget.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from functools import wraps
from inspect import unwrap
from typing import Any, NoReturn

from jinja2 import Template, Undefined, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tritwise.errors import ArgumentError
from tritwise.text import budget

# These can multiply their input, or their time, without bound, and no chat template needs them.
_WITHHELD = {"encode", "expandtabs", "lipsum", "pprint", "to_bytes", "translate", "urlize", "wordwrap"}
_WITHHELD |= {"from_bytes", "fromkeys", "striptags"}
# These filters make no text, and templates apply them to all the messages once for each.
_FREE = {"count", "d", "default", "first", "items", "last", "length", "list", "map", "reverse"}
_FREE |= {"reject", "rejectattr", "select", "selectattr"}
MAX_INDENT = 64


def compile_template(source: str) -> Template:
    if len(source) > budget.MAX_SOURCE:
        raise SecurityError(f"it has {len(source)} characters, but the limit is {budget.MAX_SOURCE}")
    sandbox = _Sandbox(
        optimized=False,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _Generation],
        finalize=_charged,
    )
    filters = sandbox.filters | {"tojson": _to_json}
    sandbox.filters = {
        name: _free(each) if name in _FREE else _guarded("%" if name == "format" else name, each)
        for name, each in filters.items()
        if name not in _WITHHELD
    }
    sandbox.filters |= {"counted": _counted, "charged": _charged, "copied": _copied, "timed": _timed}
    sandbox.filters["map"] = _mapping(sandbox.filters["map"])
    tests: dict[str, Any] = sandbox.tests
    tests |= {name: _free(each) for name, each in tests.items()}
    tests |= {name: _on_numbers(tests[name]) for name in ("divisibleby", "even", "odd")}
    sandbox.globals = {name: each for name, each in sandbox.globals.items() if name not in _WITHHELD}
    sandbox.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))


def render(template: Template, variables: dict[str, Any]) -> str:
    before = budget.current.set(budget.Budget())
    try:
        return budget.joined(template.generate(variables))
    finally:
        budget.current.reset(before)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "//", "**", "%"})
    concat = staticmethod(budget.joined)  # what a macro or a block writes

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            raise SecurityError("it takes a power")
        if operator == "%" and isinstance(left, str):
            budget.spend_on_call("%", (left, right), {})
        elif operator == "+" and isinstance(left, list | tuple):
            return budget.added(left, right)
        elif operator == "+":
            budget.spend(budget.size(left) + budget.size(right))
        elif operator == "*":
            one, other = (abs(x) if isinstance(x, int | float) else budget.size(x) for x in (left, right))
            budget.spend(one * other)
        else:
            return _on_numbers(self.binop_table[operator])(left, right)
        return super().call_binop(context, operator, left, right)

    def getitem(self, obj: Any, argument: Any) -> Any:
        budget.check_time()
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget.take_step()
        method = unwrap(function) if callable(function) and hasattr(function, "__name__") else None
        if (name := getattr(method, "__name__", "")) in _WITHHELD:
            raise SecurityError(f"it calls {name}")
        given = {key: each for key, each in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        if isinstance(owner := getattr(method, "__self__", None), str | int):
            budget.spend_on_call(name, (owner, *(args := _listed(args))), given)
        elif function in (dict, Namespace):
            budget.spend_on_call("dict", args := _listed(args), given)
        elif isinstance(function, Macro) and (function.catch_varargs or function.catch_kwargs):
            _charged((args, given))
        return super().call(context, function, *args, **kwargs)


class _Metering(NodeTransformer):
    """Puts filters where Jinja has no hook: on loops, `~`, comparisons, slices, and lists and dicts."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "counted")
        elif isinstance(node, nodes.Concat):
            node.nodes = [_filtered(part, "charged") for part in node.nodes]
        elif isinstance(node, nodes.Operand):
            node.expr = _filtered(node.expr, "timed")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _filtered(node, "copied")
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        return _filtered(node, "charged") if is_tuple or isinstance(node, nodes.List | nodes.Dict) else node


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    own = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its context first

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        args = _listed(args)
        budget.spend_on_call(name, args[own:], kwargs)
        return function(*args, **kwargs)

    return guarded


def _free(function: Callable[..., Any]) -> Callable[..., Any]:
    """Costs only time."""

    @wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        budget.check_time()
        return function(*args, **kwargs)

    return timed


def _mapping(function: Callable[..., Any]) -> Callable[..., Any]:
    """`map` is free too, but for a default, which may stand in for every item."""

    @wraps(function)
    def mapped(context: Context, items: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        each, total = sum(map(budget.size, (*args[1:], kwargs.get("default")))), 0
        for item in function(context, items, *args, **kwargs):
            budget.checked(total := total + each)
            yield item

    return mapped


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same operators would format a text, or build a set."""

    def checked(*args: Any) -> Any:
        budget.check_time()
        if any(isinstance(each, Collection) and not isinstance(each, Undefined) for each in args):
            raise SecurityError("it does arithmetic on what is not a number")
        return function(*args)

    return checked


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(list(each) if isinstance(each, Iterator) else each for each in args)


def _charged(value: Any) -> Any:
    budget.spend(budget.size(value))
    return value


def _copied(value: Any) -> Any:
    budget.spend(len(value) * (1 if isinstance(value, str) else budget.ITEM))
    return value


def _timed(value: Any) -> Any:
    budget.check_time()
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        budget.take_step()
        yield item


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    if indent is not None and not (isinstance(indent, int) and indent <= MAX_INDENT):
        raise SecurityError(f"it indents JSON by more than {MAX_INDENT} spaces")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout)
    return budget.joined(encoder.iterencode(value)) if indent or layout else encoder.encode(value)


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"The model's chat template refuses these messages: {reason}")
