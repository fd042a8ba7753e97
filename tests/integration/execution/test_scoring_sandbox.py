"""Trusted jobs, which share a long-lived sandbox under bubblewrap."""

import asyncio
import shutil

import psutil
import pytest

from tests.integration.execution.jobs import (
    find_launcher_process,
    find_marked_processes,
    is_alive,
    make_daemon_program,
    make_job,
    wait_until,
)
from ttme.execution.pool.scoring_pool import MAX_CONSECUTIVE_FAILURES
from ttme.execution.types import Bundle

pytestmark = pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)

PRINT_PID = "import os; print(os.getpid())"


@pytest.fixture
def run_trusted(sandbox, make_executor):
    executor = make_executor(sandbox, core_count=1)

    def run_trusted(code, is_trusted=True, **fields):
        return asyncio.run(executor.run_job(make_job(code, is_trusted=is_trusted, **fields)))

    run_trusted.executor = executor
    return run_trusted


def is_sandbox_reused(run_trusted):
    """Return whether PIDs increase between jobs. In a new PID namespace, every job has the same one."""
    return len({run_trusted(PRINT_PID).stdout for _ in range(3)}) > 1


def test_each_job_gets_a_new_process_and_an_empty_directory(run_trusted):
    code = """
        import json, os
        print(hasattr(json, "marker"), os.path.exists("left"), os.path.exists("/tmp/left"), end=" ")
        print(len(os.listdir("/proc/self/fd")))
        json.marker = os.mkdir("left"), open("/tmp/left", "w").close(), open("result", "w").write("1")
    """
    for _ in range(3):
        result = run_trusted(code, output_patterns=("result",))
        assert (result.stdout, result.files) == ("False False False 4\n", {"result": b"1"})
    assert is_sandbox_reused(run_trusted)


def test_programs_and_trusted_jobs_never_share_a_sandbox(run_trusted):
    code = "import os; print(*(os.readlink(f'/proc/self/ns/{name}') for name in ('pid', 'mnt', 'net', 'ipc')))"
    trusted, program = run_trusted(code), run_trusted(code, is_trusted=False)
    assert len({*trusted.stdout.split(), *program.stdout.split()}) == 8


def test_trusted_job_is_isolated_from_the_host(run_trusted, tmp_path):
    (secret_path := tmp_path / "secret").touch()
    code = f"""
        import os, socket
        status = dict(line.split(":\\t", 1) for line in open("/proc/self/status").read().splitlines())
        print(os.path.exists({str(secret_path)!r}), socket.if_nameindex(), end=" ")
        print(int(status["CapEff"], 16), status["NoNewPrivs"])
    """
    assert run_trusted(code).stdout == "False [(1, 'lo')] 0 1\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import time; time.sleep(0.4); print(1)", ("exited", 0, "1\n")),
        ("raise SystemExit(3)", ("exited", 3, "")),
        ("while True: pass", ("timeout", -9, "")),
        ("print('x' * 70_000, end='')", ("exited", 0, "x" * 65_536)),
        ("import os; open('f', 'w'); os.chmod('f', 0o755); print(os.access('f', os.X_OK))", ("exited", 0, "True\n")),
    ],
    ids=["slow", "exit code", "timeout", "long output", "chmod"],
)
def test_unusual_job_gets_the_result_of_a_supervisor(run_trusted, code, expected):
    result = run_trusted(code, timeout_seconds=2)
    assert (result.ending, result.exit_code, result.stdout) == expected
    assert is_sandbox_reused(run_trusted)


def test_repeated_failures_end_the_reuse(run_trusted):
    for _ in range(MAX_CONSECUTIVE_FAILURES):
        run_trusted("raise SystemExit(1)")
    assert not is_sandbox_reused(run_trusted)


def test_no_process_outlives_its_job_or_the_executor(run_trusted, process_marker, job_tmpdir):
    assert run_trusted(make_daemon_program(process_marker, "pass")).is_successful
    asyncio.run(wait_until(lambda: not find_marked_processes(process_marker)))
    run_trusted(PRINT_PID)
    workers = find_launcher_process().children(recursive=True)
    assert workers
    asyncio.run(run_trusted.executor.close())
    asyncio.run(wait_until(lambda: not any(map(is_alive, workers))))
    assert not list(job_tmpdir.glob("ttme-*/bundle-cache-*"))


def test_killed_worker_and_removed_files_do_not_change_a_result(run_trusted, job_tmpdir):
    def read_data(content):
        bundle = Bundle({"data": content.encode()}, digest=content)
        return run_trusted("import os; print(os.path.exists('data') and open('data').read())", bundle=bundle).stdout

    assert [read_data("a"), read_data("b")] == ["a\n", "b\n"]
    shutil.rmtree(next(job_tmpdir.glob("ttme-*/bundle-cache-*/b")))
    assert read_data("b") == "b\n"
    psutil.Process(find_launcher_process().children()[-1].pid).kill()
    assert read_data("b") == "b\n"
