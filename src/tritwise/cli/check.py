"""`tritwise check`: hold this machine's devices to the reference."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tritwise.backends import devices, get_backend
from tritwise.cli.options import SOURCE_HELP, Threads
from tritwise.errors import TritwiseError
from tritwise.machine import set_threads

if TYPE_CHECKING:
    from tritwise.conformance import Case


def check(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help=SOURCE_HELP)] = None,
    device: Annotated[str | None, Option(help="One device.  [default: all; for a model, the best]")] = None,
    full: Annotated[bool, Option("--full", help="Also run the rarer codings and the edge cases.")] = False,
    threads: Threads = None,
) -> None:
    """Compare the kernels on this machine, or a model's logits, with the float64 reference."""
    set_threads(threads)
    if model is not None:
        from tritwise.cli.model_check import check_model

        raise Exit(0 if check_model(model, device or "auto") else 1)

    from tritwise.backends.webgpu import adapters
    from tritwise.conformance import CASES

    names = [get_backend(device).name] if device else devices()
    for name, description in adapters():
        print(f"WebGPU adapter {name}: {description}")
    passed = [_check_device(name, [case for case in CASES if full or case.common]) for name in names]
    raise Exit(0 if all(passed) else 1)


def _check_device(device: str, cases: list["Case"]) -> bool:
    from tritwise.conformance import Mismatch
    from tritwise.conformance.plans import Skipped

    print(f"{device}: {get_backend(device).describe()}", flush=True)
    failures = 0
    for kernel in dict.fromkeys(case.kernel for case in cases):
        own, problems = [case for case in cases if case.kernel == kernel], []
        for case in own:
            try:
                case.run(device)
            except (Mismatch, TritwiseError) as error:
                problems.append(f"    FAILED {case}: {error}")
                failures += 1
            except Skipped as reason:
                problems.append(f"    skipped {case}: {reason}")
        print(
            f"  {kernel}: {len(own) - len(problems)} of {len(own)} cases agree",
            *problems,
            sep="\n",
            flush=True,
        )
    return not failures
