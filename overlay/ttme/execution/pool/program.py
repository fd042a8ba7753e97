"""The core, limits, sandbox and interpreter of a job's process."""

import os
import resource
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ttme.execution.pool import interpreter_fork, memory_guard
from ttme.execution.sandbox import bubblewrap, linux, syscalls
from ttme.execution.sandbox.interpreter import Interpreter
from ttme.execution.types import Limits
from ttme.utils.files import MEBIBYTE

MAX_OPEN_FILES = 4096
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_HANDLED_SIGNALS = (*STOP_SIGNALS, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ)  # by a supervisor, or by Python


@dataclass(frozen=True)
class SandboxConfig:
    """The settings that all programs of one executor share."""

    limits: Limits
    sandbox: str
    landlock_abi: int
    syscall_filter: syscalls.SeccompFilter | None
    bwrap_path: str
    memory: memory_guard.MachineMemory
    memory_timeout_seconds: float  # the wait for memory that processes outside the pool use
    python: Interpreter | None  # None runs programs in a fork of the launcher
    readable_paths: tuple[Path, ...]

    def get_bundle_mount(self, bundle: Path) -> Path:
        return bubblewrap.BUNDLE_MOUNT if self.sandbox == "bubblewrap" else bundle

    def get_job_mount(self, directory: Path) -> Path:
        return bubblewrap.JOB_MOUNT if self.sandbox == "bubblewrap" else directory

    def create_sandbox(self, directory: Path, bundle: Path | None) -> bubblewrap.Sandbox:
        mounts = bubblewrap.Mounts(directory, self.readable_paths, bundle)
        filter_fd = self.syscall_filter.export_bpf() if self.syscall_filter else None
        return bubblewrap.create_sandbox(self.bwrap_path, mounts, filter_fd)

    def load_syscall_filter(self) -> list[int]:
        """Apply the seccomp filter to this process. Return a list with its listener descriptor, if it has one."""
        return self.syscall_filter.load_filter() if self.syscall_filter else []


def prepare_process(core_id: int, config: SandboxConfig, kept_fd: int) -> None:
    """Apply the core and limits that programs inherit from this process, and close all descriptors but `kept_fd`."""
    linux.set_parent_death_signal()
    linux.set_no_new_privileges()
    signal.set_wakeup_fd(-1)
    for number in _HANDLED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    linux.close_other_descriptors(kept_fd)
    os.sched_setaffinity(0, {core_id})
    _set_resource_limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
    _set_resource_limit(resource.RLIMIT_FSIZE, config.limits.disk_mb * MEBIBYTE)


def run_job_script(script: str, home: Path, variables: Mapping[str, str], config: SandboxConfig) -> NoReturn:
    """Run `script` with the job's `variables` added to the launcher's environment."""
    interpreter_fork.reset_interpreter_state(home, script, variables)
    if python := config.python:
        os.execve(python.executable, [python.executable, str(home / script)], os.environ)
    interpreter_fork.run_script(home / script)


def _set_resource_limit(resource_id: int, value: int) -> None:
    _, hard = resource.getrlimit(resource_id)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(resource_id, (value, value))
