"""The arguments that several commands take."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tritwise.errors import ArgumentError
from tritwise.interrupts import interruptible

if TYPE_CHECKING:
    from tritwise.checkpoints import Checkpoint
    from tritwise.runtime import Model

SOURCE_HELP = "A GGUF file, a folder, a hub repository, or a short name such as bonsai-1.7b."

Source = Annotated[str, Argument(metavar="MODEL", help=SOURCE_HELP)]
Device = Annotated[str, Option(help="auto, cpu, cuda or webgpu.")]
Threads = Annotated[int | None, Option("--threads", "-t", help="CPU threads.  [default: the usable cores]")]
Activations = Annotated[
    str | None, Option(help="float, int8 or int8_per_token.  [default: as trained, or else int8]")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

System = Annotated[str | None, Option(help="The system message.")]
Think = Annotated[
    bool | None, Option("--think/--no-think", help="Reason before answering, if the model can.")
]
MaxTokens = Annotated[int | None, Option("--max-tokens", "-n", help="The longest reply.")]
Temperature = Annotated[float | None, Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, Option(help="Draw from this many of the likeliest tokens; 0 for all.")]
TopP = Annotated[float | None, Option(help="Draw from the likeliest tokens that hold this much probability.")]
MinP = Annotated[float | None, Option(help="Leave out tokens below this share of the top probability.")]
Penalty = Annotated[float | None, Option(help="Above 1, tokens that have occurred are less likely.")]
Seed = Annotated[int | None, Option(help="Makes the reply repeatable.")]
Stop = Annotated[
    list[str] | None, Option(metavar="<str>", help="End the reply before this text. May be repeated.")
]
Stats = Annotated[bool, Option("--stats", help="Report token counts and speeds after a reply.")]


def open_files(source: str) -> "Checkpoint":
    from tritwise.checkpoints import open_checkpoint

    with interruptible():  # a download removes what it cannot resume
        return open_checkpoint(source)


def open_model(source: str, device: str, activations: Any = None, context: int | None = None) -> "Model":
    from tritwise.backends import get_backend
    from tritwise.runtime import Model

    get_backend(device)  # a wrong device should not cost a download
    return Model(open_files(source), device, activations=activations, context=context)


def reply_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The sampling options among a command's arguments, checked before a model is loaded for them."""
    from tritwise.runtime.options import Options

    options = {name: arguments[name] for name in vars(Options()) if name in arguments}
    Options().updated(options)
    return options


def read_text(path: Path | None, most: int = -1) -> str:
    """A UTF-8 file, or else standard input, without its byte order mark and with plain line ends."""
    try:
        with open(path or sys.stdin.fileno(), encoding="utf-8-sig", closefd=path is not None) as file:
            return file.read(most)
    except UnicodeDecodeError:
        raise ArgumentError(f"{path or 'The input'} is not UTF-8 text. Save it as UTF-8.") from None
