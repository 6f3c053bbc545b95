"""The `tritwise` command."""

import gc
import io
import os
import signal
import sys


def main() -> None:
    """Sets up the process first, since a Ctrl-C may come while the commands are imported."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # see `interruptible`
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal shows what it can, and a file gets all of it
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    gc.set_threshold(100_000)  # loading makes many objects and no garbage: collecting costs it 0.2 s

    from tritwise.cli.app import run_command

    run_command(sys.argv[1:])
