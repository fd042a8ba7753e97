"""Runs programs on the nodes of a Ray cluster, each node through a LocalExecutor."""

import asyncio
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import msgpack

from ttme.exceptions import TtmeError
from ttme.execution.cluster.driver import HEARTBEAT_SECONDS, RayDriver
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.pool.queue import WaitQueue
from ttme.execution.pool.serialization import JobInterruptedError, pack_job, pack_outcome, unpack_job, unpack_outcome
from ttme.execution.sandbox import linux
from ttme.execution.types import Job, JobResult, Limits

_MAX_ATTEMPTS = 20  # far above the random failure rate: a job that is interrupted this often is crashing its nodes


class RayExecutor:
    """An executor that connects to Ray in the background. Use it from one event loop at a time."""

    def __init__(
        self,
        address: str,
        limits: Limits,
        sandbox: str,
        outage_seconds: float,
        python: str | None = None,
        sandbox_paths: Sequence[str] = (),
    ) -> None:
        self._driver = RayDriver(address, outage_seconds)
        self._node_settings = (astuple(limits), sandbox, python, list(sandbox_paths))
        # Jobs are queued here because Ray's queue has no priorities.
        self._queue = WaitQueue(get_poll_seconds=lambda: 0.1)
        self._active_job_count = 0

    @property
    def core_count(self) -> int:
        """The cluster's current CPU count, or 0 before its first heartbeat."""
        return self._driver.cpu_count

    async def run_job(self, job: Job, *, is_urgent: bool = False) -> JobResult:
        for attempt in range(_MAX_ATTEMPTS):
            await self._queue.acquire_resource(self._try_acquire_cpu, is_urgent or attempt > 0)
            try:
                request = msgpack.packb([*self._node_settings, pack_job(job)])
                return unpack_outcome(await self._driver.send_request(request))
            except JobInterruptedError as error:
                last_error = error
            finally:
                self._active_job_count -= 1
                self._queue.notify_waiter()
            await asyncio.sleep(attempt * HEARTBEAT_SECONDS)
        raise TtmeError(f"One program was interrupted {_MAX_ATTEMPTS} times on Ray. Last error: {last_error}")

    async def close(self) -> None:
        await self._driver.close()

    def _try_acquire_cpu(self) -> bool | None:
        self._driver.check_connection()
        if self._active_job_count >= self._driver.cpu_count:
            return None
        self._active_job_count += 1
        return True


def run_driver() -> None:
    """Run the driver process: submit requests to Ray, and report their outcomes and the cluster's CPU count."""
    linux.set_parent_death_signal()
    import ray

    address = sys.argv[1]
    connection = Connection(int(sys.argv[2]))
    sender = ThreadPoolExecutor(1)
    tasks: dict[int, Any] = {}

    def send_message(*message: object) -> Future[None]:
        return sender.submit(connection.send_bytes, msgpack.packb(message))

    def report_cpus() -> None:
        while True:
            with suppress(Exception):  # RayDriver treats missing heartbeats as an outage
                nodes = [node for node in ray.nodes() if node["Alive"]]
                send_message("cpus", sum(int(node["Resources"].get("CPU", 0)) for node in nodes))
            time.sleep(HEARTBEAT_SECONDS)

    def report_outcome(request_id: int, future: Future[bytes]) -> None:
        tasks.pop(request_id, None)
        try:
            outcome = future.result()
        except (ray.exceptions.RayTaskError, ray.exceptions.RaySystemError) as error:
            outcome = pack_outcome(TtmeError(f"A Ray node could not run TTME. Install it there: {error}"))
        except Exception as error:
            outcome = pack_outcome(JobInterruptedError(str(error)))
        send_message(request_id, outcome)

    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except Exception as error:
        send_message("refused", str(error)).result()
        os._exit(1)
    remote = ray.remote(num_cpus=1, max_retries=0)(_run_job_on_node).remote
    threading.Thread(target=report_cpus, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            request_id, request = msgpack.unpackb(connection.recv_bytes())
            if request is not None:
                task = tasks[request_id] = remote(request)
                task.future().add_done_callback(partial(report_outcome, request_id))
            elif (task := tasks.get(request_id)) is not None:
                ray.cancel(task, force=True)  # the worker dies, and the program's supervisor cleans up
    os._exit(0)


@cache
def _get_worker_executor(limits: Limits, sandbox: str, python: str | None, paths: tuple[str, ...]) -> LocalExecutor:
    return LocalExecutor(limits, sandbox, python=python, sandbox_paths=paths)


def _run_job_on_node(request: bytes) -> bytes:
    limits, sandbox, python, sandbox_paths, job = msgpack.unpackb(request)
    try:
        executor = _get_worker_executor(Limits(*limits), sandbox, python, tuple(sandbox_paths))
        return pack_outcome(asyncio.run(executor.run_job(unpack_job(job))))
    except TtmeError as error:
        error_type = JobInterruptedError if isinstance(error, JobInterruptedError) else TtmeError
        return pack_outcome(error_type(f"On Ray node {socket.gethostname()}: {error}"))
