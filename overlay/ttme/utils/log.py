"""TTME's logger, which writes progress, warnings and errors to standard error."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from ttme.utils.text import escape_control_chars

_ERASE_LINE = "\r\x1b[K"

logger = logging.getLogger("ttme")


class _ConsoleHandler(logging.Handler):
    """Writes records above the status line, to `stream` or else to the current `sys.stderr`."""

    stream: TextIO | None = None
    status_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        stream = self.stream or sys.stderr
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        erase = _ERASE_LINE * stream.isatty()
        print(erase + prefix + escape_control_chars(record.getMessage()), file=stream, flush=True)


_handler = _ConsoleHandler()


def configure_logging(stream: TextIO | None = None) -> None:
    """Send `logger`'s records only to `stream`, regardless of how upstream configures the root logger."""
    _handler.stream, _handler.status_time = stream, time.monotonic()
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def suppress_logging() -> Iterator[None]:
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False


def show_status(format_line: Callable[[], str]) -> None:
    """Redraw the status line at most every 0.1 s on a terminal. Otherwise log it at most once a minute."""
    stream = _handler.stream or sys.stderr
    if time.monotonic() - _handler.status_time > (0.1 if stream.isatty() else 60):
        _handler.status_time = time.monotonic()
        if stream.isatty():
            line = escape_control_chars(format_line())[: shutil.get_terminal_size().columns - 1]
            print(_ERASE_LINE + line, end="", file=stream, flush=True)
        else:
            logger.info(format_line())
