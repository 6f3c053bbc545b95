"""What a model answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class Delta(NamedTuple):
    """What one token adds to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


class Reply(str):
    """The answer, as a string that also knows how it came about."""

    reasoning: str = ""  # what the model wrote before it answered
    tool_calls: Sequence[ToolCall] = ()
    finish_reason: str | None = None  # "stop", "length", "tool_calls" or "cancelled"; None until the end
    tokens: Sequence[int] = ()  # all that were written, but for the one that ended the text
    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of the prompt that did not have to be computed

    @property
    def message(self) -> dict[str, Any]:
        """This turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": str(self)}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [{"type": "function", "function": vars(call)} for call in self.tool_calls]
        return message
