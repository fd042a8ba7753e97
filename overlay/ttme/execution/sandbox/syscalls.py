"""The seccomp filter for system calls that namespaces and Landlock do not restrict, and its notification handler."""

import ctypes
import errno
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttme.execution.sandbox import landlock, linux

try:
    import pyseccomp as seccomp
except (RuntimeError, OSError):  # the system has no libseccomp
    seccomp = None

IS_AVAILABLE = seccomp is not None

_KERNEL_SERVICE_SYSCALLS = "add_key keyctl request_key bpf perf_event_open io_uring_setup unshare setns syslog"
_METADATA_SYSCALLS = (
    "chown fchown lchown fchownat utime utimes futimesat utimensat "
    "setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat file_setattr"
)
_CHMOD_MODE_INDEXES = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2}
_SCHEDULING_SYSCALLS = "setpriority ioprio_set sched_setscheduler sched_setparam sched_setattr"
_IPC_SYSCALLS = (
    "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink "
    "inotify_add_watch fanotify_mark"
)
_SIGNAL_SYSCALLS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
# Older libseccomp versions lack these names. System calls this recent have the same number on every architecture.
_SYSCALL_NUMBERS = {"openat2": 437, "fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}
_CLONE_NEWUSER = 0x10000000
_F_SETOWN_EX = 15
_FIOSETOWN = 0x8901
_SIOCSPGRP = 0x8902
_NOTIFY_RECEIVE = 0xC0502100
_NOTIFY_SEND = 0xC0182101
_NOTIFY_CONTINUE = 1
_SET_MODE_FILTER = 1
_NEW_LISTENER = 8
_SUCCESS = 0  # as an errno: the call succeeds with no effect, so a program that does not depend on it continues


class SeccompFilter:
    """The compiled seccomp rules for one sandbox type and Landlock ABI version."""

    def __init__(self, sandbox: str, landlock_abi: int, *, should_emulate_chmod: bool = True) -> None:
        self._rules = seccomp.SyscallFilter(seccomp.ALLOW)
        self._should_intercept_signals = sandbox == "landlock" and landlock_abi < landlock.SIGNALS_ABI
        self._is_listener_required = self._should_intercept_signals
        # Used if WSL or a container already has a seccomp listener, since a process can have only one.
        self._fallback: SeccompFilter | None = None
        self._add_errno_rules(_SUCCESS, "sched_setaffinity")
        if sandbox != "none":
            self._add_errno_rules(errno.EPERM, _KERNEL_SERVICE_SYSCALLS)
            self._add_errno_rules(errno.EPERM, "clone", _match_argument(0, _CLONE_NEWUSER, _CLONE_NEWUSER))
            self._add_errno_rules(errno.ENOSYS, "clone3")  # seccomp cannot read its flags; libc falls back to clone
        if sandbox == "landlock" or (sandbox == "bubblewrap" and os.getuid() == 0):  # root owns /dev/null
            self._add_errno_rules(_SUCCESS, _METADATA_SYSCALLS)
            for name, index in _CHMOD_MODE_INDEXES.items():
                action = seccomp.NOTIFY if should_emulate_chmod else seccomp.ERRNO(_SUCCESS)
                sets_executable = _match_argument(index, stat.S_IXUSR, stat.S_IXUSR)
                self._rules.add_rule(action, _SYSCALL_NUMBERS.get(name, name), sets_executable)
                self._add_errno_rules(_SUCCESS, name, _match_argument(index, 0, stat.S_IXUSR))
            if should_emulate_chmod and not self._is_listener_required:
                self._is_listener_required = True
                self._fallback = SeccompFilter(sandbox, landlock_abi, should_emulate_chmod=False)
        if sandbox == "landlock":
            self._add_landlock_rules(landlock_abi)
        with os.fdopen(_create_memory_file(), "w+b") as file:
            self._rules.export_bpf(file)
            file.seek(0)
            self._bpf_program = file.read()

    def _add_landlock_rules(self, abi: int) -> None:
        self._add_errno_rules(_SUCCESS, _SCHEDULING_SYSCALLS)
        self._add_errno_rules(errno.EPERM, _IPC_SYSCALLS)
        self._add_errno_rules(errno.EPERM, "prlimit64", seccomp.Arg(0, seccomp.NE, 0))
        for family in b"fX":  # file system ioctls, such as those of chattr
            self._add_errno_rules(errno.ENOTTY, "ioctl", _match_argument(1, family << 8, 0xFF00))
        if abi >= landlock.UNIX_SOCKETS_ABI:
            self._add_errno_rules(errno.EACCES, "socket socketpair", seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
        else:
            self._add_errno_rules(errno.EACCES, "socket")
            for socket_type in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # these can send to any address
                self._add_errno_rules(errno.EACCES, "socketpair", _match_argument(1, socket_type, 0xF))
        if abi < landlock.TRUNCATE_ABI:
            self._add_errno_rules(errno.EACCES, "truncate")
            self._add_errno_rules(errno.ENOSYS, "openat2")
            for name, flags_index in (("open", 1), ("openat", 2)):
                for mode in (os.O_RDONLY, os.O_ACCMODE):  # neither requires write access
                    truncates = _match_argument(flags_index, os.O_TRUNC | mode, os.O_TRUNC | os.O_ACCMODE)
                    self._add_errno_rules(errno.EACCES, name, truncates)
        if self._should_intercept_signals:
            for name in _SIGNAL_SYSCALLS.split():
                self._rules.add_rule(seccomp.NOTIFY, name)
            self._add_errno_rules(errno.ENOSYS, "pidfd_send_signal")
            for request in (fcntl.F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP):  # these set the target of SIGIO
                self._add_errno_rules(errno.EPERM, "fcntl ioctl", _match_argument(1, request))

    def _add_errno_rules(self, error_code: int, syscall_names: str, *conditions: Any) -> None:
        for name in syscall_names.split():
            self._rules.add_rule(seccomp.ERRNO(error_code), _SYSCALL_NUMBERS.get(name, name), *conditions)

    def load_filter(self) -> list[int]:
        """Apply the filter to this process. Return a list with the listener descriptor, if one is required."""
        # pyseccomp's load() recompiles the filter and does not return the descriptor for `handle_notification`.
        code = ctypes.create_string_buffer(self._bpf_program)
        program = struct.pack("HP", len(self._bpf_program) // 8, ctypes.addressof(code))
        flags = _NEW_LISTENER if self._is_listener_required else 0
        syscall_number = seccomp.resolve_syscall(seccomp.Arch.NATIVE, "seccomp")
        try:
            listener = linux.call_libc("syscall", syscall_number, _SET_MODE_FILTER, flags, program)
        except OSError:
            if not self._fallback:
                raise
            return self._fallback.load_filter()
        return [listener] if flags else []

    def export_bpf(self) -> int:
        """Return an inheritable descriptor of a file that contains the compiled filter."""
        descriptor = _create_memory_file()
        os.pwrite(descriptor, (self._fallback or self)._bpf_program, 0)
        return descriptor


def _create_memory_file() -> int:
    """Return an inheritable descriptor. conda-forge's Python lacks os.memfd_create."""
    return linux.call_libc("memfd_create", b"filter", 0)


def _match_argument(index: int, value: int, mask: int = 0xFFFFFFFF) -> Any:
    return seccomp.Arg(index, seccomp.MASKED_EQ, mask, value)


def handle_notification(listener: int, is_job_process: Callable[[int], bool], job_directory: Path) -> None:
    """Respond to one pending chmod or signal call. Allow a signal only to a process or group of the job."""
    request = bytearray(80)
    with suppress(FileNotFoundError, InterruptedError):  # the calling process has exited
        fcntl.ioctl(listener, _NOTIFY_RECEIVE, request)
        request_id, syscall_number, argument = struct.unpack_from("Q8xi12xQ", request)
        if syscall_number in {seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) for name in _SIGNAL_SYSCALLS.split()}:
            target = abs((argument + 2**31) % 2**32 - 2**31)
            error, flags = (0, _NOTIFY_CONTINUE) if target == 0 or is_job_process(target) else (-errno.ESRCH, 0)
        else:
            _make_files_executable(job_directory)
            error, flags = 0, 0
        fcntl.ioctl(listener, _NOTIFY_SEND, struct.pack("QqiI", request_id, 0, error, flags))


def _make_files_executable(job_directory: Path) -> None:
    """Emulate chmod u+x for every regular file of the job, so that no path from the program is ever resolved."""
    with suppress(OSError, RecursionError):
        for _, _, names, directory_fd in os.fwalk(job_directory):
            for name in names:
                with suppress(OSError):
                    descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory_fd)
                    try:
                        if stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
                            Path(f"/proc/self/fd/{descriptor}").chmod(mode & 0o777 | stat.S_IXUSR)
                    finally:
                        os.close(descriptor)
