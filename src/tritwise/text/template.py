"""From a conversation to the text of a prompt."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tritwise.errors import ArgumentError, DTypeError, ModelError, TritwiseError
from tritwise.text import sandbox
from tritwise.text.reader import ReplyForm
from tritwise.text.tokenizer import Tokenizer

ROLES = ("system", "user", "assistant", "tool")
MAX_NESTING = 64  # of a tool's schema or a call's arguments

_compile = lru_cache(maxsize=8)(sandbox.compile_template)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: Any, tools: Any = None, thinking: bool | None = None) -> str:
        """The prompt for the assistant's next turn. Only the template's own special tokens are live in it."""
        if not isinstance(messages, list | tuple) or not messages:
            raise ArgumentError('messages must be a list such as [{"role": "user", "content": "Hi"}].')
        source = self._source(tools)
        variables: dict[str, Any] = {
            **self.tokenizer.named,
            "messages": [self._message(message) for message in messages],
            "tools": self._quoted(_checked_tools(tools), tags=True) if tools else None,
            "add_generation_prompt": True,
        }
        if tools and "tools" not in source:
            raise ArgumentError("This model's chat template has no place for tools. Leave them out.")
        if thinking is not None:
            if thinking not in (False, True):
                raise ArgumentError(f"thinking is {thinking!r:.60}, but must be True, False or None.")
            variables["enable_thinking"] = bool(thinking)
        try:
            return sandbox.render(_compile(source), variables)
        except TritwiseError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            for name in _calls_without_object(variables["messages"]):
                raise ArgumentError(
                    f"The arguments in an earlier call of {name!r:.60} are not a JSON object, which the "
                    "model's chat template needs."
                ) from error
            raise ModelError(f"The model's chat template failed: {error!s:.200}") from error

    def reply_form(self, prompt: str, tools: Any = None) -> ReplyForm:
        """What to expect in the reply to a prompt from `render`."""
        reasons = "think>" in self._source(tools)
        functions = [tool.get("function", tool) for tool in tools or ()]
        return ReplyForm(
            may_reason=reasons,
            in_reasoning=reasons and prompt.rstrip().endswith("<think>"),
            tools={function["name"]: function for function in functions},
        )

    def _source(self, tools: Any) -> str:
        templates = self.tokenizer.templates
        return templates["tool_use" if tools and "tool_use" in templates else "default"]

    def _message(self, message: Any) -> dict[str, Any]:
        if not isinstance(message, Mapping):
            raise DTypeError(f"A message must be a dict with a role and content, but got {message!r:.60}.")
        role = "system" if message.get("role") == "developer" else message.get("role")
        if role not in ROLES:
            raise ArgumentError(f"A message's role is {role!r:.60}, but must be one of {', '.join(ROLES)}.")
        content = message.get("content")
        plain = {name: value for name, value in message.items() if value is not None}
        plain |= {
            "role": role,
            "content": "" if content is None and role == "assistant" else text_of(content),
        }
        if calls := plain.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise DTypeError(f"tool_calls must be a list, but is {calls!r:.60}.")
            plain["tool_calls"] = [with_parsed_arguments(call) for call in calls]
        # The assistant writes tags such as <think> itself, and a system prompt may teach them.
        return self._quoted(plain, tags=role in ("user", "tool"))

    def _quoted(self, value: Any, tags: bool, depth: int = 0) -> Any:
        """A copy in plain types, which is all that the template gets to see."""
        if depth > MAX_NESTING:
            raise ArgumentError(f"A message or a tool is nested more than {MAX_NESTING} deep.")
        if isinstance(value, str):
            return self.tokenizer.quote(str(value), tags)
        if isinstance(value, Mapping):
            return {
                self._quoted(str(key), tags): self._quoted(each, tags, depth + 1)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._quoted(each, tags, depth + 1) for each in value]
        if value is None or isinstance(value, int | float):
            return value
        raise DTypeError(f"Messages and tools may hold only what JSON can, but got {type(value).__name__}.")


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise DTypeError(f"A message's content must be text or a list of text parts, but is {content!r:.60}.")


def _checked_tools(tools: Any) -> Sequence[Any]:
    for tool in tools if isinstance(tools, list | tuple) else [None]:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ArgumentError(
                'tools must be a list such as [{"type": "function", "function": {"name": ...}}].'
            )
    return tools


def with_parsed_arguments(call: Any) -> Any:
    """OpenAI's clients send a call's arguments as JSON text, where templates expect an object."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        text = call["function"]["arguments"]
        return {**call, "function": {**call["function"], "arguments": {} if text == "" else json.loads(text)}}
    return call


def _calls_without_object(messages: list[dict[str, Any]]) -> Iterator[Any]:
    for message in messages:
        for call in message.get("tool_calls") or ():
            match call:
                case {"function": {"name": name, "arguments": given}} if not isinstance(given, dict):
                    yield name
