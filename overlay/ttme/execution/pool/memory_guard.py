"""Admission and preemption of jobs by the machine's free memory. A shortage never counts as a program's failure.

A program starts when enough memory is free. If it grows during a shortage, it is stopped and retried later.
"""

import fcntl
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ttme.exceptions import TtmeError
from ttme.utils.files import MEBIBYTE

MEMINFO_PATH = Path("/proc/meminfo")
MEMORY_WAIT_TIMEOUT_SECONDS = 60.0  # applies while no other job in the pool is running
MIN_PREEMPT_BYTES = 128 * MEBIBYTE  # preempting a smaller program would free too little memory

_POLL_SECONDS = 0.1
_RESERVATION_TTL_SECONDS = 10  # an older reservation was left by a supervisor that has exited
_CGROUPS = {  # controllers in /proc/self/cgroup: (mount point, limit file, usage file, key prefix in memory.stat)
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def format_gibibytes(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


@dataclass(frozen=True)
class _Cgroup:
    """A memory limit that a container or a scheduler has set."""

    limit_bytes: int
    usage_path: Path
    stat_prefix: str

    def read_available_bytes(self) -> int:
        statistics = self.usage_path.with_name("memory.stat").read_text()
        cached = re.findall(rf"^{self.stat_prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
        return self.limit_bytes - int(self.usage_path.read_text()) + sum(map(int, cached))


@dataclass(frozen=True)
class MachineMemory:
    """The machine's total and available memory, within the limits of this process's cgroups."""

    meminfo_path: Path
    total_bytes: int
    cgroups: tuple[_Cgroup, ...]

    @classmethod
    def from_meminfo(cls, meminfo_path: Path = MEMINFO_PATH) -> Self:
        installed = _read_meminfo(meminfo_path, "MemTotal")
        cgroups = tuple(cgroup for cgroup in _list_process_cgroups() if cgroup.limit_bytes < installed)
        return cls(meminfo_path, min([installed, *(cgroup.limit_bytes for cgroup in cgroups)]), cgroups)

    @property
    def reserve_bytes(self) -> int:
        """The memory to keep free for other processes and for growth between two polls."""
        return min(max(self.total_bytes // 25, 256 * MEBIBYTE), 8192 * MEBIBYTE)

    def read_available_bytes(self) -> int:
        system_bytes = _read_meminfo(self.meminfo_path, "MemAvailable")
        return min([system_bytes, *(cgroup.read_available_bytes() for cgroup in self.cgroups)])


class MemoryGuard:
    """One job's memory reservation. Jobs coordinate through files in `pool_directory`."""

    def __init__(
        self, memory: MachineMemory, pool_directory: Path, core_id: int, limit_bytes: int, timeout_seconds: float
    ) -> None:
        self.peak_bytes = 0  # of the latest attempt
        self._memory = memory
        self._pool_directory = pool_directory
        self._reservation_path = pool_directory / f"claim{core_id}"
        self._limit_bytes = limit_bytes
        self._timeout_seconds = timeout_seconds
        self._required_bytes = 0  # a lower bound, measured in an earlier attempt
        self._reserved_bytes = 0
        self._resident_bytes = 0

    def wait_for_memory(self, max_job_seconds: float, check_stop_request: Callable[[], None]) -> None:
        """Wait for memory and reserve it. Jobs are admitted one at a time, so new ones cannot starve a waiting one."""
        target_bytes = min(2 * self._required_bytes, self._limit_bytes)
        with self._hold_admission_lock(check_stop_request):
            start_time = last_busy_time = time.monotonic()
            while (free_bytes := self._read_unreserved_bytes()) < target_bytes:
                now = time.monotonic()
                if any(self._pool_directory.glob("job*")) and now - start_time < max_job_seconds:
                    last_busy_time = now  # another job is running, and its exit will free memory
                elif free_bytes >= min(self._required_bytes * 1.1, self._limit_bytes) and free_bytes > 0:
                    break
                elif now - last_busy_time > self._timeout_seconds:
                    raise TtmeError(self._format_shortage_error())
                check_stop_request()
                time.sleep(_POLL_SECONDS)
            self.peak_bytes = self._resident_bytes = 0
            self._reserved_bytes = min(target_bytes, max(free_bytes, 0))
            self._write_reservation()

    def should_preempt(self, resident_bytes: int) -> bool:
        """Return whether to stop the program. Growing programs are preempted first, and retried programs last."""
        has_grown = resident_bytes > self._resident_bytes + MEBIBYTE
        self._resident_bytes = resident_bytes
        self.peak_bytes = max(self.peak_bytes, resident_bytes)
        self._write_reservation()
        reserve_bytes = self._memory.reserve_bytes
        min_free_bytes = reserve_bytes if has_grown and resident_bytes > self._reserved_bytes else reserve_bytes // 2
        return resident_bytes > MIN_PREEMPT_BYTES and self._memory.read_available_bytes() < min_free_bytes

    def record_shortage(self) -> None:
        self._required_bytes = max(self._required_bytes, self.peak_bytes, MIN_PREEMPT_BYTES)

    def release_reservation(self) -> None:
        if self._reserved_bytes:
            self._reserved_bytes = 0
            self._reservation_path.unlink(missing_ok=True)

    def _read_unreserved_bytes(self) -> int:
        reserved_by_jobs = 0
        for path in self._pool_directory.glob("claim*"):
            with suppress(OSError, ValueError):
                if time.time() - path.stat().st_mtime < _RESERVATION_TTL_SECONDS:
                    reserved_by_jobs += int(path.read_text())
        return self._memory.read_available_bytes() - reserved_by_jobs - self._memory.reserve_bytes

    def _write_reservation(self) -> None:
        """Publish the reserved bytes that are not yet resident, so that other jobs do not count them as free."""
        if self._reserved_bytes:
            with suppress(OSError):
                self._reservation_path.write_text(str(max(self._reserved_bytes - self._resident_bytes, 0)))

    @contextmanager
    def _hold_admission_lock(self, check_stop_request: Callable[[], None]) -> Iterator[None]:
        with (self._pool_directory / "admission.lock").open("a") as lock:
            delay_seconds = 0.001
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                check_stop_request()
                time.sleep(delay_seconds := min(2 * delay_seconds, _POLL_SECONDS))
            yield

    def _format_shortage_error(self) -> str:
        required = format_gibibytes(self._required_bytes)
        available = format_gibibytes(self._memory.read_available_bytes())
        problem = f"A program needs more than {required}" if self._required_bytes else "No program can start"
        return (
            f"{problem}, and this machine has {available} of {format_gibibytes(self._memory.total_bytes)} free. "
            "Free some memory, or move the run. Or lower limits.memory_mb, so that such a program counts as failed."
        )


def read_oom_kill_count() -> int:
    """Return the number of processes that the kernel's OOM killer has killed since boot."""
    with suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0


def raise_oom_score() -> None:
    """Make the OOM killer select this process, not TTME or the model server, if memory runs out between polls."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _read_meminfo(path: Path, field: str) -> int:
    return int(path.read_text().partition(f"{field}:")[2].split(maxsplit=1)[0]) * 1024


def _list_process_cgroups() -> Iterator[_Cgroup]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in _CGROUPS:
                continue
            mount, limit, usage, prefix = _CGROUPS[controllers]
            cgroup_path = Path(path.lstrip("/"))
            for directory in (Path(mount, part) for part in (cgroup_path, *cgroup_path.parents)):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield _Cgroup(int((directory / limit).read_text()), directory / usage, prefix)
