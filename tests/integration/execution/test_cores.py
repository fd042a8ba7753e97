"""The job queue, and the allocation of cores among processes."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.integration.execution.jobs import (
    TIMEOUT_SECONDS,
    find_marked_processes,
    make_daemon_program,
    make_job,
    wait_until,
)
from ttme.execution.pool.cores import get_pool_directory

CLOCK_PROGRAM = "import time; print(time.monotonic())"
COMPETITOR_SCRIPT = """
import asyncio, json, sys
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.types import Job, Limits

async def main():
    executor = LocalExecutor(Limits(), "none", core_count=1)
    code = b"import time; start = time.monotonic(); time.sleep(0.03); print([start, time.monotonic()])"
    await executor.run_job(Job({"main.py": b""}, 60))
    print("ready", flush=True)
    sys.stdin.readline()
    results = await asyncio.gather(*(executor.run_job(Job({"main.py": code}, 60)) for _ in range(12)))
    print(json.dumps([json.loads(result.stdout) for result in results]))

asyncio.run(main())
"""


def test_urgent_jobs_run_first_and_queue_time_is_not_counted(make_executor, process_marker):
    executor = make_executor("none", core_count=1)

    async def run_scenario():
        blocking_task = asyncio.create_task(executor.run_job(make_job(make_daemon_program(process_marker))))
        await wait_until(lambda: find_marked_processes(process_marker))
        queued_tasks = [
            asyncio.create_task(executor.run_job(make_job(CLOCK_PROGRAM), is_urgent=is_urgent))
            for is_urgent in (False, False, True, True)
        ]
        cancelled_task = asyncio.create_task(executor.run_job(make_job(CLOCK_PROGRAM), is_urgent=True))
        await asyncio.sleep(0.2)
        cancelled_task.cancel()
        blocking_task.cancel()
        release_time = asyncio.get_running_loop().time()
        results = await asyncio.gather(*queued_tasks)
        assert sum(result.seconds for result in results) < asyncio.get_running_loop().time() - release_time
        return sorted(range(4), key=lambda index: float(results[index].stdout))

    with ThreadPoolExecutor(1) as thread_pool:
        assert thread_pool.submit(asyncio.run, run_scenario()).result() == [2, 3, 0, 1]


def test_concurrent_programs_get_different_cores(make_executor, job_tmpdir):
    executor = make_executor("none", core_count=2)
    code = f"""
        import os, time
        open(f"{job_tmpdir}/core{{min(os.sched_getaffinity(0))}}", "x")
        while sum(name.startswith("core") for name in os.listdir("{job_tmpdir}")) < {executor.core_count}:
            time.sleep(0.01)
    """

    async def run_concurrently():
        return await asyncio.gather(*(executor.run_job(make_job(code)) for _ in range(executor.core_count)))

    assert executor.core_count == min(2, len(os.sched_getaffinity(0)))
    assert all(result.is_successful for result in asyncio.run(run_concurrently()))


def test_two_processes_alternate_on_one_core():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", COMPETITOR_SCRIPT]
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == "ready\n"
        for process in (first, second):
            print(file=process.stdin, flush=True)
        first_intervals, second_intervals = (
            json.loads(process.communicate(timeout=TIMEOUT_SECONDS)[0]) for process in (first, second)
        )
    intervals = sorted(first_intervals + second_intervals)
    assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(intervals))
    assert min(first_intervals) < max(second_intervals), "the second process starved the first"
    assert min(second_intervals) < max(first_intervals), "the first process starved the second"


def test_stale_job_directory_is_removed_when_its_core_is_reused(make_executor):
    stale_directory = get_pool_directory() / f"job{min(os.sched_getaffinity(0))}-old"
    stale_directory.mkdir()
    assert asyncio.run(make_executor("none").run_job(make_job(""))).is_successful
    assert not stale_directory.exists()
