"""The Landlock sandbox. Its three system calls are made directly: the bindings lack the newer rights."""

import os
import struct
from functools import cache
from pathlib import Path

from ttme.execution.sandbox import linux

# The first Landlock ABI version that restricts each operation. On older kernels the seccomp filter restricts it.
TRUNCATE_ABI = 3
SIGNALS_ABI = 6
UNIX_SOCKETS_ABI = 9

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_EXECUTE = 1
_WRITE_FILE = 2
_READ_FILE = 4
_READ_DIR = 8
_RIGHT_COUNTS_BY_ABI = {1: 13, 2: 14, TRUNCATE_ABI: 15, 5: 16, UNIX_SOCKETS_ABI: 17}
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3
# Not all of /proc, which shows other processes' command lines.
_KERNEL_FILES = (
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/dev/random", "/dev/urandom"),
    # joblib reads these to count CPUs.
    *("/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    try:
        return linux.call_libc("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


@cache
def build_path_rules(readable_paths: tuple[Path, ...]) -> list[tuple[str, int]]:
    """Return the (path, access rights) pairs that apply to every program."""
    paths = (*readable_paths, *filter(Path.exists, map(Path, _KERNEL_FILES)))
    rules = [(str(path), _EXECUTE | _READ_FILE | (_READ_DIR if path.is_dir() else 0)) for path in paths]
    return rules + [(device, _READ_FILE | _WRITE_FILE) for device in ("/dev/null", "/dev/zero")]


def restrict_process(directory: Path, readable_paths: tuple[Path, ...], bundle: Path | None, abi_version: int) -> None:
    """Audited as "Landlock" (score): in the Landlock sandbox, three operations that work upstream fail.

    Worker processes cannot read /proc, a C library cannot use /dev/shm, and before Landlock ABI 9 no named socket
    can be created, which the forkserver start method requires. Under bubblewrap all three work.
    """
    all_rights = (1 << max(count for first_abi, count in _RIGHT_COUNTS_BY_ABI.items() if first_abi <= abi_version)) - 1
    scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if abi_version >= SIGNALS_ABI else 0
    attributes = struct.pack("QQQ", all_rights, 0, scopes)
    ruleset = linux.call_libc("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    job_rules = [(str(directory), all_rights), *([(str(bundle), _READ_FILE | _READ_DIR)] if bundle else [])]
    for path, rights in build_path_rules(readable_paths) + job_rules:
        descriptor = os.open(path, os.O_PATH)
        linux.call_libc("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    linux.call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
