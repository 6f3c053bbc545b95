"""`tritwise chat`."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tritwise.cli import options as opt
from tritwise.cli.output import print_aside, print_error, print_reply
from tritwise.errors import ArgumentError, DeviceError
from tritwise.interrupts import interruptible
from tritwise.machine import set_threads

if TYPE_CHECKING:
    from tritwise.runtime.stream import Stream

HELP = "Ctrl-C stops a reply. End a line with \\ to go on. /undo, /clear, /help, /exit."
Messages = list[dict[str, Any]]


def chat(
    model: opt.Source,
    system: opt.System = None,
    think: opt.Think = None,
    max_tokens: opt.MaxTokens = None,
    temperature: opt.Temperature = None,
    top_k: opt.TopK = None,
    top_p: opt.TopP = None,
    min_p: opt.MinP = None,
    repetition_penalty: opt.Penalty = None,
    seed: opt.Seed = None,
    stop: opt.Stop = None,
    stats: opt.Stats = False,
    device: opt.Device = "auto",
    threads: opt.Threads = None,
    activations: opt.Activations = None,
) -> None:
    """Hold a conversation.

    Sampling defaults are the model's own.
    """
    options = opt.reply_options(locals())
    set_threads(threads)
    loaded = opt.open_model(model, device, activations)
    loaded.template  # noqa: B018 (a base model is refused before anything has been typed)
    scheduler = loaded.engine.scheduler
    scheduler.max_rows = scheduler.shared_rows  # Ctrl-C takes effect between steps, so keep them short
    respond = partial(loaded.stream_chat, max_tokens=max_tokens, thinking=think, **options)
    opening: Messages = [] if system is None else [{"role": "system", "content": system}]
    if sys.stdin.isatty():
        with suppress(ImportError):  # gives `input` line editing; Windows has its own
            import_module("readline")
        print_aside(f"{model} on {loaded.device}. {HELP}")
    if isinstance(sys.stdin, io.TextIOWrapper):  # the tokenizer then refuses a line that is not text
        sys.stdin.reconfigure(encoding=None if sys.stdin.isatty() else "utf-8-sig", errors="surrogateescape")
    with interruptible():
        _converse(respond, opening, stats)


def _converse(respond: Callable[[Messages], "Stream"], opening: Messages, stats: bool) -> None:
    turns: Messages = []
    while True:
        try:
            text = _read_message()
            match text.strip():
                case "/exit" | "/quit":
                    return
                case "/clear":
                    turns.clear()
                case "/undo":
                    del turns[-2:]
                case "/help":
                    print_aside(HELP)
                case "":
                    pass
                case _:
                    turns += _exchange(respond, opening + turns, text, stats)
        except KeyboardInterrupt:
            print()
        except EOFError:
            return
        except (ArgumentError, DeviceError) as error:  # too long, say: the chat stays as it was
            print_error(error)


def _read_message() -> str:
    prompts = ("> ", ". ") if sys.stdin.isatty() else ("", "")
    text = input(prompts[0])
    while text.endswith("\\"):
        text = f"{text[:-1]}\n{input(prompts[1])}"
    return text


def _exchange(respond: Callable[[Messages], "Stream"], history: Messages, text: str, stats: bool) -> Messages:
    """The question and the answer, as far as it got."""
    question = {"role": "user", "content": text}
    stream = respond([*history, question])
    with suppress(KeyboardInterrupt):
        print_reply(stream, stats)
    return [question, stream.reply.message]
