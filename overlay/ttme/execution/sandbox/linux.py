"""Linux process controls: prctl, capabilities, resource limits, signals and descriptors."""

import ctypes
import os
import resource
import signal
import struct
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SYS_PIDFD_OPEN = 434  # on every architecture
_M_MMAP_THRESHOLD = -3
_CAPABILITY_VERSION_3 = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(function_name: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, function_name)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function_name}: {os.strerror(ctypes.get_errno())}")
    return result


def set_child_subreaper() -> None:
    """Make orphaned descendants children of this process instead of init, so that all remain traceable."""
    call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_parent_death_signal() -> None:
    call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def set_no_new_privileges() -> None:
    """Set no_new_privs, which Landlock and seccomp require. It also stops root regaining capabilities at exec."""
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_capabilities() -> None:
    call_libc("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def raise_open_file_limit() -> None:
    """Raise the soft limit to the hard limit. The usual 1,024 is too low for a lock and a socket on 512 cores."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def set_mmap_threshold() -> None:
    """Allocate large buffers with mmap. glibc otherwise retains them per thread, which doubles a search's memory."""
    call_libc("mallopt", _M_MMAP_THRESHOLD, 256 * 1024)


def open_signal_pipe(*signal_numbers: int) -> int:
    """Return a descriptor that receives one byte for each of `signal_numbers`, instead of its default action."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in signal_numbers:
        signal.signal(number, lambda *_: None)
    return reader


def open_process_descriptor(pid: int) -> int:
    """Return a descriptor that becomes readable when `pid` exits. Portable builds of Python lack os.pidfd_open."""
    return call_libc("syscall", _SYS_PIDFD_OPEN, pid, 0)


def close_other_descriptors(*excluded_fds: int) -> None:
    """Close every descriptor except `excluded_fds`, stdin, stdout and stderr."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        if descriptor > 2 and descriptor not in excluded_fds:
            with suppress(OSError):
                os.close(descriptor)
