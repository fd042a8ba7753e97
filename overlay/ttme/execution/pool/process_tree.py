"""Lists, measures and kills the descendants of this process, which must be a child subreaper."""

import os
import signal
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class ProcessInfo(NamedTuple):
    """Fields of /proc/PID/stat."""

    pid: int
    parent_pid: int
    group_id: int
    thread_count: int
    resident_bytes: int


def _read_process(pid: int) -> ProcessInfo | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123
            fields = file.read().rpartition(b")")[2].split()
        return ProcessInfo(pid, int(fields[1]), int(fields[2]), int(fields[17]), int(fields[21]) * _PAGE_BYTES)
    except (OSError, IndexError):
        return None


def _list_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208


def is_descendant(pid: int, ancestor_pid: int) -> bool:
    while process := _read_process(pid):
        if (pid := process.parent_pid) == ancestor_pid:
            return True
    return False


def has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return True
    return False


class ProcessTree:
    """This process's descendants. It caches unrelated PIDs, all of which psutil would read again at each poll."""

    def __init__(self, unrelated_pids: Collection[int] | None = None, spawner_pid: int | None = None) -> None:
        """Exclude `unrelated_pids` and their descendants. The default is every other process that exists now.

        The descendants of the child `spawner_pid` are included, but not that process itself.
        """
        self._root_pids = {os.getpid(), spawner_pid or os.getpid()}
        self._unrelated_pids = set(_list_pids() if unrelated_pids is None else unrelated_pids) - self._root_pids

    def list_descendants(self) -> list[ProcessInfo]:
        pids = _list_pids()
        self._unrelated_pids = self._unrelated_pids & pids | {0}
        processes = list(filter(None, map(_read_process, pids - self._unrelated_pids - self._root_pids)))
        descendants: list[ProcessInfo] = []
        parents = self._root_pids
        while children := [process for process in processes if process.parent_pid in parents]:
            descendants += children
            parents = {process.pid for process in children}
        self._unrelated_pids |= {process.pid for process in processes if process.parent_pid in self._unrelated_pids}
        return descendants

    def kill_descendants(self) -> bool:
        """Send SIGKILL to each descendant once. Return whether there were any."""
        descendants = self.list_descendants()
        # A signal to a group also reaches a child that is being forked.
        for group in {process.group_id for process in descendants} - {os.getpgrp(), 0, -1}:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        for process in descendants:
            with suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
        return bool(descendants)

    def terminate_descendants(self) -> None:
        """Kill and reap descendants until waitpid reports that no child remains."""
        with suppress(ChildProcessError):
            while True:
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
                if not self.kill_descendants():
                    self.clear_unrelated_pids()
                time.sleep(0.001)

    def clear_unrelated_pids(self) -> None:
        """Make the next scan read every process, because a descendant may have reused an unrelated process's PID."""
        self._unrelated_pids.clear()


def read_pss_bytes(process: ProcessInfo) -> int:
    """Return the proportional set size, which splits each shared page among its users. Slow for a large process."""
    import psutil  # whose memory would make every fork of the launcher slower

    try:
        return psutil.Process(process.pid).memory_full_info().pss
    except psutil.AccessDenied:
        return process.resident_bytes
    except psutil.Error:
        return 0


def sum_unlinked_file_bytes(processes: Iterable[ProcessInfo]) -> int:
    """Return the total size of the open files that have no directory entry, such as a `TemporaryFile`."""
    sizes = {}
    for process in processes:
        with suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    status = descriptor.stat()
                    if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                        sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
