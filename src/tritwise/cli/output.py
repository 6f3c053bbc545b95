"""Writing to the terminal. Text from a model or a file is never taken as markup or as an escape sequence."""

import sys
import time
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from tritwise.runtime.stream import Stream

_CONTROLS = {code: "\ufffd" for code in (*range(32), *range(0x7F, 0xA0)) if chr(code) not in "\t\n\r"}


def printable(text: object) -> str:
    return str(text).translate(_CONTROLS)


def print_error(error: BaseException) -> None:
    message = " ".join(printable(error).splitlines()) or type(error).__name__
    print(f"error: {message}", file=sys.stderr)


def print_aside(text: str, end: str = "\n") -> None:
    """Dimmed, and on standard error, so that standard output holds the answer alone."""
    typer.secho(printable(text) + end, nl=False, err=True, dim=True)


def print_reply(stream: "Stream", stats: bool) -> None:
    terminal, reasoning = sys.stdout.isatty(), False
    started = time.perf_counter()
    first, tokens_by_first = None, 0
    try:
        for delta in stream.deltas():
            if first is None:
                first, tokens_by_first = time.perf_counter(), len(stream.reply.tokens)
            if delta.reasoning:
                print_aside(delta.reasoning, end="")
                reasoning = True
            if delta.text:
                if reasoning:
                    print_aside("\n")
                    reasoning = False
                print(printable(delta.text) if terminal else delta.text, end="", flush=True)
    finally:
        stream.close()
        print(flush=True)
    reply, ended = stream.reply, time.perf_counter()
    if reply.finish_reason == "length":
        print_aside(f"[cut off after {len(reply.tokens)} tokens]")
    if stats and first is not None:
        rate = (len(reply.tokens) - tokens_by_first) / (ended - first)
        print_aside(
            f"[prompt: {reply.prompt_tokens} tokens, {reply.cached_tokens} cached, {first - started:.2f} s; "
            f"reply: {len(reply.tokens)} tokens, {rate:.1f} tokens/s]"
        )
