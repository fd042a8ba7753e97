"""The process that forks one core's programs. It never reads a job, so no program inherits another's data."""

import os
import resource
import select
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgpack

from ttme.execution.pool import memory_guard, program
from ttme.execution.pool.process_tree import ProcessTree, has_children
from ttme.execution.pool.serialization import JobInterruptedError
from ttme.execution.sandbox import bubblewrap, environment, landlock, linux, startup
from ttme.execution.types import Job

_REPORT = struct.Struct("iq?")  # the program's wait status, the peak resident bytes, and whether no process remains
_START_FAILURE_EXIT_CODE = 127
_MAX_REQUEST_BYTES = 256 * 1024  # above what a socket can send as one message


class ProgramStreams(NamedTuple):
    """The descriptors that the monitor of a running program reads."""

    stdout_fd: int
    stderr_fd: int
    status_socket: socket.socket  # receives the seccomp listener descriptor, if there is one, then b"started"


class Spawner:
    """A supervisor's end of its spawner. Create it before reading any job."""

    def __init__(self, core_id: int, config: program.SandboxConfig) -> None:
        self.wait_status: int | None = None  # of the latest program, once it has exited
        self.peak_bytes = 0  # the largest resident size of any process that the spawner has reaped
        self.is_alive = True
        self._is_idle = True
        self._sandbox: bubblewrap.Sandbox | None = None
        self.connection, peer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with peer:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _serve_requests(peer, core_id, config)
                finally:
                    os._exit(1)
        self._poller = select.poll()
        self._poller.register(self.connection, select.POLLIN)

    def start_program(self, job: Job, directory: Path, sandbox: bubblewrap.Sandbox | None) -> ProgramStreams:
        """Start `job` in `directory` and in `sandbox`, which `terminate_job` ends."""
        self._sandbox, init_pid = sandbox, sandbox.init_pid if sandbox else 0
        (stdout_reader, stdout_writer), (stderr_reader, stderr_writer) = os.pipe(), os.pipe()
        status_socket, peer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Only the fork reads this message.
        status_socket.send(msgpack.packb([job.script, job.env, str(directory), job.bundle and job.bundle.directory]))
        self.wait_status, self._is_idle = None, False
        with peer, suppress(ConnectionError):  # `read_reports` detects a killed spawner
            socket.send_fds(self.connection, [b"%d" % init_pid], [stdout_writer, stderr_writer, peer.fileno()])
        os.close(stdout_writer)
        os.close(stderr_writer)
        return ProgramStreams(stdout_reader, stderr_reader, status_socket)

    def read_reports(self) -> None:
        """Update the attributes from the reports that have arrived, without blocking."""
        while self.is_alive and self._poller.poll(0):
            try:
                self.wait_status, self.peak_bytes, self._is_idle = _REPORT.unpack(self.connection.recv(_REPORT.size))
            except (ConnectionError, struct.error):
                self.is_alive = False

    def check_alive(self) -> None:
        self.read_reports()
        if not self.is_alive:
            raise JobInterruptedError("A program was stopped, because its parent process was killed.")

    def terminate_job(self, tree: ProcessTree) -> None:
        """Kill the job's processes, which are in `tree`, and return when all have been reaped."""
        self.read_reports()
        # A scan can miss a process that keeps forking, but the spawner's report of no children cannot.
        while self.is_alive and not self._is_idle:
            if not tree.kill_descendants():
                tree.clear_unrelated_pids()
            self._poller.poll(1)
            self.read_reports()
        if self._sandbox:
            os.close(self._sandbox.keep_alive_fd)
        if not self.is_alive:  # its descendants have been reparented to this process
            ProcessTree(unrelated_pids=()).terminate_descendants()
        elif self._sandbox:
            bubblewrap.terminate_sandbox(self._sandbox)
        self._sandbox = None


def _serve_requests(connection: socket.socket, core_id: int, config: program.SandboxConfig) -> None:
    program.prepare_process(core_id, config, connection.fileno())
    linux.set_child_subreaper()

    def send_report(wait_status: int, is_idle: bool) -> None:
        peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        connection.send(_REPORT.pack(wait_status, peak_bytes, is_idle))

    while (request := socket.recv_fds(connection, 16, 3))[0]:
        wait_status = _run_program(int(request[0]), request[1], config)
        if has_children():
            send_report(wait_status, is_idle=False)
            with suppress(ChildProcessError):
                while True:
                    os.wait()
        send_report(wait_status, is_idle=True)


def _run_program(init_pid: int, descriptors: list[int], config: program.SandboxConfig) -> int:
    """Fork a program, reap any orphans until it exits, and return its wait status."""
    stdout_fd, stderr_fd, status_fd = descriptors
    try:
        if init_pid:
            bubblewrap.join_namespaces(init_pid, ["pid"])  # which applies only to children
        if (pid := os.fork()) == 0:
            try:
                os.dup2(stdout_fd, 1)
                os.dup2(stderr_fd, 2)
                _exec_program(init_pid, socket.socket(fileno=status_fd), config)
            except BaseException as error:
                os.write(2, str(error).encode(errors="replace"))
            finally:
                os._exit(_START_FAILURE_EXIT_CODE)
    except OSError as error:
        os.write(stderr_fd, str(error).encode(errors="replace"))
        return _START_FAILURE_EXIT_CODE << 8
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    while (child := os.wait())[0] != pid:
        pass
    return child[1]


def _exec_program(init_pid: int, status_socket: socket.socket, config: program.SandboxConfig) -> NoReturn:
    script, overrides, directory, bundle = msgpack.unpackb(status_socket.recv(_MAX_REQUEST_BYTES))
    directory = Path(directory)
    home = config.get_job_mount(directory)
    variables = environment.build_job_variables(home, overrides)
    os.setsid()
    linux.set_parent_death_signal()
    linux.close_other_descriptors(status_socket.fileno())
    memory_guard.raise_oom_score()
    if init_pid:
        bubblewrap.join_namespaces(init_pid)
    else:
        variables[startup.SHARED_MEMORY_VARIABLE] = str(directory / environment.TEMP_DIRECTORY)
    if config.sandbox != "none":
        linux.drop_capabilities()
    if config.sandbox == "landlock":
        landlock.restrict_process(directory, config.readable_paths, bundle and Path(bundle), config.landlock_abi)
    if listeners := config.load_syscall_filter():
        socket.send_fds(status_socket, [b"listener"], listeners)
        os.close(listeners[0])
    # Sent before any program code runs, so that a program cannot imitate a sandbox start-up failure.
    status_socket.send(b"started")
    status_socket.close()
    program.run_job_script(script, home, variables, config)
