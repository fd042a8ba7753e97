"""Child processes that exit with this process, even if it is killed. Run as a script, this is their supervisor."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

GRACE_PERIOD_SECONDS = 3
_PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def supervise_process(
    command: Sequence[str], log_path: Path, env: Mapping[str, str], cwd: Path | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `command` under a supervisor, which terminates all of its descendants by PID when its stdin pipe closes."""
    with log_path.open("ab") as output:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", __file__, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **env},
            cwd=cwd,
            start_new_session=True,
        )
    with supervisor:
        yield supervisor


def _run_supervisor(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # daemons remain descendants of this process
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())

    def wait_for_stdin_close() -> None:
        os.read(0, 1)
        stop_event.set()

    threading.Thread(target=wait_for_stdin_close, daemon=True).start()
    while (exit_code := child.poll()) is None and not stop_event.wait(0.1):
        pass
    for signal_number, timeout_seconds in ((signal.SIGTERM, GRACE_PERIOD_SECONDS), (signal.SIGKILL, 1)):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        psutil.wait_procs(descendants, timeout_seconds)
    return 1 if exit_code is None else exit_code


if __name__ == "__main__":
    sys.exit(_run_supervisor(sys.argv[1:]))
