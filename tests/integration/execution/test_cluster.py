import asyncio

import pytest

from tests.integration.execution.jobs import (
    find_marked_processes,
    list_job_directories,
    make_daemon_program,
    make_job,
    wait_until,
)
from tests.support.ray_cluster import isolate_test, start_ray_cluster
from ttme.exceptions import TtmeError
from ttme.execution.cluster.executor import RayExecutor
from ttme.execution.types import Limits


@isolate_test
def test_unreachable_head_raises_an_error():
    executor = RayExecutor("127.0.0.1:6379", Limits(), "auto", outage_seconds=0.3)
    with pytest.raises(TtmeError, match="head does not answer"):
        asyncio.run(executor.run_job(make_job("")))


@pytest.mark.parametrize("sandbox", ["landlock"], indirect=True)
@isolate_test
def test_jobs_survive_node_failures_until_no_node_remains(sandbox, process_marker, tmp_path):
    def list_busy_nodes():
        return [index for index, directory in enumerate(cluster.node_directories) if list_job_directories(directory)]

    def list_start_markers(index):
        return list(cluster.node_directories[index].glob("ttme-*/job*/started"))

    async def run_scenario():
        (tmp_path / "table").write_text("42")
        executor = RayExecutor(cluster.address, Limits(), "auto", 5, sandbox_paths=[str(tmp_path / "table")])
        assert (await executor.run_job(make_job(f"print(open({str(tmp_path / 'table')!r}).read())"))).stdout == "42\n"
        (tmp_path / "private").touch()
        denied_result = await executor.run_job(make_job(f"open({str(tmp_path / 'private')!r})"))
        assert denied_result.exit_code == 1 and "private" in denied_result.stderr
        await wait_until(lambda: executor.core_count == 2)

        cancelled_task = asyncio.create_task(executor.run_job(make_job(make_daemon_program(process_marker))))
        await wait_until(lambda: find_marked_processes(process_marker))
        cancelled_task.cancel()
        await wait_until(lambda: not find_marked_processes(process_marker) and not list_busy_nodes())

        code = """
            import os, time
            open("started", "w").close()
            while not os.path.exists("resume"):
                time.sleep(0.02)
            open("result", "w").write("x" * 500_000)
        """
        task = asyncio.create_task(executor.run_job(make_job(code, output_patterns=("result",))))
        (killed_node,) = await wait_until(lambda: [index for index in (0, 1) if list_start_markers(index)])
        cluster.kill_node(killed_node)
        (start_marker,) = await wait_until(lambda: list_start_markers(1 - killed_node))
        start_marker.with_name("resume").touch()
        result = await task
        assert result.is_successful and result.files == {"result": b"x" * 500_000}

        closed_executor = RayExecutor(cluster.address, Limits(), "auto", outage_seconds=60)
        stopped_task = asyncio.create_task(closed_executor.run_job(make_job(make_daemon_program(process_marker))))
        await wait_until(lambda: find_marked_processes(process_marker))
        await closed_executor.close()
        with pytest.raises(TtmeError, match="closed"):
            await stopped_task
        await wait_until(lambda: not find_marked_processes(process_marker) and list_busy_nodes() == [killed_node])

        cluster.kill_node(1 - killed_node)
        with pytest.raises(TtmeError, match="no node has a CPU"):
            await executor.run_job(make_job(""))

        cluster.kill_node("head")  # Ray then terminates its driver, which must not be this process
        with pytest.raises(TtmeError, match="cannot run programs"):
            await executor.run_job(make_job(""))
        await executor.close()

    with start_ray_cluster() as cluster:
        asyncio.run(run_scenario())
