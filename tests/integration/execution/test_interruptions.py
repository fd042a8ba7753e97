"""An external interruption causes a retry, and is never reported as the program's result."""

import asyncio
import os
import shutil

import pytest

from tests.integration.execution.jobs import find_launcher_process, list_job_directories, make_job, wait_until
from ttme.exceptions import TtmeError
from ttme.execution.pool import memory_guard

# Creates the file `started`, then stops early if its wall-clock deadline passes, as real programs do.
WORKER_TEMPLATE = """
    import time
    data = b"x" * ({memory_mb} * 2**20)
    open("started", "w").close()
    deadline = time.time() + 2
    iteration_count = 0
    while time.time() < deadline and iteration_count < 10:
        time.sleep(0.05)
        iteration_count += 1
    open("result", "w").write(str(iteration_count))
"""


async def start_worker(executor, job_tmpdir, memory_mb=0):
    code = WORKER_TEMPLATE.format(memory_mb=memory_mb)
    task = asyncio.create_task(executor.run_job(make_job(code, timeout_seconds=20, output_patterns=("result",))))
    await wait_until(lambda: list(job_tmpdir.glob("ttme-*/job*/started")))
    return task


def test_suspended_program_is_retried_with_its_full_timeout(sandbox, make_executor, job_tmpdir):
    async def run_scenario():
        task = await start_worker(make_executor(sandbox), job_tmpdir)
        descendants = find_launcher_process().children(recursive=True)
        for process in descendants:
            process.suspend()
        await asyncio.sleep(2.5)
        for process in reversed(descendants):
            process.resume()
        return await task

    result = asyncio.run(run_scenario())
    assert result.files == {"result": b"10"} and "suspended" in result.reruns[0]


@pytest.mark.parametrize("removed", ["job directory", "pool directory", "files"])
def test_program_is_retried_after_its_files_are_removed(sandbox, make_executor, job_tmpdir, removed):
    executor = make_executor(sandbox)

    async def run_scenario():
        task = await start_worker(executor, job_tmpdir)
        (directory,) = list_job_directories(job_tmpdir)
        if removed == "files":
            (directory / "main.py").unlink()
        else:
            shutil.rmtree(directory if removed == "job directory" else directory.parent)
        return await task, await executor.run_job(make_job(""))

    result, next_result = asyncio.run(run_scenario())
    assert result.files == {"result": b"10"} and "removed" in result.reruns[0] and next_result.is_successful


def test_program_that_removes_its_files_keeps_its_exit_code(run_code):
    assert run_code("import os; os.remove('main.py'); raise SystemExit(3)").exit_code == 3


@pytest.fixture
def set_available_memory(tmp_path, monkeypatch):
    """Return a function that sets MemAvailable, in MiB, in a fake meminfo file whose MemTotal is 8 GiB."""

    def set_available_memory(mebibytes):
        (tmp_path / "meminfo.tmp").write_text(f"MemTotal: {8 * 2**20} kB\nMemAvailable: {mebibytes * 1024} kB\n")
        (tmp_path / "meminfo.tmp").replace(tmp_path / "meminfo")

    monkeypatch.setattr(memory_guard, "MEMINFO_PATH", tmp_path / "meminfo")
    set_available_memory(6000)
    return set_available_memory


def test_preempted_program_is_retried_when_memory_is_available(
    set_available_memory, sandbox, make_executor, job_tmpdir
):
    executor = make_executor(sandbox)

    async def run_scenario():
        task = await start_worker(executor, job_tmpdir, memory_mb=300)
        set_available_memory(50)
        await wait_until(lambda: not list_job_directories(job_tmpdir))
        queued_task = asyncio.create_task(executor.run_job(make_job("")))
        await asyncio.sleep(0.5)
        assert not (task.done() or queued_task.done() or list_job_directories(job_tmpdir))
        set_available_memory(6000)
        return await task, await queued_task

    result, queued_result = asyncio.run(run_scenario())
    assert result.files == {"result": b"10"} and result.reruns == ["the machine ran short of memory"]
    assert queued_result.is_successful


def test_persistent_memory_shortage_raises_an_error_with_a_hint(
    set_available_memory, make_executor, job_tmpdir, monkeypatch
):
    monkeypatch.setattr(memory_guard, "MEMORY_WAIT_TIMEOUT_SECONDS", 0.3)

    async def run_scenario():
        task = await start_worker(make_executor("none"), job_tmpdir, memory_mb=300)
        set_available_memory(50)
        await task

    with pytest.raises(TtmeError, match=r"needs more than 0\.\d GiB.*limits\.memory_mb"):
        asyncio.run(run_scenario())


def test_program_has_the_maximum_oom_score(run_code):
    assert run_code("print(open('/proc/self/oom_score_adj').read().strip())").stdout == "1000\n"


def test_launcher_has_no_secrets_and_jobs_share_no_state(sandbox, make_executor, monkeypatch):
    monkeypatch.setenv("TTME_API_KEY", "secret")
    executor = make_executor(sandbox, core_count=1)
    code = """
        import numpy, random
        print(hasattr(numpy, "is_modified"), numpy.random.random(), random.random())
        numpy.is_modified = True
    """
    first, second = (asyncio.run(executor.run_job(make_job(code))).stdout.split() for _ in range(2))
    assert first[0] == second[0] == "False" and first[1] != second[1] and first[2] != second[2]
    assert "secret" in os.environ.values()
    assert "secret" not in str(find_launcher_process().environ())
