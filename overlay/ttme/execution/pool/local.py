"""Runs programs on this machine, each on a dedicated core."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from ttme.exceptions import TtmeError
from ttme.execution.paper_environment import resolve_interpreter
from ttme.execution.pool import memory_guard, serialization
from ttme.execution.pool.cores import Core, CorePool
from ttme.execution.pool.job_directory import BundleCache
from ttme.execution.pool.scoring_pool import ScoringPool
from ttme.execution.sandbox import environment, landlock, linux
from ttme.execution.sandbox.selection import select_sandbox
from ttme.execution.sandbox_paths import check_sandbox_paths
from ttme.execution.types import Job, JobResult, Limits
from ttme.utils.files import MEBIBYTE


class LocalExecutor:
    """An executor for this machine. Create it in any thread, and use it from one event loop at a time."""

    def __init__(
        self,
        limits: Limits,
        sandbox: str,
        core_count: int | None = None,
        pool_directory: Path | None = None,
        python: str | None = None,
        sandbox_paths: Sequence[str] = (),
    ) -> None:
        """Start the launcher. With a separate `pool_directory`, jobs do not queue behind the user's other runs."""
        self.sandbox = select_sandbox(sandbox)
        check_sandbox_paths(sandbox_paths)
        self._sandbox_paths = list(sandbox_paths)
        self._limits = limits
        self._python = resolve_interpreter(python)
        self._connections: dict[asyncio.Task[bytearray], socket.socket] = {}
        linux.raise_open_file_limit()
        try:
            self._core_pool = CorePool(core_count, pool_directory)
            self._bundle_cache = BundleCache(self._core_pool.directory / f"bundle-cache-{os.urandom(4).hex()}")
            self._start_launcher()
        except OSError as error:
            raise TtmeError(f"Could not prepare to run programs: {error}.") from None
        self._scoring_pool = ScoringPool(
            self._bundle_cache.directory, partial(self._connect_to_new_process, serialization.START_SCORING_WORKER)
        )
        self.core_count = len(self._core_pool.core_ids)

    async def run_job(self, job: Job, *, is_urgent: bool = False) -> JobResult:
        result = await self._run_attempt(job, is_urgent)
        if self._bundle_cache.is_bundle_missing(job):
            retry_result = await self._run_attempt(job, is_urgent=True)
            return replace(retry_result, reruns=[*result.reruns, "its files were removed"])
        return result

    async def _run_attempt(self, job: Job, is_urgent: bool) -> JobResult:
        try:
            job = self._bundle_cache.stage_bundle(job)
            core = await self._core_pool.acquire_core(is_urgent)
            try:
                can_reuse_sandbox = job.is_trusted and self.sandbox == "bubblewrap" and self._scoring_pool.is_enabled
                if can_reuse_sandbox and (result := await self._scoring_pool.try_job(job, core.id)):
                    self._core_pool.release_core(core.id)
                    return result
                connection = await self._connect_to_new_process(b"%d" % core.id, core.lock_fd)
            except BaseException:
                self._core_pool.release_core(core.id)
                raise
            finally:
                os.close(core.lock_fd)
            task = asyncio.create_task(self._send_job(connection, job))
            self._connections[task] = connection
            task.add_done_callback(lambda _: self._release_resources(task, core))
            try:
                return serialization.unpack_outcome(await asyncio.shield(task))
            except asyncio.CancelledError:
                await self._stop_jobs([task])
                raise
        except OSError as error:
            raise TtmeError(f"Could not run a program: {error}.") from None

    async def close(self) -> None:
        """Stop the running jobs and the launcher. Running and queued jobs raise TtmeError."""
        self._core_pool.close()
        await self._stop_jobs(list(self._connections))
        await self._scoring_pool.close()
        self._request_socket.close()
        self._launcher.kill()
        while self._launcher.poll() is None:
            await asyncio.sleep(0.002)
        self._bundle_cache.remove_bundles()

    def _start_launcher(self) -> None:
        self._request_socket, launcher_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._request_socket.setblocking(False)
        settings = {
            "parent_pid": os.getpid(),
            "request_fd": launcher_socket.fileno(),
            "pool_directory": str(self._core_pool.directory),
            "bundle_cache_directory": str(self._bundle_cache.directory),
            "python": self._python,
            "sandbox_paths": self._sandbox_paths,
            "limits": asdict(self._limits),
            "sandbox": self.sandbox,
            "landlock_abi": landlock.get_abi_version(),
            "bwrap": shutil.which("bwrap") or "",
            "meminfo": str(memory_guard.MEMINFO_PATH),
            "memory_timeout_seconds": memory_guard.MEMORY_WAIT_TIMEOUT_SECONDS,
        }
        with launcher_socket:
            self._launcher = subprocess.Popen(
                environment.build_python_command("ttme.execution.pool.launcher", "main", json.dumps(settings)),
                env=environment.build_base_variables(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[launcher_socket.fileno()],
                start_new_session=True,  # so that it can clean up after this process group is killed
            )

    async def _connect_to_new_process(self, request: bytes, *descriptors: int) -> socket.socket:
        """Have the launcher fork the process for `request` and pass it `descriptors`. Return its connection."""
        if self._core_pool.is_closed:
            raise TtmeError("The executor is closed.")
        if self._launcher.poll() is not None:
            self._request_socket.close()
            self._start_launcher()
        connection, peer = socket.socketpair()
        with peer:
            while True:
                with suppress(BlockingIOError):
                    socket.send_fds(self._request_socket, [request], [peer.fileno(), *descriptors])
                    connection.setblocking(False)
                    return connection
                await asyncio.sleep(0.01)

    @staticmethod
    async def _send_job(connection: socket.socket, job: Job) -> bytearray:
        """Send `job` and return the reply, which ends after the job's processes and directory have been removed."""
        loop = asyncio.get_running_loop()
        request = serialization.pack_job(job)
        reply = bytearray()
        with suppress(ConnectionError):
            await loop.sock_sendall(connection, len(request).to_bytes(8) + request)
        del request  # hundreds of programs may run at once, for a long time
        with suppress(ConnectionError):
            while chunk := await loop.sock_recv(connection, MEBIBYTE // 4):
                reply += chunk
        return reply

    def _release_resources(self, task: asyncio.Task[bytearray], core: Core) -> None:
        self._connections.pop(task).close()
        self._core_pool.release_core(core.id)

    async def _stop_jobs(self, tasks: list[asyncio.Task[bytearray]]) -> None:
        if running := [task for task in tasks if task in self._connections]:
            for task in running:
                with suppress(OSError):
                    self._connections[task].shutdown(socket.SHUT_WR)
            await asyncio.wait(running)
