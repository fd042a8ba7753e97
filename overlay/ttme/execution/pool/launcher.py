"""A small process that forks a supervisor for each core. TTME itself is too large to fork, and has threads."""

import fcntl
import gc
import json
import os
import resource
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ttme.exceptions import TtmeError
from ttme.execution.pool import interpreter_fork, job_directory, scoring_worker, serialization
from ttme.execution.pool.memory_guard import MachineMemory
from ttme.execution.pool.process_tree import ProcessTree
from ttme.execution.pool.program import SandboxConfig
from ttme.execution.pool.supervisor import Supervisor
from ttme.execution.sandbox import bubblewrap, environment, landlock, linux, syscalls
from ttme.execution.sandbox.interpreter import Interpreter
from ttme.execution.toolchains import build_toolchain_variables
from ttme.execution.types import Limits


class JobResources(NamedTuple):
    """A job's resources. The launcher holds them as well as the supervisor, so none is released before cleanup."""

    connection_fd: int
    core_lock_fd: int
    directory: Path

    def close(self) -> None:
        fcntl.flock(self.core_lock_fd, fcntl.LOCK_UN)
        os.close(self.core_lock_fd)
        os.close(self.connection_fd)


@dataclass
class SupervisorProcess:
    """The launcher's end of one supervisor."""

    pid: int
    core_id: int
    connection: socket.socket
    resources: JobResources | None = None  # of the job that it is running

    def try_job(self, resources: JobResources) -> bool:
        """Pass `resources` to the supervisor. Return False if it is busy or has exited."""
        if not self.resources:
            with suppress(ConnectionError):
                socket.send_fds(self.connection, [bytes(resources.directory)], resources[:2])
                self.resources = resources
        return self.resources is resources

    def release_resources(self) -> None:
        if self.resources:
            self.resources.close()
        self.resources = None


def main() -> None:
    settings = json.loads(sys.argv[1])
    launcher = Launcher(_prepare_process(settings), Path(settings["pool_directory"]))
    launcher.serve_requests(socket.socket(fileno=settings["request_fd"]), settings["parent_pid"])
    job_directory.remove_directory(Path(settings["bundle_cache_directory"]))


def _prepare_process(settings: dict[str, Any]) -> SandboxConfig:
    """Set up the state that every fork inherits, and return the configuration that `settings` describes."""
    sandbox = settings["sandbox"]
    abi = settings["landlock_abi"]
    syscall_filter = syscalls.SeccompFilter(sandbox, abi) if syscalls.IS_AVAILABLE else None
    python = settings["python"] and Interpreter(*settings["python"])
    variables = environment.build_base_variables(python)
    config = SandboxConfig(
        limits=Limits(**settings["limits"]),
        sandbox=sandbox,
        landlock_abi=abi,
        syscall_filter=syscall_filter,
        bwrap_path=settings["bwrap"],
        memory=MachineMemory.from_meminfo(Path(settings["meminfo"])),
        memory_timeout_seconds=settings["memory_timeout_seconds"],
        python=python,
        readable_paths=environment.list_readable_paths(python, settings["sandbox_paths"]),
    )
    variables |= build_toolchain_variables(settings["sandbox_paths"], variables["PATH"])
    os.environ.clear()
    os.environ.update(variables)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)  # a signal that the parent ignores would stay ignored
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.set_child_subreaper()
    interpreter_fork.preload_modules(should_emulate_shm=sandbox != "bubblewrap")
    # Both are cached here for every fork.
    landlock.build_path_rules(config.readable_paths)
    bubblewrap.build_readable_options(config.readable_paths)
    gc.freeze()
    return config


