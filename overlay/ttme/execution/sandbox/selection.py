"""Finds a sandbox that works on this machine."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal

from ttme.exceptions import TtmeError, UsageError
from ttme.execution.sandbox import bubblewrap, environment, landlock

Sandbox = Literal["bubblewrap", "landlock", "none"]

_USER_NAMESPACE_HINT = (
    "bubblewrap needs unprivileged user namespaces. Ubuntu 24.04 and later deny them until an AppArmor profile allows "
    "them for bwrap, or kernel.apparmor_restrict_unprivileged_userns is 0. A container must be started with them "
    "allowed."
)


def select_sandbox(requested: str) -> Sandbox:
    """Return the `requested` sandbox, or the best working one for "auto". Raise TtmeError if none works."""
    if requested not in ("auto", "bubblewrap", "landlock", "none"):
        raise UsageError(f"Unknown sandbox {requested!r}. Use auto, bubblewrap, landlock or none.")
    if sys.platform != "linux":
        raise TtmeError("Programs run only on Linux, with or without --no-sandbox. Use a Linux container.")
    if requested == "none":
        return "none"
    errors = []
    for sandbox, find_error in _SANDBOX_CHECKS.items():
        if requested in ("auto", sandbox):
            if (error := find_error()) is None:
                return sandbox
            errors.append(f"{sandbox}: {error}")
    bubblewrap_hint = _USER_NAMESPACE_HINT if shutil.which("bwrap") else "Install bubblewrap."
    raise TtmeError(
        f"No sandbox works here ({'; '.join(errors)}). {bubblewrap_hint} Or use Linux 5.13 or newer with Landlock on "
        "and libseccomp installed, or pass --no-sandbox to run the model's programs with your user's permissions."
    )


def _find_bubblewrap_error() -> str | None:
    bwrap = shutil.which("bwrap")
    return _run_bubblewrap_check(bwrap) if bwrap else "bwrap is not on PATH"


@cache
def _run_bubblewrap_check(bwrap_path: str) -> str | None:
    try:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, environment.TEMP_DIRECTORY).mkdir()
            result = subprocess.run(
                environment.build_python_command(__name__, "check_bubblewrap", bwrap_path, directory),
                env=environment.build_base_variables(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=60,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if result.returncode:
        return result.stderr.decode(errors="replace").partition("\n")[0] or f"bwrap exited with {result.returncode}"
    return None


def check_bubblewrap() -> None:
    """Enter a sandbox, or exit with the error. This is the entry point of the `_run_bubblewrap_check` subprocess."""
    bwrap_path, mounts = sys.argv[1], bubblewrap.Mounts(Path(sys.argv[2]), environment.list_readable_paths())
    try:
        bubblewrap.enter_user_namespace(bwrap_path, mounts.readable_paths)
        bubblewrap.enter_sandbox(bubblewrap.create_sandbox(bwrap_path, mounts))
    except (OSError, bubblewrap.SandboxStartError) as error:
        sys.exit(str(error))


def _find_landlock_error() -> str | None:
    from ttme.execution.sandbox import syscalls  # its import searches the system's libraries, which takes a while

    if not landlock.get_abi_version():
        return "the kernel does not offer it"
    return None if syscalls.IS_AVAILABLE else "it needs the system's libseccomp, which is not installed"


_SANDBOX_CHECKS: dict[Sandbox, Callable[[], str | None]] = {
    "bubblewrap": _find_bubblewrap_error,
    "landlock": _find_landlock_error,
}
