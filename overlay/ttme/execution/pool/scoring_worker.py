"""A long-lived bubblewrap sandbox that forks a new process for each trusted job, which saves starting a sandbox.

It answers only if the job ends quickly and normally. Otherwise it exits, which kills every process in its sandbox,
and the executor runs the job again under a supervisor. Limits and failures are therefore handled in one place.
"""

import os
import select
import socket
import time
from pathlib import Path

import msgpack

from ttme.execution.pool import job_directory, memory_guard, program
from ttme.execution.pool.process_tree import has_children
from ttme.execution.pool.serialization import pack_outcome, unpack_job
from ttme.execution.sandbox import bubblewrap, environment, linux
from ttme.execution.types import Job, JobResult
from ttme.utils.files import MEBIBYTE

TIMEOUT_SECONDS = 0.25  # too short to use much memory. For a slower job, a new sandbox adds little
MAX_OUTPUT_BYTES = 64 * 1024  # of each stream, and of the result files together


def serve_jobs(connection: socket.socket, config: program.SandboxConfig) -> None:
    """Enter a sandbox as the first message on `connection` specifies, then run each later message as a job."""
    directory, bundle, core_id = msgpack.unpackb(_receive_message(connection))
    os.setsid()
    connection.set_inheritable(False)
    program.prepare_process(core_id, config, connection.fileno())
    memory_guard.raise_oom_score()
    bubblewrap.enter_sandbox(config.create_sandbox(Path(directory), bundle and Path(bundle)))
    listeners = config.load_syscall_filter()
    linux.set_child_subreaper()
    # These include the mount points of any readable paths under /tmp.
    initial_paths = {entry.path for entry in job_directory.list_entries(bubblewrap.JOB_MOUNT)}
    while (message := _receive_message(connection)) and (result := _run_job(unpack_job(message), config, listeners)):
        reply = pack_outcome(result)
        connection.sendall(len(reply).to_bytes(8) + reply)
        job_directory.remove_entries(bubblewrap.JOB_MOUNT, initial_paths)


def _receive_message(connection: socket.socket) -> bytes:
    length = int.from_bytes(connection.recv(8, socket.MSG_WAITALL))
    return connection.recv(length, socket.MSG_WAITALL) if length else b""


def _run_job(job: Job, config: program.SandboxConfig, listeners: list[int]) -> JobResult | None:
    """Return the result of `job`, or None unless it exits with 0 within the limits and leaves no process."""
    home, limits = bubblewrap.JOB_MOUNT, config.limits
    job_directory.write_job_files(home, job.files)
    if job.bundle:
        job_directory.link_bundle(home, bubblewrap.BUNDLE_MOUNT, bubblewrap.BUNDLE_MOUNT)
    variables = environment.build_job_variables(home, job.env)
    (stdout_reader, stdout_writer), (stderr_reader, stderr_writer) = os.pipe(), os.pipe()
    start_time = time.monotonic()
    if (pid := os.fork()) == 0:
        os.dup2(stdout_writer, 1)
        os.dup2(stderr_writer, 2)
        os.closerange(3, program.MAX_OPEN_FILES)
        os.setsid()
        program.run_job_script(job.script, home, variables, config)
    os.close(stdout_writer)
    os.close(stderr_writer)
    # A job that fills a pipe blocks and times out. One that makes an intercepted system call wakes a listener.
    pid_fd = linux.open_process_descriptor(pid)
    if select.select([pid_fd, *listeners], [], [], min(TIMEOUT_SECONDS, job.timeout_seconds))[0] != [pid_fd]:
        return None
    _, status, usage = os.wait4(pid, 0)
    seconds = time.monotonic() - start_time
    if status or has_children() or usage.ru_maxrss * 1024 > limits.memory_mb * MEBIBYTE:
        return None
    stdout, stderr = (
        os.read(reader, MAX_OUTPUT_BYTES).decode(errors="replace") for reader in (stdout_reader, stderr_reader)
    )
    for descriptor in (pid_fd, stdout_reader, stderr_reader):
        os.close(descriptor)
    if job_directory.exceeds_size(home, limits.disk_mb * MEBIBYTE) or job_directory.has_missing_files(home, job.files):
        return None
    files = job_directory.collect_files(home, job.output_patterns, MAX_OUTPUT_BYTES)
    return None if files is None else JobResult("exited", 0, seconds, stdout, stderr, files)
