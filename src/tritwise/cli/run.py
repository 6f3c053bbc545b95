"""`tritwise run`."""

import sys
from typing import Annotated

from typer import Argument, Option

from tritwise.cli import options as opt
from tritwise.cli.output import print_reply
from tritwise.errors import ArgumentError
from tritwise.machine import set_threads


def run(
    model: opt.Source,
    prompt: Annotated[str | None, Argument(help="Read from standard input if left out.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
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
    """Answer one prompt.

    A model without a chat template continues the text. Sampling defaults are the model's own.
    """
    options = opt.reply_options(locals())
    if prompt is None and sys.stdin.isatty():
        raise ArgumentError("Give a prompt, or pipe one in. For a conversation, use `tritwise chat`.")
    if max_tokens is not None:
        options["max_tokens"] = max_tokens
    set_threads(threads)
    loaded = opt.open_model(model, device, activations)
    if prompt is None:  # a pipe need never end
        text = opt.read_text(None, loaded.max_characters + 1)
        loaded.check_length(text)
        prompt = text.removesuffix("\n")
    if raw or not loaded.tokenizer.template:
        if system is not None or think is not None:
            raise ArgumentError("--system and --think need a chat template, and raw text is run without one.")
        stream = loaded.stream(prompt, **options)
    else:
        messages = [] if system is None else [{"role": "system", "content": system}]
        stream = loaded.stream_chat(
            [*messages, {"role": "user", "content": prompt}], thinking=think, **options
        )
    print_reply(stream, stats)
