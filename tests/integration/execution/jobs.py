"""Builds jobs, and finds their processes and directories."""

import asyncio
import os
import textwrap
import time
from contextlib import suppress

import psutil

from ttme.execution.types import Job

TIMEOUT_SECONDS = 90  # only a failing test waits this long


def make_job(code, timeout_seconds=TIMEOUT_SECONDS, **fields):
    return Job({"main.py": textwrap.dedent(code).encode()}, timeout_seconds, **fields)


def make_daemon_program(process_marker, final_statement="time.sleep(600)"):
    """Return a program with a detached grandchild whose command line ends with `process_marker`."""
    return f"""
        import os, sys, time
        reader, writer = os.pipe()
        if not os.fork():
            os.setsid()
            if not os.fork():
                os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(600)", {process_marker!r}])
            os._exit(0)
        os.close(writer)
        os.read(reader, 1)
        {final_statement}
    """


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def find_marked_processes(process_marker):
    return [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [""])[-1] == process_marker]


def find_launcher_process():
    """Return the launcher of the one executor whose pool directory is under TMPDIR."""
    children = filter(is_alive, psutil.Process().children())
    (launcher,) = (child for child in children if os.environ["TMPDIR"] in " ".join(child.cmdline()))
    return launcher


def list_job_directories(tmpdir):
    return list(tmpdir.glob("ttme-*/job*"))


async def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {TIMEOUT_SECONDS} s"
        await asyncio.sleep(0.02)
    return value
