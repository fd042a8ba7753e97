"""Signal handling and immediate exit for long-running commands."""

import multiprocessing
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ttme.exceptions import TtmeError, UnrecoverableRunError, UsageError
from ttme.inference.errors import redact_arguments
from ttme.utils.log import logger

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def exit_process(exit_code: int) -> NoReturn:
    """Exit without joining upstream's threads. All finished work is already on disk."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_code)


@contextmanager
def handle_interrupts(has_saved_progress: Callable[[], bool]) -> Iterator[None]:
    def raise_interrupt(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # let the cleanup finish
        raise KeyboardInterrupt

    # Under any other start method, a lock such as tqdm's is a named semaphore, which os._exit would leak.
    multiprocessing.set_start_method("fork", force=True)
    for number in _STOP_SIGNALS:
        signal.signal(number, raise_interrupt)
    program = [sys.executable, "-m", "ttme"] if sys.argv[0].endswith(".py") else sys.argv[:1]
    command = redact_arguments(shlex.join([*program, *sys.argv[1:]]))  # a study writes this to a log
    resume_hint = f"Finished work is saved. To resume, run the same command:\n  {command}"
    try:
        yield
    except KeyboardInterrupt:
        logger.info(f"\nStopped. {resume_hint}")
        exit_process(1)
    except TtmeError as error:
        logger.error(error)
        if has_saved_progress() and not isinstance(error, UsageError | UnrecoverableRunError):
            logger.info(resume_hint)
        exit_process(error.exit_code)
