"""`tritwise convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tritwise.cli import options as opt
from tritwise.cli.output import print_aside, printable
from tritwise.interrupts import interruptible

TYPE_HELP = (
    "Of the ternary or 1-bit matrices: q1_0, q2_0, tq1_0 or tq2_0 for llama.cpp; pq2_0, ptq1_0, i2_s or "
    "iq2_bn for its forks; f16, bf16 or f32.  [default: q2_0, or q1_0 for 1-bit weights]"
)


def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help=opt.SOURCE_HELP)],
    output: Annotated[Path, Argument(metavar="OUT.gguf", help="The file to write.")],
    kind: Annotated[str | None, Option("--type", metavar="TYPE", help=TYPE_HELP)] = None,
    round_scales: Annotated[
        bool, Option("--round-scales", help="Round scales that the type cannot hold, and report the error.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT.gguf if it exists.")] = False,
) -> None:
    """Write a model as one GGUF file, without changing any weight."""
    from rich.console import Console
    from rich.progress import Progress

    from tritwise import export

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Converting")

    def show(done: int, total: int) -> None:
        bar.start()  # not earlier, since a download has a bar of its own
        bar.update(task, completed=done, total=total)

    try:
        with interruptible():
            result = export.convert(
                source, output, kind, round_scales=round_scales, overwrite=overwrite, progress=show
            )
    finally:
        if bar.live.is_started:
            bar.stop()
    types = ", ".join(f"{count} {name}" for name, count in result.types.items())
    print(printable(f"Wrote {result.path}: {result.path.stat().st_size / 1e6:,.1f} MB; matrices: {types}."))
    if result.scale_error:
        print(f"Rounding the scales changed weights by a relative error of at most {result.scale_error:.2e}.")
    else:
        print("No weight was changed.")
    for note in result.notes:
        print_aside(note)
