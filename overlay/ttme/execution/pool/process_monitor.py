"""Monitors one running program until it exits, exceeds a limit or is interrupted."""

import os
import re
import select
import signal
import socket
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from ttme.execution.pool.job_directory import exceeds_size
from ttme.execution.pool.memory_guard import MemoryGuard
from ttme.execution.pool.process_tree import (
    ProcessInfo,
    ProcessTree,
    is_descendant,
    read_pss_bytes,
    sum_unlinked_file_bytes,
)
from ttme.execution.pool.program import SandboxConfig
from ttme.execution.pool.spawner import ProgramStreams, Spawner
from ttme.execution.sandbox import bubblewrap, syscalls
from ttme.execution.types import ExitReason, InterruptReason, Limits
from ttme.utils.files import MEBIBYTE

_TAIL_BYTES = 64 * 1024
_BUNDLE_PATH_PATTERN = re.compile(rb"/ttme-task/|(?<![^\s\"'])/[^\s\"']{0,200}/bundle-cache-\w{8}/\w+/")
# Limit checks are spaced so that they use about this fraction of a core.
_POLL_CPU_FRACTION = 0.007
_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 1.0
# A stall longer than both this fraction of the timeout and this many seconds counts as a suspension.
_STALL_FRACTION = 0.02
_STALL_SECONDS = 0.5


class TailBuffer:
    """The end of an output stream, without the job and bundle directory paths, which differ between runs."""

    def __init__(self, directory: Path) -> None:
        self.total_bytes = 0
        self._path = bytes(directory)
        self._data = bytearray()

    def append_chunk(self, chunk: bytes) -> None:
        self.total_bytes += len(chunk)
        self._data += chunk
        if len(self._data) > 4 * _TAIL_BYTES:
            self._data = self._data.replace(self._path + b"/", b"")[-2 * _TAIL_BYTES :]

    def get_text(self) -> str:
        data = self._data.replace(self._path + b"/", b"").replace(self._path, b".")
        data = bytearray(_BUNDLE_PATH_PATTERN.sub(b"", data))
        return data[-_TAIL_BYTES:].decode(errors="replace")


class ProcessMonitor:
    """Reads a program's output and polls its resource usage."""

    def __init__(
        self,
        streams: ProgramStreams,
        spawner: Spawner,
        tree: ProcessTree,
        directory: Path,
        config: SandboxConfig,
        guard: MemoryGuard,
    ) -> None:
        self.stdout = TailBuffer(config.get_job_mount(directory))
        self.stderr = TailBuffer(config.get_job_mount(directory))
        self.elapsed_seconds: float | None = None  # stays None if the program never started
        self._status_socket = streams.status_socket
        self._spawner = spawner
        self._tree = tree
        self._directory = directory
        self._limits = config.limits
        self._memory_guard = guard
        self._helper_count = bubblewrap.HELPER_PROCESS_COUNT if config.sandbox == "bubblewrap" else 0
        self._buffers_by_fd = {streams.stdout_fd: self.stdout, streams.stderr_fd: self.stderr}
        self._start_time: float | None = None
        self._wait_status: int | None = None
        self._check_seconds = 0.0
        self._listener_fds: list[int] = []
        self._poller = select.poll()
        for descriptor in (*self._buffers_by_fd, self._status_socket.fileno()):
            self._poller.register(descriptor, select.POLLIN)

    @property
    def exit_code(self) -> int:
        return -signal.SIGKILL.value if self._wait_status is None else os.waitstatus_to_exitcode(self._wait_status)

    @property
    def is_over_output_limit(self) -> bool:
        return self.stdout.total_bytes + self.stderr.total_bytes > self._limits.output_mb * MEBIBYTE

    def wait_for_exit(
        self, timeout_seconds: float, wakeup_fds: Collection[int], check_stop_request: Callable[[], None]
    ) -> ExitReason | InterruptReason:
        """Return the exit reason once no process remains. Run `check_stop_request` if `wakeup_fds` are readable."""
        wakeup_fds = (*wakeup_fds, self._spawner.connection.fileno())
        for descriptor in wakeup_fds:
            self._poller.register(descriptor, select.POLLIN)
        launch_time = now = _read_boot_clock()
        deadline = launch_time + bubblewrap.STARTUP_TIMEOUT_SECONDS
        next_check_time = launch_time + _MIN_POLL_SECONDS
        reason: ExitReason | InterruptReason | None = None
        while reason is None:
            wakeup_time = min(deadline, next_check_time)
            expected_time = max(wakeup_time, now + self._check_seconds)
            events = self._poller.poll(1000 * max(0.0, wakeup_time - _read_boot_clock()))
            now = _read_boot_clock()
            if now >= next_check_time or any(descriptor in wakeup_fds for descriptor, _ in events):
                check_stop_request()
                self._spawner.check_alive()
                self._wait_status = self._spawner.wait_status
            self._handle_events(events, wakeup_fds)
            if self._start_time is not None:
                deadline = self._start_time + timeout_seconds
            if now - expected_time > max(_STALL_SECONDS, _STALL_FRACTION * timeout_seconds):
                reason = "suspended"
            elif self._wait_status is not None:
                reason = "exited"
            elif self.is_over_output_limit:
                reason = "output"
            elif now >= deadline:
                reason = "timeout"
            elif now >= next_check_time:
                reason = self._check_limits()
                interval = max(self._check_seconds / _POLL_CPU_FRACTION, _MIN_POLL_SECONDS)
                next_check_time = now + min(interval, _MAX_POLL_SECONDS)
        self._spawner.terminate_job(self._tree)
        while events := [event for event in self._poller.poll(0) if event[0] not in wakeup_fds]:
            self._handle_events(events, wakeup_fds)
        for descriptor in (*self._buffers_by_fd, self._status_socket.detach(), *self._listener_fds):
            os.close(descriptor)
        if self._start_time is not None:
            self.elapsed_seconds = max(now - self._start_time, 0.0)
        return reason

    def _handle_events(self, events: list[tuple[int, int]], wakeup_fds: Collection[int]) -> None:
        for descriptor, event in events:
            if descriptor in wakeup_fds:
                continue
            if not event & select.POLLIN:
                self._poller.unregister(descriptor)
            elif descriptor in self._buffers_by_fd:
                self._buffers_by_fd[descriptor].append_chunk(os.read(descriptor, _TAIL_BYTES))
            elif descriptor == self._status_socket.fileno():
                self._read_status_message()
            else:
                is_job_process = partial(is_descendant, ancestor_pid=self._spawner.pid)
                syscalls.handle_notification(descriptor, is_job_process, self._directory)

    def _read_status_message(self) -> None:
        try:
            message, listeners, _, _ = socket.recv_fds(self._status_socket, 16, 1)
        except ConnectionResetError:  # the program's process never read its request
            message, listeners = b"", []
        if listeners:
            self._listener_fds += listeners
            self._poller.register(listeners[0], select.POLLIN)
        else:
            self._poller.unregister(self._status_socket)
        if message == b"started":
            self._start_time = _read_boot_clock()

    def _check_limits(self) -> ExitReason | InterruptReason | None:
        start_cpu_time = time.process_time()
        processes = self._tree.list_descendants()
        resident_bytes = sum_resident_bytes(processes)
        exceeded = find_exceeded_limit(processes, resident_bytes, self._helper_count, self._directory, self._limits)
        should_preempt = self._memory_guard.should_preempt(resident_bytes)
        self._check_seconds = time.process_time() - start_cpu_time
        return exceeded or ("low_memory" if should_preempt else None)


