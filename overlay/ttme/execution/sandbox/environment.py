"""A program's interpreter, readable paths and environment variables, and the command line of TTME's subprocesses."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from ttme.exceptions import UsageError
from ttme.execution.sandbox import interpreter
from ttme.execution.sandbox.interpreter import Interpreter, get_current_interpreter

TEMP_DIRECTORY = ".tmp"  # relative to the job directory
STARTUP_DIRECTORY = f"{TEMP_DIRECTORY}/startup"

# Never a whole prefix: the user's project may be in /usr/src, or be the root of its virtual environment.
_PREFIX_ENTRIES = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
_SYSTEM_PATHS = (
    *("/usr/share", "/nix/store", "/gnu/store", "/sys/devices/system/cpu"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/localtime"),
)
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES", "MKL_CBWR")
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA", "RAYON")


@cache
def find_python(path: str) -> Interpreter:
    """Inspect the executable or environment directory at `path`. Raise UsageError unless it is Python 3.9 or later."""
    executable = Path(path, "bin", "python") if Path(path).is_dir() else path
    try:
        query = subprocess.run([executable, "-E", interpreter.__file__], input=b"", capture_output=True, timeout=120)
        python = Interpreter(*json.loads(query.stdout.splitlines()[-1]))
    except OSError as error:
        raise UsageError(f"python: {executable} cannot be run: {error.strerror}.") from None
    except (ValueError, TypeError, IndexError, subprocess.TimeoutExpired):
        raise UsageError(f"python: {executable} is not Python 3.9 or later.") from None
    if python.version < [3, 9]:
        raise UsageError(f"python: {executable} is not Python 3.9 or later.")
    return python


def list_readable_paths(python: Interpreter | None = None, sandbox_paths: Sequence[str] = ()) -> tuple[Path, ...]:
    """Return the interpreter, its packages, the system libraries and `sandbox_paths`. No path contains another."""
    python = python or get_current_interpreter()
    prefixes = {"/", "/usr", "/usr/local", *python.prefixes, str(Path(python.base_executable).parent.parent)}
    candidates = [Path(prefix, part) for prefix in prefixes for part in _PREFIX_ENTRIES]
    candidates += map(Path, (*_SYSTEM_PATHS, *python.package_paths, *sandbox_paths))
    link = Path(python.executable)
    while link.is_symlink():  # a link between the environment and the installation may be outside both
        candidates.append(link := Path(os.path.normpath(link.parent / link.readlink())))
    libraries = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    candidates += [path for path in libraries if path.is_absolute() and path.name.startswith("lib")]
    paths = {form for path in candidates if os.access(path, os.R_OK) for form in (path, path.resolve())}
    return tuple(sorted(path for path in paths if paths.isdisjoint(path.parents)))


def build_base_variables(python: Interpreter | None = None) -> dict[str, str]:
    """Return the environment variables that the launcher and every program have."""
    python = python or get_current_interpreter()
    user_site = {"PYTHONUSERBASE": python.user_base} if python.user_base else {"PYTHONNOUSERSITE": "1"}
    return {
        **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        **{f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS},
        **user_site,
        "PATH": f"{Path(python.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",  # so that no output is lost if the program is killed
    }


def build_job_variables(directory: Path, overrides: Mapping[str, str]) -> dict[str, str]:
    """Return a job's additional environment variables. `directory` is the job directory's path in the sandbox."""
    return {
        "HOME": str(directory),
        "TMPDIR": str(directory / TEMP_DIRECTORY),
        **overrides,
        "PYTHONPATH": ":".join(filter(None, (str(directory / STARTUP_DIRECTORY), overrides.get("PYTHONPATH")))),
    }


def build_python_command(module_name: str, function_name: str, *arguments: object) -> list[str]:
    """Return a command that calls a function of this TTME installation, without leaving its root on `sys.path`."""
    root = str(Path(__file__).parents[3])
    import_ttme = f"import sys; sys.path.insert(0, {root!r}); import ttme; del sys.path[0]"
    code = f"{import_ttme}; import {module_name} as m; m.{function_name}()"
    return [sys.executable, "-P", "-c", code, *map(str, arguments)]
