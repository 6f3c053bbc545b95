"""Replies in OpenAI's form, whole or in chunks."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tritwise.server.driver import Job, Scored
from tritwise.server.protocol import Body, CompletionBody
from tritwise.text.reply import Delta
from tritwise.text.tokenizer import Tokenizer

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Writer:
    """Empties the jobs of one request. A whole reply is the same as a single chunk of each choice."""

    prefix: str
    kinds: tuple[str, str]  # of a whole reply, and of a chunk

    def __init__(self, body: Body, jobs: Sequence[Job], name: str, tokenizer: Tokenizer) -> None:
        self.body, self.jobs, self.tokenizer = body, jobs, tokenizer
        self.open = dict(enumerate(jobs))  # the choices whose end has yet to be written
        self.begun: set[int] = set()
        self._head: Json = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.kinds[body.stream],
            "created": int(time.time()),
            "model": name,
        }

    def whole(self) -> Json:
        return {**self._head, "choices": list(self._choices()), "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """What has come since the last call."""
        counted = self.body.stream_options.include_usage
        for choice in self._choices():
            yield {**self._head, "choices": [choice], **({"usage": None} if counted else {})}
        if counted and not self.open:
            yield {**self._head, "choices": [], "usage": self._usage()}

    def content(self, index: int, delta: Delta, scores: list[Scored] | None) -> Json:
        raise NotImplementedError

    def spelled(self, token: int) -> str:
        return self.tokenizer.piece(token).decode(errors="backslashreplace")

    def _choices(self) -> Iterator[Json]:
        for index, job in list(self.open.items()):
            reply = job.reply  # read first: once it is set, `deltas` is complete
            if job.error:
                raise job.error
            taken = [job.deltas.popleft() for _ in range(len(job.deltas))]
            delta = Delta(
                "".join(each.text for each, _ in taken),
                "".join(each.reasoning for each, _ in taken),
                [call for each, _ in taken for call in each.tool_calls],
            )
            scores = None if job.task.alternatives is None else [scored for _, scored in taken if scored]
            if reply is not None:
                del self.open[index]
            elif not (any(delta) or scores or (taken and index not in self.begun)):
                continue
            finish = None if reply is None else reply.finish_reason
            yield {"index": index, **self.content(index, delta, scores), "finish_reason": finish}
            self.begun.add(index)

    def _usage(self) -> Json:
        replies = [job.reply for job in self.jobs if job.reply is not None]
        prompts = replies[:: self.body.n]
        read, written = sum(each.prompt_tokens for each in prompts), sum(len(each.tokens) for each in replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }


class ChatWriter(Writer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls = [0] * len(self.jobs)

    def content(self, index: int, delta: Delta, scores: list[Scored] | None) -> Json:
        stream = self.body.stream
        message: Json = {} if index in self.begun else {"role": "assistant"}
        if delta.text or message:
            message["content"] = None if delta.tool_calls and not delta.text else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        for call in delta.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            entry: Json = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                entry | ({"index": self._calls[index]} if stream else {})
            )
            self._calls[index] += 1
        entries = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in alternatives]}
            for token, logprob, alternatives in scores or ()
        ]
        logprobs = None if scores is None else {"content": entries, "refusal": None}
        return {"delta" if stream else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self.spelled(token),
            "logprob": max(logprob, LEAST_LOGPROB),
            "bytes": list(self.tokenizer.piece(token)),
        }


class CompletionWriter(Writer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")
    body: CompletionBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offsets = [0] * len(self.jobs)

    def content(self, index: int, delta: Delta, scores: list[Scored] | None) -> Json:
        text = delta.text
        if self.body.echo and index not in self.begun:
            prompt = self.body.prompts[index // self.body.n]
            text = (prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)) + text
        if scores is None:
            return {"text": text, "logprobs": None}
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, alternatives in scores:
            top: dict[str, float] = {}
            for each, value in *alternatives, (token, logprob):
                top.setdefault(self.spelled(each), max(value, LEAST_LOGPROB))
            row = self.spelled(token), max(logprob, LEAST_LOGPROB), top, self._offsets[index]
            for column, cell in zip(logprobs.values(), row, strict=True):
                column.append(cell)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self.tokenizer.piece(token))
        return {"text": text, "logprobs": logprobs}
