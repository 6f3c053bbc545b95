"""Tells the user why the first run on a machine is slow."""

import logging
import sys


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def show_compilation() -> None:
    """From now on, print a line for each kernel that is compiled, unless that logger is set up already."""
    logger = logging.getLogger("tritwise.compile")
    if not logger.handlers and not logger.level:
        logger.addHandler(_ToStandardError())
        logger.setLevel(logging.INFO)
        logger.propagate = False
