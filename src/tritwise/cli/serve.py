"""`tritwise serve`."""

import gc
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tritwise.cli import options as opt
from tritwise.errors import TritwiseError
from tritwise.machine import set_threads
from tritwise.server.settings import API_KEY_VARIABLE, Settings


def serve(
    model: opt.Source,
    host: Annotated[str, Option(help="Anything but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE, help="What clients must send.")] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="<name>", help="A name that clients reach it by. May be repeated.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's name for clients.  [default: MODEL]")] = None,
    context: Annotated[
        int | None, Option(help="The longest prompt and reply.  [default: the model's]")
    ] = None,
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use instead of the model's.")] = None,
    slots: Annotated[int, Option(help="Replies that are written at once.")] = Settings.slots,
    queue: Annotated[int, Option(help="Replies that may wait for a slot.")] = Settings.queue,
    max_body_bytes: Annotated[int, Option(help="The largest request.")] = Settings.max_body_bytes,
    drain: Annotated[int, Option(min=0, help="Seconds that requests get to end after SIGTERM.")] = 120,
    device: opt.Device = "auto",
    threads: opt.Threads = None,
    activations: opt.Activations = None,
) -> None:
    """Serve a model with OpenAI's interface."""
    try:
        from tritwise.server.app import create_app
        from tritwise.server.host import allow_connections, bind, create_server, url_of
    except ModuleNotFoundError as error:
        raise TritwiseError(f"Serving needs {error.name}. Run: pip install 'tritwise[server]'") from None

    settings = Settings(name or model, api_key, (host, *(allow_host or ())), slots, queue, max_body_bytes)
    template = opt.read_text(chat_template) if chat_template else None
    allow_connections(settings)
    with bind(host, port, settings) as listener:
        set_threads(threads)
        loaded = opt.open_model(model, device, activations, context)
        if template:
            loaded.tokenizer.template, loaded.tokenizer.templates = template, {"default": template}
            loaded.template.render([{"role": "user", "content": "Hi"}])  # a broken one is refused now
        loaded.generate([0], 2, ignore_eos=True)  # the first client should not wait for what is done once
        server = create_server(create_app(loaded, settings), drain)
        gc.freeze()
        gc.set_threshold(10_000)

        log = logging.getLogger("tritwise.server")
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.setLevel(logging.INFO)
        for number in signal.SIGINT, signal.SIGTERM:  # uvicorn raises it again after draining
            signal.signal(number, server.handle_exit)
        listener.listen()
        print(
            f"Serving {settings.name} on {loaded.device} at {url_of(listener)}/v1",
            file=sys.stderr,
            flush=True,
        )
        server.run([listener])
