"""A program that exceeds a limit fails with that exit reason, affects no other job and leaves no files."""

import asyncio
import signal

import pytest

from tests.integration.execution.jobs import (
    find_marked_processes,
    list_job_directories,
    make_daemon_program,
    make_job,
)

LIMIT_VIOLATIONS = {  # name: (expected exit reason, program)
    "large allocation": ("memory", "bytearray(30 * 2**30)"),
    "transient memory peak": ("memory", "import os; data = b'x' * (150 * 2**20); os._exit(0)"),
    "total memory of workers": (
        "memory",
        "import os, time; os.fork(); os.fork(); data = b'x' * (50 * 2**20); time.sleep(600)",
    ),
    "forks": ("processes", "import os, time; [os.fork() for _ in range(4)]; time.sleep(600)"),
    "unbounded stdout": ("output", "while True: print('x' * 1000)"),
    "large result file": ("output", "open('result', 'w').write('x' * 2 * 2**20)"),
    "unbounded file": ("disk", "file = open('a', 'w')\nwhile True: file.write('x' * 2**20)"),
    "many files": ("disk", "for name in range(2000): open(str(name), 'w').close()"),
    "unlinked files": (
        "disk",
        "import tempfile, time\nfiles = [tempfile.TemporaryFile() for _ in range(8)]\n"
        "for file in files: file.write(b'x' * 2**20)\ntime.sleep(600)",
    ),
    "deep directory tree": ("disk", "import os\nfor _ in range(1100): os.mkdir('deep'); os.chdir('deep')"),
}


@pytest.mark.parametrize("violation", LIMIT_VIOLATIONS)
def test_exceeding_a_limit_fails_only_that_job(sandbox, get_shared_executor, shared_tmpdir, violation):
    expected_reason, code = LIMIT_VIOLATIONS[violation]
    executor = get_shared_executor(sandbox, memory_mb=128, processes=8, output_mb=1, disk_mb=4)

    async def run_both_jobs():
        return await asyncio.gather(
            executor.run_job(make_job(code, output_patterns=("result",))), executor.run_job(make_job(""))
        )

    failed_result, other_result = asyncio.run(run_both_jobs())
    assert failed_result.ending == expected_reason, failed_result.stderr
    assert other_result.is_successful
    assert not list_job_directories(shared_tmpdir)


def test_shared_pages_count_once(run_code):
    code = "import os, time; data = b'x' * (60 * 2**20); os.fork(); os.fork(); time.sleep(0.4)"
    assert run_code(code, {"memory_mb": 128}).is_successful


def test_program_that_ignores_sigterm_is_killed_at_its_timeout(run_code):
    code = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)\nwhile True: pass"
    result = run_code(code, timeout_seconds=0.3)
    assert (result.ending, result.exit_code) == ("timeout", -signal.SIGKILL)
    assert 0.3 <= result.seconds < 2.3


def test_detached_workers_are_killed_when_the_program_exits(run_code, process_marker):
    result = run_code(make_daemon_program(process_marker, final_statement="print('exiting')"))
    assert result.is_successful and result.stdout == "exiting\n"
    assert not find_marked_processes(process_marker)


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [("os._exit(1)", 1), ("os.abort()", -signal.SIGABRT), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)],
)
def test_abrupt_exit_is_reported_as_the_job_result(run_code, code, exit_code):
    result = run_code(f"import os; print('bwrap: final output'); {code}")
    assert (result.ending, result.exit_code, result.stdout) == ("exited", exit_code, "bwrap: final output\n")
