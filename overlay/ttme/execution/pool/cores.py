"""Allocates one machine's cores among a user's TTME processes, with file locks that the kernel releases on exit."""

import fcntl
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ttme.exceptions import TtmeError, UsageError
from ttme.execution.pool.job_directory import ensure_private_directory
from ttme.execution.pool.queue import WaitQueue

_POLL_SECONDS = 0.02


class Core(NamedTuple):
    """A core that this process holds, and the descriptor of its lock."""

    id: int
    lock_fd: int  # the core stays locked until every copy of this descriptor is closed


def get_pool_directory() -> Path:
    """Return the user's pool directory. Its name includes the boot ID, since cluster nodes may share one TMPDIR."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return ensure_private_directory(Path(tempfile.gettempdir()).resolve() / f"ttme-{os.getuid()}-{boot_id}")


class CorePool:
    """Allocates one core to each job."""

    def __init__(self, core_count: int | None, directory: Path | None = None) -> None:
        if core_count is not None and core_count < 1:
            raise UsageError(f"The number of cores must be at least 1, not {core_count}.")
        self.core_ids = sorted(os.sched_getaffinity(0))[:core_count]
        self.directory = directory or get_pool_directory()
        self._queue = WaitQueue(lambda: _POLL_SECONDS if self._next_attempt_times else None)
        self._next_attempt_times = dict.fromkeys(self.core_ids, 0.0)  # excludes the cores that this pool holds
        self._lock_fds: dict[int, int] = {}
        self._demand_fd = self._open_lock_file("demand")  # each process with a queued job holds a shared lock on it
        self.is_closed = False

    async def acquire_core(self, is_urgent: bool) -> Core:
        """Wait for a free core and return it. The caller must close its `lock_fd` and call `release_core`."""
        try:
            return await self._queue.acquire_resource(self._try_acquire_core, is_urgent)
        finally:
            if not self._queue and not self.is_closed:
                fcntl.flock(self._demand_fd, fcntl.LOCK_UN)

    def release_core(self, core_id: int) -> None:
        if self.is_closed:
            return
        # This process would always reacquire the core first, so delay its next attempt if others are waiting.
        has_other_waiters = not _try_lock_file(self._demand_fd, fcntl.LOCK_EX)
        fcntl.flock(self._demand_fd, fcntl.LOCK_UN)
        self._next_attempt_times[core_id] = time.monotonic() + 3 * _POLL_SECONDS * has_other_waiters
        self._queue.notify_waiter()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            for descriptor in (self._demand_fd, *self._lock_fds.values()):
                os.close(descriptor)
            self._queue.notify_waiter()

    def _try_acquire_core(self) -> Core | None:
        if self.is_closed:
            raise TtmeError("The executor is closed.")
        now = time.monotonic()
        for core_id, attempt_time in self._next_attempt_times.items():
            if attempt_time <= now:
                if core_id not in self._lock_fds:
                    self._lock_fds[core_id] = self._open_lock_file(f"core{core_id}")
                if _try_lock_file(self._lock_fds[core_id], fcntl.LOCK_EX):
                    del self._next_attempt_times[core_id]
                    return Core(core_id, self._lock_fds.pop(core_id))
        _try_lock_file(self._demand_fd, fcntl.LOCK_SH)
        return None

    def _open_lock_file(self, name: str) -> int:
        return os.open(ensure_private_directory(self.directory) / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _try_lock_file(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
