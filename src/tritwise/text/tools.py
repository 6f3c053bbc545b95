"""The two ways in which models spell a tool call between <tool_call> and </tool_call>."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from tritwise.text.reply import ToolCall


def parse_tool_call(text: str, tools: Mapping[str, Any]) -> ToolCall | None:
    """None unless `text` is a well-formed call of one of `tools`."""
    body = text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>").strip()
    call = _from_tags(body, tools) if body.startswith("<function=") else _json(body)
    if not isinstance(call, dict):
        return None
    name, arguments = call.get("name"), call.get("arguments", {})
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    if isinstance(name, str) and name in tools and isinstance(arguments, dict):
        return ToolCall(name, arguments)
    return None


def _from_tags(body: str, tools: Mapping[str, Any]) -> dict[str, Any] | None:
    """<function=NAME><parameter=KEY>VALUE</parameter>...</function>, where only the schema tells types."""
    if not body.endswith("</function>"):
        return None
    name, _, rest = body.removeprefix("<function=").removesuffix("</function>").partition(">")
    *parameters, tail = rest.split("</parameter>")
    arguments = {}
    for parameter in parameters:
        tag, closed, value = parameter.lstrip().partition(">")
        if not closed or not tag.startswith("<parameter="):
            return None
        key, value = tag.removeprefix("<parameter="), value.removeprefix("\n").removesuffix("\n")
        arguments[key] = value if _is_text(tools.get(name), key) else _json(_PYTHON.get(value, value), value)
    return None if tail.strip() else {"name": name, "arguments": arguments}


_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def _is_text(function: Any, key: str) -> bool:
    """Whether the parameter's schema allows a string, by its type, its values or what it refers to."""
    with suppress(TypeError, KeyError, AttributeError):
        root = function["parameters"]
        schemas, followed = [root["properties"][key]], set()
        for schema in schemas:
            values = [*schema.get("enum", ()), schema.get("const")]
            if "string" in schema.get("type", ()) or any(isinstance(each, str) for each in values):
                return True
            schemas += [each for word in ("anyOf", "oneOf", "allOf") for each in schema.get(word, ())]
            if (reference := schema.get("$ref")) and reference not in followed:
                followed.add(reference)
                schemas.append(reduce(getitem, reference.split("/")[1:], root))
    return False


def _json(text: str, default: Any = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return default
