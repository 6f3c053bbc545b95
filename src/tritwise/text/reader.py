"""Reads a reply token by token: whole characters, stop strings, reasoning and tool calls."""

import codecs
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritwise.text.reply import Delta, ToolCall
from tritwise.text.tokenizer import Tokenizer
from tritwise.text.tools import parse_tool_call


class Scanner:
    """Passes text on up to the first of some marks, holding back what may be the start of one."""

    def __init__(self, *marks: str) -> None:
        self.marks, self.held = sorted(marks), ""
        self._longest = max(map(len, marks), default=0)

    def feed(self, text: str) -> tuple[str, str, str]:
        """Like `str.partition`. Of several marks, the one that ends first counts."""
        text, self.held = self.held + text, ""
        found = [(at + len(mark), at) for mark in self.marks if (at := text.find(mark)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        cut = next((at for at in range(len(text)) if self._begins_a_mark(text, at)), len(text))
        self.held = text[cut:]
        return text[:cut], "", ""

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held

    def _begins_a_mark(self, text: str, at: int) -> bool:
        if len(text) - at >= self._longest:
            return False
        following = bisect_left(self.marks, tail := text[at:])
        return following < len(self.marks) and self.marks[following].startswith(tail)


@dataclass(frozen=True)
class ReplyForm:
    """What a chat turn may hold besides the answer."""

    may_reason: bool = False  # between <think> and </think>, at the very start
    in_reasoning: bool = False  # the prompt has opened it
    tools: Mapping[str, Any] = field(default_factory=dict)  # by name


class ReplyReader:
    """Without a `form`, all is answer. Stop strings apply to the answer alone."""

    def __init__(
        self, tokenizer: Tokenizer | None, stops: Sequence[str] = (), form: ReplyForm | None = None
    ) -> None:
        self.stopped = False  # by a stop string
        self._tokenizer = tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = Scanner(*stops) if stops else None
        self._parts = _Parts(form) if form and (form.may_reason or form.tools) else None
        self._drop_space = bool(form and tokenizer and tokenizer.prepends_space)

    def read(self, token: int) -> Delta:
        piece = self._tokenizer.piece(token) if self._tokenizer else b""
        return self._delta(self._characters.decode(piece), last=False)

    def flush(self) -> Delta:
        """What was held back. A character that the reply ended in the middle of is left out."""
        return self._delta("", last=True)

    def _delta(self, text: str, last: bool) -> Delta:
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        delta = self._parts.feed(text, last) if self._parts else Delta(text)
        if not self._stops:
            return delta
        text, stop, _ = self._stops.feed(delta.text)
        self.stopped = bool(stop)
        return delta._replace(text=text + self._stops.flush() if last else text)


class _Parts:
    """Sorts a chat turn into its parts. The blank lines that set them apart belong to none."""

    def __init__(self, form: ReplyForm) -> None:
        self._tools = form.tools
        self._pending = ""  # the opening of the turn, or the tool call, so far
        self._enter("reasoning" if form.in_reasoning else "opening" if form.may_reason else "answer")
        self._skip_blank = form.in_reasoning

    def feed(self, text: str, last: bool) -> Delta:
        if self._part == "opening":
            self._pending += text
            start = self._pending.lstrip()
            if start != "<think>" and "<think>".startswith(start) and not last:
                return Delta()
            reasons = start.startswith("<think>")
            text, self._pending = start.removeprefix("<think>") if reasons else self._pending, ""
            self._enter("reasoning" if reasons else "answer")
            self._skip_blank = reasons
        answer, reasoning, calls = "", "", list[ToolCall]()
        while True:
            if self._skip_blank:
                text = text.lstrip("\n")
                self._skip_blank = not text
            before, mark, text = self._scanner.feed(text)
            before += self._scanner.flush() if last else ""
            if self._part == "reasoning":
                reasoning += before
            elif self._part == "answer":
                answer += before
                self._pending = mark
            else:
                self._pending += before + mark
                if mark and (call := parse_tool_call(self._pending, self._tools)):
                    calls.append(call)
                    self._pending = ""
                elif mark or last:  # not a call after all, so it stays text
                    answer += self._pending
            if not mark:
                return Delta(answer, reasoning, calls)
            self._enter("call" if self._part == "answer" else "answer")
            self._skip_blank = not self._pending

    def _enter(self, part: str) -> None:
        mark = {"reasoning": "</think>", "call": "</tool_call>"}.get(
            part, "<tool_call>" if self._tools else ""
        )
        self._part = part
        self._scanner = Scanner(*(blank + mark for blank in ("", "\n", "\n\n") if mark))