class Launcher:
    """Passes each job's descriptors to its core's supervisor, and cleans up after a supervisor that is killed."""

    def __init__(self, config: SandboxConfig, pool_directory: Path) -> None:
        self._config = config
        self._pool_directory = pool_directory
        self._supervisors: dict[int, SupervisorProcess] = {}  # by the descriptor of their socket
        self._poller = select.poll()

    def serve_requests(self, requests: socket.socket, parent_pid: int) -> None:
        """Serve `requests` until the parent process exits or closes that socket."""
        sigchld_fd = linux.open_signal_pipe(signal.SIGCHLD)
        self._poller.register(requests, select.POLLIN)
        self._poller.register(sigchld_fd, select.POLLIN)
        # The socket does not report the parent's exit while a fork of the parent holds it open.
        while os.getppid() == parent_pid:
            for descriptor, _ in self._poller.poll(250)[-1:]:  # handling one event may close another's descriptor
                if descriptor == sigchld_fd:
                    os.read(sigchld_fd, 65536)
                    self._reap_supervisors()
                elif descriptor in self._supervisors:
                    self._read_idle_message(self._supervisors[descriptor])
                elif not (request := socket.recv_fds(requests, 16, 2))[0]:
                    return
                elif request[0] == serialization.START_SCORING_WORKER:
                    _fork_scoring_worker(request[1][0], self._config)
                else:
                    self._start_job(int(request[0]), *request[1])

    def _start_job(self, core_id: int, connection_fd: int, core_lock_fd: int) -> None:
        directory = self._pool_directory / f"job{core_id}-{os.urandom(4).hex()}"
        resources = JobResources(connection_fd, core_lock_fd, directory)
        if any(other.core_id == core_id and other.try_job(resources) for other in self._supervisors.values()):
            return
        try:
            if self._fork_supervisor(core_id).try_job(resources):
                return
        except OSError as error:
            with suppress(OSError):
                failure = TtmeError(f"Could not start a process: {error.strerror}. See `ulimit -u`.")
                os.write(connection_fd, serialization.pack_outcome(failure))
        resources.close()

    def _fork_supervisor(self, core_id: int) -> SupervisorProcess:
        launcher_pid = os.getpid()
        connection, peer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with peer:
            if (pid := os.fork()) == 0:
                try:
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    linux.close_other_descriptors(peer.fileno())
                    Supervisor(launcher_pid, core_id, self._config).serve_requests(peer)
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        self._poller.register(connection, select.POLLIN)
        supervisor = self._supervisors[connection.fileno()] = SupervisorProcess(pid, core_id, connection)
        return supervisor

    def _read_idle_message(self, supervisor: SupervisorProcess) -> None:
        with suppress(ConnectionError):
            if supervisor.connection.recv(16):
                return supervisor.release_resources()
        return self._remove_supervisor(supervisor, os.waitpid(supervisor.pid, 0)[1])

    def _reap_supervisors(self) -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if supervisor := next((other for other in self._supervisors.values() if other.pid == child[0]), None):
                    self._remove_supervisor(supervisor, child[1])

    def _remove_supervisor(self, supervisor: SupervisorProcess, wait_status: int) -> None:
        self._poller.unregister(supervisor.connection)
        del self._supervisors[supervisor.connection.fileno()]
        supervisor.connection.close()
        if wait_status:  # it was killed, and its descendants were reparented to the launcher
            _kill_orphans([other.pid for other in self._supervisors.values()])
            if supervisor.resources:
                job_directory.remove_directory(supervisor.resources.directory)
        supervisor.release_resources()


def _fork_scoring_worker(connection_fd: int, config: SandboxConfig) -> None:
    """Start a worker. On any failure its connection closes, and the executor gives the job to a supervisor."""
    with suppress(OSError):
        if os.fork() == 0:
            try:
                os.dup2(1, 2)  # to /dev/null
                scoring_worker.serve_jobs(socket.socket(fileno=connection_fd), config)
            finally:
                os._exit(1)
    os.close(connection_fd)


def _kill_orphans(supervisor_pids: list[int]) -> None:
    orphans = ProcessTree(unrelated_pids=supervisor_pids)
    while descendants := orphans.list_descendants():
        orphans.kill_descendants()
        for process in descendants:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)
