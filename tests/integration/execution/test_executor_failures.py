"""An executor failure raises an error instead of returning a result, and leaves no process or directory."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.integration.execution.jobs import (
    find_launcher_process,
    find_marked_processes,
    is_alive,
    list_job_directories,
    make_daemon_program,
    make_job,
    wait_until,
)
from ttme.exceptions import TtmeError

PARENT_SCRIPT = """
import asyncio, sys
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.types import Job, Limits

files = {"main.py": sys.argv[1].encode(), "input": bytes(int(sys.argv[3]))}
asyncio.run(LocalExecutor(Limits(), sys.argv[2], core_count=1).run_job(Job(files, 600)))
"""


def build_parent_command(code, sandbox, input_bytes=0):
    """Return the command of a process that runs `code` with an input file of `input_bytes` bytes."""
    return [sys.executable, "-c", PARENT_SCRIPT, make_job(code).files["main.py"], sandbox, str(input_bytes)]


@pytest.mark.parametrize(
    "interruption", ["cancel", "close", "scheduler", "spawner killed", "supervisor killed", "launcher killed"]
)
def test_interrupted_job_raises_and_leaves_no_process_or_directory(
    sandbox, make_executor, job_tmpdir, process_marker, interruption
):
    executor = make_executor(sandbox, core_count=1)

    async def run_scenario():
        task = asyncio.create_task(executor.run_job(make_job(make_daemon_program(process_marker))))
        await wait_until(lambda: find_marked_processes(process_marker))
        launcher = find_launcher_process()
        if interruption == "cancel":
            task.cancel()
        elif interruption == "close":
            await executor.close()
        elif interruption == "scheduler":  # the worst case: the program receives SIGTERM before its supervisor
            for process in [*reversed(launcher.children(recursive=True)), launcher]:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        elif interruption == "spawner killed":
            launcher.children()[0].children()[0].kill()
        else:
            (launcher if interruption == "launcher killed" else launcher.children()[0]).kill()
        with pytest.raises(asyncio.CancelledError if interruption == "cancel" else TtmeError):
            await task
        assert not find_marked_processes(process_marker) and not list_job_directories(job_tmpdir)
        if interruption != "close":
            assert (await executor.run_job(make_job(""))).is_successful

    asyncio.run(run_scenario())


def test_externally_killed_program_is_retried(make_executor, tmp_path):
    pid_file = tmp_path / "pid"
    code = f"""
        import os, time
        if not os.path.exists("{pid_file}"):
            open("{pid_file}", "w").write(str(os.getpid()))
            time.sleep(600)
    """

    async def run_scenario():
        task = asyncio.create_task(make_executor("none").run_job(make_job(code)))
        os.kill(int(await wait_until(lambda: pid_file.exists() and pid_file.read_text())), signal.SIGKILL)
        return await task

    assert asyncio.run(run_scenario()).is_successful


def test_killing_the_parent_process_stops_its_programs(sandbox, make_executor, job_tmpdir, process_marker):
    command = build_parent_command(make_daemon_program(process_marker), sandbox)

    async def run_scenario():
        with subprocess.Popen(command, process_group=0) as parent:
            try:
                await wait_until(lambda: find_marked_processes(process_marker))
                descendants = psutil.Process(parent.pid).children(recursive=True)
            finally:
                os.killpg(parent.pid, signal.SIGKILL)
        await wait_until(lambda: not any(map(is_alive, descendants)))
        assert not list_job_directories(job_tmpdir)
        assert (await make_executor(sandbox, core_count=1).run_job(make_job(""))).is_successful

    asyncio.run(run_scenario())


@pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)
def test_sandbox_startup_failure_raises_an_error(sandbox, make_executor, tmp_path, monkeypatch):
    (tmp_path / "bwrap").symlink_to(shutil.which("bwrap"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    executor = make_executor(sandbox)
    (tmp_path / "bwrap").unlink()
    with pytest.raises(TtmeError, match=r"did not start a program.*No such file"):
        asyncio.run(executor.run_job(make_job("")))


@pytest.mark.parametrize("stage", ["files", "program"])
def test_full_disk_raises_an_error(job_tmpdir, stage):
    unshare = ["unshare", "--map-root-user", "--mount"]
    mount = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=1m none "$TMPDIR" && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("mounting a 1 MiB tmpfs requires a mount namespace, and `unshare` cannot create one")
    command = build_parent_command("open('a', 'w').write('x' * 2**21)", "none", 2**21 if stage == "files" else 0)
    last_line = subprocess.run([*mount, *command], capture_output=True).stderr.splitlines()[-1]
    assert b"TtmeError" in last_line and b"No space left" in last_line
