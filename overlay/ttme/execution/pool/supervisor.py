"""The per-core process that runs each job, retries it after an interruption, and cleans up even if TTME is killed."""

import fcntl
import os
import resource
import select
import signal
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ttme.exceptions import TtmeError
from ttme.execution.pool import job_directory, program
from ttme.execution.pool.memory_guard import MIN_PREEMPT_BYTES, MemoryGuard, read_oom_kill_count
from ttme.execution.pool.process_monitor import ProcessMonitor, find_exceeded_limit_after_exit
from ttme.execution.pool.process_tree import ProcessTree
from ttme.execution.pool.serialization import JobInterruptedError, pack_outcome, unpack_job
from ttme.execution.pool.spawner import Spawner
from ttme.execution.sandbox import bubblewrap, linux
from ttme.execution.types import ExitReason, Job, JobResult, RetryReason
from ttme.utils.files import MEBIBYTE

_SIGNAL_DELAY_SECONDS = 0.5  # a scheduler's signal may reach the supervisor this long after it reaches the program
_MAX_ATTEMPTS = 30
_MAX_RESULT_BYTES = 64 * MEBIBYTE
_RETRY_MESSAGES: dict[RetryReason, str] = {  # stored in the run's events
    "suspended": "the machine, or the run, was suspended",
    "low_memory": "the machine ran short of memory",
    "directory_removed": "its folder was removed",
    "files_removed": "its files were removed",
    "killed": "it was killed by a signal",
}
# A program can cause these itself. An external cause would not recur, so the second occurrence is the job's result.
_RETRY_ONCE_REASONS = ("files_removed", "killed")


