"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from tritwise import __version__
from tritwise.cli.bench import bench
from tritwise.cli.chat import chat
from tritwise.cli.check import check
from tritwise.cli.convert import convert
from tritwise.cli.inspect import inspect
from tritwise.cli.output import print_error
from tritwise.cli.perplexity import perplexity
from tritwise.cli.run import run
from tritwise.cli.serve import serve
from tritwise.errors import TritwiseError
from tritwise.progress import show_compilation

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (run, chat, serve, inspect, perplexity, convert, bench, check):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tritwise {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Ternary, 1-bit and bf16 kernels, and a runtime for BitNet and Bonsai models."""


def run_command(arguments: list[str]) -> None:
    show_compilation()
    try:
        app(arguments, "tritwise")  # given none, it would expand * and $HOME in a prompt on Windows
    except (TritwiseError, OSError, MemoryError) as error:
        print_error(error)
        sys.exit(1)
