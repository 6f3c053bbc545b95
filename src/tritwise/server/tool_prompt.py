"""Tools for a model whose chat template has no place for them: they are written into the messages."""

import json
from typing import Any

from tritwise.text.template import text_of, with_parsed_arguments
from tritwise.text.tokenizer import Tokenizer

INSTRUCTIONS = """You can call these functions, each given as a line of JSON:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_tools_as_text(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], tokenizer: Tokenizer
) -> list[dict[str, Any]]:
    """The same conversation, in system, user and assistant messages that hold only text."""
    plain: list[dict[str, Any]] = []
    last_role = None
    for message in messages:
        role, text = message["role"], _text(message)
        if role == "tool":
            text = f"<tool_response>\n{text}\n</tool_response>"
            if last_role == "tool":  # many templates insist that user and assistant take turns
                text = f"{plain.pop()['content']}\n{text}"
            message = {"role": "user", "content": text}
        elif calls := message.get("tool_calls"):
            message = {"role": role, "content": "\n".join(filter(None, [text, *map(_call_text, calls)]))}
        plain.append(message)
        last_role = role
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = INSTRUCTIONS.format(tools=tokenizer.quote(listing))
    if plain[0]["role"] in ("system", "developer"):
        system = f"{_text(plain.pop(0))}\n\n{system}"
    return [{"role": "system", "content": system}, *plain]


def _text(message: dict[str, Any]) -> str:
    return text_of(message.get("content", ""))


def _call_text(call: dict[str, Any]) -> str:
    function = with_parsed_arguments(call)["function"]
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