def _read_boot_clock() -> float:
    """Return CLOCK_BOOTTIME, which, unlike the monotonic clock, advances while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


_THREADS_PER_PROCESS = 16
_PSS_THRESHOLD_BYTES = 48 * MEBIBYTE
# An allocation, write or thread that the kernel rejects never appears in sampled usage. Match the last line of stderr.
_STDERR_PATTERNS: dict[ExitReason, re.Pattern[str]] = {
    "memory": re.compile(r"^[\w.]*MemoryError\b|\[Errno 12\]|std::bad_alloc|[Mm]emory allocation .*failed"),
    "disk": re.compile(r"^OSError: \[Errno 27\]"),
    "processes": re.compile(r"^RuntimeError: can't start new thread"),
}


def sum_resident_bytes(processes: list[ProcessInfo]) -> int:
    """Return the resident memory of `processes`. Reserved memory is excluded, and shared pages count once."""
    rss_sizes = sorted(process.resident_bytes for process in processes)
    # PSS is slow to measure, and differs significantly only if more than one process is large.
    return sum(rss_sizes) if sum(rss_sizes[:-1]) < _PSS_THRESHOLD_BYTES else sum(map(read_pss_bytes, processes))


def find_exceeded_limit(
    processes: list[ProcessInfo], resident_bytes: int, helper_count: int, directory: Path, limits: Limits
) -> ExitReason | None:
    """Return the exceeded limit, or None. `helper_count` of the `processes` belong to the sandbox and do not count."""
    if len(processes) - helper_count > limits.processes:
        return "processes"
    if sum(process.thread_count for process in processes) - helper_count > limits.processes * _THREADS_PER_PROCESS:
        return "processes"
    if resident_bytes > limits.memory_mb * MEBIBYTE:
        return "memory"
    if exceeds_size(directory, limits.disk_mb * MEBIBYTE - sum_unlinked_file_bytes(processes)):
        return "disk"
    return None


def find_exceeded_limit_after_exit(
    exit_code: int, stderr: str, peak_bytes: int, directory: Path, limits: Limits
) -> ExitReason | None:
    """Return a limit that was exceeded between two polls, or None. `peak_bytes` is the largest process's peak."""
    if peak_bytes > limits.memory_mb * MEBIBYTE:
        return "memory"
    if exceeds_size(directory, limits.disk_mb * MEBIBYTE):
        return "disk"
    last_line = stderr.rstrip().rpartition("\n")[2][:1000]
    return next((reason for reason, regex in _STDERR_PATTERNS.items() if exit_code and regex.search(last_line)), None)
