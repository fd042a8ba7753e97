"""The bubblewrap sandbox: empty namespaces with a short list of read-only bind mounts.

bwrap creates the namespaces for an idle `cat`, and the program joins them, as with nsenter. If bwrap started the
program itself, every job would have to start a new interpreter.
"""

import fcntl
import json
import os
import select
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ttme.execution.sandbox import linux
from ttme.execution.sandbox.environment import TEMP_DIRECTORY

JOB_MOUNT = Path("/ttme-job")  # the job directory's path in the sandbox
BUNDLE_MOUNT = Path("/ttme-task")
HELPER_PROCESS_COUNT = 3  # bwrap, its init process and cat
STARTUP_TIMEOUT_SECONDS = 120.0  # generous: 512 processes may be loading from one network disk

_NAMESPACES = ("cgroup", "ipc", "uts", "net", "pid", "mnt", "user")
_READY_MARKER = b"\0"
_NS_GET_USERNS = 0xB701  # an ioctl request


class Mounts(NamedTuple):
    """The host paths that are mounted in a sandbox."""

    job_directory: Path
    readable_paths: tuple[Path, ...]
    bundle_directory: Path | None = None


class Sandbox(NamedTuple):
    """A running bwrap, which is a child of this process."""

    bwrap_pid: int
    init_pid: int
    keep_alive_fd: int  # the sandbox ends when this is closed


class SandboxStartError(Exception):
    """bwrap could not create a sandbox. The message is empty if it was killed."""


def create_sandbox(bwrap_path: str, mounts: Mounts, filter_fd: int | None = None) -> Sandbox:
    """Start a sandbox. `filter_fd`, which this closes, has the compiled BPF filter for bwrap's helper processes."""
    try:
        return _start_bwrap(bwrap_path, _build_options(mounts, filter_fd))
    finally:
        if filter_fd is not None:
            os.close(filter_fd)


def terminate_sandbox(sandbox: Sandbox) -> None:
    """Kill every process in `sandbox`, and return when none remains. This process must be a child subreaper."""
    for pid in (sandbox.bwrap_pid, sandbox.init_pid):  # once bwrap has exited, its init process is a child
        with suppress(ChildProcessError):
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def enter_user_namespace(bwrap_path: str, readable_paths: tuple[Path, ...]) -> None:
    """Move this process to a new user namespace, so that it may fork into the PID namespaces of its sandboxes.

    bwrap creates the namespace, because AppArmor may allow no other program to.
    """
    sandbox = _start_bwrap(bwrap_path, ["--unshare-user-try", *build_readable_options(readable_paths)])
    join_namespaces(sandbox.init_pid, ["user"])
    os.close(sandbox.keep_alive_fd)
    os.waitpid(sandbox.bwrap_pid, 0)


def enter_sandbox(sandbox: Sandbox) -> None:
    """Fork, and return only in the child, inside `sandbox`. The parent waits and exits with the child's status."""
    join_namespaces(sandbox.init_pid)
    linux.drop_capabilities()
    if child_pid := os.fork():  # only a child is in the new PID namespace
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) % 256)
    os.close(sandbox.keep_alive_fd)
    os.setsid()


def _start_bwrap(bwrap_path: str, options: list[str]) -> Sandbox:
    cat_input, keep_alive_fd = os.pipe()
    output_reader, output_writer = os.pipe()
    info_reader, info_writer = os.pipe()
    os.set_inheritable(info_writer, True)
    command = [bwrap_path, "--info-fd", str(info_writer), *options, "--", "cat"]
    streams = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((cat_input, 0), (output_writer, 1), (output_writer, 2))]
    os.write(keep_alive_fd, _READY_MARKER)
    try:
        try:
            pid = os.posix_spawn(bwrap_path, command, {"PATH": os.environ["PATH"]}, file_actions=streams)
        finally:
            for descriptor in (cat_input, output_writer, info_writer):
                os.close(descriptor)
        _wait_until_ready(output_reader)
        return Sandbox(pid, json.loads(os.read(info_reader, 65536))["child-pid"], keep_alive_fd)
    except OSError as error:
        os.close(keep_alive_fd)
        raise SandboxStartError(error) from None
    finally:
        os.close(output_reader)
        os.close(info_reader)


def _wait_until_ready(output_fd: int) -> None:
    """Wait for cat's echo, which follows the last mount. Raise OSError with bwrap's output if it exits instead."""
    poller = select.poll()
    poller.register(output_fd, select.POLLIN)
    output = b""
    while not output.endswith(_READY_MARKER):
        if not poller.poll(1000 * STARTUP_TIMEOUT_SECONDS):
            raise OSError(f"bwrap was not ready after {STARTUP_TIMEOUT_SECONDS:g} s")
        if not (chunk := os.read(output_fd, 65536)):
            raise OSError(output.decode(errors="replace").strip())
        output += chunk


def _build_options(mounts: Mounts, filter_fd: int | None) -> list[str]:
    temp_directory = mounts.job_directory / TEMP_DIRECTORY
    options: list[object] = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    options += ["--proc", "/proc", "--dev", "/dev", "--bind", mounts.job_directory, JOB_MOUNT, "--chdir", JOB_MOUNT]
    options += ["--bind", temp_directory, "/tmp", "--bind", temp_directory, "/dev/shm"]
    options += build_readable_options(mounts.readable_paths)
    if mounts.bundle_directory:
        options += ["--ro-bind", mounts.bundle_directory, BUNDLE_MOUNT]
    # If bwrap's tmpfs mounts were writable, they could store data that counts toward no limit.
    options += ["--remount-ro", "/dev", "--remount-ro", "/proc", "--remount-ro", "/"]
    if filter_fd is not None:
        options += ["--seccomp", filter_fd]
    return [str(option) for option in options]


@cache
def build_readable_options(readable_paths: tuple[Path, ...]) -> list[str]:
    """Return the options that expose `readable_paths`, which include the target of each link among them.

    A link stays a link. That costs less than a mount, and Python finds its prefix through the one to its executable.
    """
    options = []
    for path in readable_paths:
        target = path.resolve()
        options += ["--ro-bind" if target == path else "--symlink", str(target), str(path)]
    return options


def join_namespaces(pid: int, names: Sequence[str] = _NAMESPACES) -> None:
    """Join the namespaces `names` of `pid`, except those that this process is already in."""
    target_fds = [(name, os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY)) for name in names]
    if mount_fd := dict(target_fds).get("mnt"):
        # Without root, bwrap nests two user namespaces, and setns needs the outer one.
        target_fds.insert(0, ("user", fcntl.ioctl(mount_fd, _NS_GET_USERNS)))
    current_inodes = {name: os.stat(f"/proc/self/ns/{name}").st_ino for name in names}  # noqa: PTH116 (speed)
    for name, descriptor in target_fds:
        if current_inodes[name] != (inode := os.fstat(descriptor).st_ino):
            linux.call_libc("setns", descriptor, 0)
            current_inodes[name] = inode
        os.close(descriptor)
