"""`tritwise bench`: time a model, or else the kernels."""

from typing import Annotated, Literal

from typer import Argument, Option

from tritwise.cli.options import SOURCE_HELP, AsJson, Device, Threads
from tritwise.machine import set_threads


def bench(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help=SOURCE_HELP)] = None,
    prompt: Annotated[int, Option("--prompt", "-p", min=0, help="Tokens in the model's prompt.")] = 512,
    tokens: Annotated[int, Option("--tokens", "-n", min=0, help="Tokens for the model to decode.")] = 128,
    depth: Annotated[int, Option("--depth", "-d", min=0, help="Tokens of context before those.")] = 0,
    repeats: Annotated[int, Option("--repeats", "-r", min=1, help="Runs to take the median of.")] = 5,
    logits: Annotated[
        Literal["all", "greedy", "top-k"], Option(help="Fetch all logits, or only sample from them.")
    ] = "all",
    device: Device = "auto",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Time the kernels beside NumPy and the memory bandwidth, or a model as llama-bench does."""
    set_threads(threads)
    if model is None:
        from tritwise.cli.kernel_bench import bench_kernels

        bench_kernels(device, repeats, as_json)
    else:
        from tritwise.cli.model_bench import bench_model

        bench_model(model, device, prompt, tokens, depth, repeats, logits, as_json)