class Supervisor:
    """Audited as "Executor" (score): each program runs in a sandbox, on one core, with one BLAS thread and no network.

    Its timeout excludes the time spent in the queue. It is retried after an external interruption: a suspended
    machine, a removed job directory, a signal or a memory shortage.
    """

    def __init__(self, launcher_pid: int, core_id: int, config: program.SandboxConfig) -> None:
        self._launcher_pid = launcher_pid
        self._core_id = core_id
        self._config = config
        self._signal_fd = linux.open_signal_pipe(*program.STOP_SIGNALS)
        linux.set_child_subreaper()

    def serve_requests(self, launcher: socket.socket) -> None:
        """Run each job that `launcher` passes, until it closes or this process is no longer reusable."""
        poller = select.poll()
        poller.register(launcher, select.POLLIN)
        poller.register(self._signal_fd, select.POLLIN)
        while dict(poller.poll()).keys() == {launcher.fileno()} and (request := socket.recv_fds(launcher, 4096, 2))[0]:
            self._directory = Path(os.fsdecode(request[0]))
            connection_fd, core_lock_fd = request[1]
            for descriptor in request[1]:
                os.set_inheritable(descriptor, False)
            with socket.socket(fileno=connection_fd) as self._connection:
                is_reusable = self._serve_request()
            fcntl.flock(core_lock_fd, fcntl.LOCK_UN)
            os.close(core_lock_fd)
            if not is_reusable:
                break
            poller.register(self._spawner.connection, select.POLLIN)
            with suppress(ConnectionError):
                launcher.send(b"idle")
        ProcessTree(unrelated_pids=()).terminate_descendants()

    @cached_property
    def _spawner(self) -> Spawner:
        if self._config.sandbox == "bubblewrap":
            bubblewrap.enter_user_namespace(self._config.bwrap_path, self._config.readable_paths)
        return Spawner(self._core_id, self._config)

    def _serve_request(self) -> bool:
        """Read a job from the executor's connection, run it and send its outcome. Return whether another may follow."""
        outcome: JobResult | TtmeError
        try:
            self._spawner.check_alive()  # which forks it before the first job is read
            with self._connection.makefile("rb") as stream:
                job = unpack_job(stream.read(int.from_bytes(stream.read(8))))
            outcome = self._run_job(job)
        except bubblewrap.SandboxStartError as error:
            outcome = self._build_start_error(str(error) or "bwrap was killed", was_killed=not str(error))
        except TtmeError as error:
            outcome = error
        except Exception as error:
            outcome = TtmeError(f"Could not run a program in {self._directory.parent}: {error}.")
        with suppress(OSError):
            self._connection.sendall(pack_outcome(outcome))
        if isinstance(outcome, TtmeError):
            return False
        # The kernel never resets a peak, and bwrap inherits this process's, so it would count against the next job.
        own_peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return max(own_peak_bytes, self._read_peak_bytes()) <= self._config.limits.memory_mb * MEBIBYTE

    def _run_job(self, job: Job) -> JobResult:
        config = self._config
        max_bytes = config.limits.memory_mb * MEBIBYTE
        pool_directory = self._directory.parent
        # The holder of a core owns its job directories. One remains only if a whole process tree was killed.
        for stale_directory in pool_directory.glob(f"job{self._core_id}-*"):
            job_directory.remove_directory(stale_directory)
        guard = MemoryGuard(config.memory, pool_directory, self._core_id, max_bytes, config.memory_timeout_seconds)
        retries: list[RetryReason] = []
        while len(retries) < _MAX_ATTEMPTS:
            outcome = self._run_attempt(job, guard, [reason for reason in _RETRY_ONCE_REASONS if reason in retries])
            if isinstance(outcome, JobResult):
                return replace(outcome, reruns=[_RETRY_MESSAGES[reason] for reason in retries])
            retries.append(outcome)
            if outcome == "low_memory":
                guard.record_shortage()
            if outcome == "killed":
                time.sleep(_SIGNAL_DELAY_SECONDS)
        last_cause = _RETRY_MESSAGES[retries[-1]]
        raise TtmeError(f"One program was interrupted {_MAX_ATTEMPTS} times. The last time, {last_cause}.")

    def _run_attempt(self, job: Job, guard: MemoryGuard, non_retryable: Collection[str]) -> JobResult | RetryReason:
        self._check_stop_request()
        tree = ProcessTree(spawner_pid=self._spawner.pid)
        try:
            job_directory.ensure_private_directory(self._directory.parent)
            guard.wait_for_memory(job.timeout_seconds + _SIGNAL_DELAY_SECONDS, self._check_stop_request)
            oom_kill_count = read_oom_kill_count()
            job_directory.create_directory(self._directory, job.files)
            if bundle := Path(job.bundle.directory) if job.bundle else None:
                job_directory.link_bundle(self._directory, bundle, self._config.get_bundle_mount(bundle))
            sandbox = self._create_sandbox(bundle) if self._config.sandbox == "bubblewrap" else None
            streams = self._spawner.start_program(job, self._directory, sandbox)
            monitor = ProcessMonitor(streams, self._spawner, tree, self._directory, self._config, guard)
            wakeup_fds = (self._signal_fd, self._connection.fileno())
            reason = monitor.wait_for_exit(job.timeout_seconds, wakeup_fds, self._check_stop_request)
            self._check_stop_request()
            if reason == "suspended" or reason == "low_memory":
                return reason
            has_failed = reason != "memory" and monitor.exit_code != 0
            if has_failed and guard.peak_bytes > MIN_PREEMPT_BYTES and read_oom_kill_count() > oom_kill_count:
                return "low_memory"
            if job_directory.has_missing_files(self._directory, job.files) and "files_removed" not in non_retryable:
                may_be_program_fault = self._directory.exists() or self._config.sandbox == "none"
                return "files_removed" if may_be_program_fault else "directory_removed"
            was_killed = reason == "exited" and -monitor.exit_code in {signal.SIGKILL, *program.STOP_SIGNALS}
            if was_killed and monitor.elapsed_seconds is not None and "killed" not in non_retryable:
                return "killed"
            return self._build_result(job, monitor, reason)
        except FileNotFoundError:
            return "directory_removed"
        except bubblewrap.SandboxStartError:
            if job_directory.has_missing_files(self._directory, job.files):
                return "directory_removed"
            raise
        finally:
            self._spawner.terminate_job(tree)
            guard.release_reservation()
            job_directory.remove_directory(self._directory)

    def _create_sandbox(self, bundle: Path | None) -> bubblewrap.Sandbox:
        core_ids = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {self._core_id})  # which bwrap's processes inherit
        try:
            return self._config.create_sandbox(self._directory, bundle)
        finally:
            os.sched_setaffinity(0, core_ids)

    def _read_peak_bytes(self) -> int:
        """Return the largest resident size of any reaped process. Under bubblewrap, orphans count through bwrap."""
        return max(self._spawner.peak_bytes, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)

    def _build_start_error(self, cause: str, *, was_killed: bool) -> TtmeError:
        error_type = JobInterruptedError if was_killed else TtmeError
        return error_type(f"The sandbox ({self._config.sandbox}) did not start a program: {cause}")

    def _build_result(self, job: Job, monitor: ProcessMonitor, exit_reason: ExitReason) -> JobResult:
        limits = self._config.limits
        stderr, exit_code = monitor.stderr.get_text(), monitor.exit_code
        if monitor.elapsed_seconds is None:
            status = f"exit code {exit_code}" if exit_reason == "exited" else f"its {exit_reason} limit was reached"
            cause = stderr.strip()[-1000:] or status
            raise self._build_start_error(cause, was_killed=exit_reason == "exited" and exit_code < 0)
        if exit_reason == "exited":
            peak_bytes = self._read_peak_bytes()
            exceeded_limit = find_exceeded_limit_after_exit(exit_code, stderr, peak_bytes, self._directory, limits)
            exit_reason = exceeded_limit or exit_reason
        files = None
        if exit_reason != "disk":
            # ENOSPC or EDQUOT below the disk limit is the machine's failure, not the program's.
            is_disk_full = "No space left on device" in stderr or "Disk quota exceeded" in stderr
            required_bytes = limits.disk_mb * MEBIBYTE if is_disk_full else 64 * 1024
            job_directory.check_free_disk_space(self._directory.parent, required_bytes)
            max_bytes = min(limits.output_mb * MEBIBYTE, _MAX_RESULT_BYTES)
            files = job_directory.collect_files(self._directory, job.output_patterns, max_bytes)
        if exit_reason == "exited" and (files is None or monitor.is_over_output_limit):
            exit_reason = "output"
        stdout = monitor.stdout.get_text()
        return JobResult(exit_reason, exit_code, monitor.elapsed_seconds, stdout, stderr, files or {})

    def _check_stop_request(self) -> None:
        with suppress(BlockingIOError):
            for number in program.STOP_SIGNALS.intersection(os.read(self._signal_fd, 65536)):
                raise JobInterruptedError(f"A program was stopped from outside, by {signal.Signals(number).name}.")
        if os.getppid() != self._launcher_pid:
            raise JobInterruptedError("A program was stopped, because the process that launched it was killed.")
        with suppress(BlockingIOError):
            self._connection.recv(1, socket.MSG_DONTWAIT)  # the executor shuts down the socket to cancel
            raise JobInterruptedError("A program was stopped, because its executor was closed.")
