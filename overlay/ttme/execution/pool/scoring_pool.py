"""An executor's connections to its scoring workers, at most one for each core."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgpack

from ttme.execution.pool import job_directory, serialization
from ttme.execution.types import Job, JobResult

MAX_CONSECUTIVE_FAILURES = 3  # after which every job is left to a supervisor
REPLY_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class _Worker:
    """The executor's end of one scoring worker."""

    connection: socket.socket
    directory: Path
    bundle_version: tuple[str, int] | None  # the path and change time of the bundle that its sandbox has mounted


class ScoringPool:
    """Audited as "Scoring sandbox" (speed): under bubblewrap, each core reuses one sandbox for a task file's score().

    Each score still gets a new process and an empty directory, and no program ever runs there.
    """

    def __init__(self, directory: Path, start_worker: Callable[[], Awaitable[socket.socket]]) -> None:
        self._directory = directory
        self._start_worker = start_worker
        self._idle_workers: dict[int, _Worker] = {}  # by core
        self._failure_count = 0

    @property
    def is_enabled(self) -> bool:
        return self._failure_count < MAX_CONSECUTIVE_FAILURES

    async def try_job(self, job: Job, core_id: int) -> JobResult | None:
        """Return the result of `job` on the core that the caller holds, or None if it needs a supervisor."""
        bundle = job.bundle and job.bundle.directory
        bundle_version = (bundle, Path(bundle).stat().st_ctime_ns) if bundle else None
        worker = self._idle_workers.pop(core_id, None)
        try:
            if worker and worker.bundle_version != bundle_version:
                _close_worker(worker)
                worker = None
            if not worker:
                worker = await self._create_worker(bundle_version)
                await _send_message(worker.connection, msgpack.packb([str(worker.directory), bundle, core_id]))
            async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
                await _send_message(worker.connection, serialization.pack_job(job))
                length = int.from_bytes(await _receive_bytes(worker.connection, 8))
                result = serialization.unpack_outcome(await _receive_bytes(worker.connection, length))
        except (ConnectionError, TimeoutError):
            self._failure_count += 1
            return None
        else:
            self._idle_workers[core_id], worker, self._failure_count = worker, None, 0
            return result
        finally:
            if worker:
                _close_worker(worker)

    async def close(self) -> None:
        """Stop the idle workers, and wait until they have exited."""
        while self._idle_workers:
            _, worker = self._idle_workers.popitem()
            with suppress(OSError):
                worker.connection.shutdown(socket.SHUT_WR)
                await asyncio.wait_for(_receive_bytes(worker.connection, 1), REPLY_TIMEOUT_SECONDS)
            _close_worker(worker)

    async def _create_worker(self, bundle_version: tuple[str, int] | None) -> _Worker:
        job_directory.ensure_private_directory(self._directory.parent)
        self._directory.mkdir(exist_ok=True)
        directory = self._directory / f"scoring-{os.urandom(4).hex()}"
        job_directory.create_directory(directory, {})
        return _Worker(await self._start_worker(), directory, bundle_version)


def _close_worker(worker: _Worker) -> None:
    worker.connection.close()
    job_directory.remove_directory(worker.directory)


async def _send_message(connection: socket.socket, message: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, len(message).to_bytes(8) + message)


async def _receive_bytes(connection: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (chunk := await asyncio.get_running_loop().sock_recv(connection, length - len(data))):
            raise ConnectionResetError
        data += chunk
    return data
