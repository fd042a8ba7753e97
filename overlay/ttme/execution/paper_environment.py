"""The virtual environment for programs of TTT-Discover's built-in tasks, with upstream's Python and libraries."""

import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from filelock import FileLock

from ttme.exceptions import TtmeError
from ttme.execution.sandbox.environment import find_python
from ttme.execution.sandbox.interpreter import Interpreter, get_current_interpreter
from ttme.utils.files import DATA_DIRECTORY, get_cache_directory
from ttme.utils.log import logger
from ttme.utils.text import collapse_whitespace, truncate_start

PAPER_PYTHON = "<paper environment>"  # a placeholder for its path, which differs between cluster nodes
PYTHON_VERSION = "3.11"
REQUIREMENTS_FILE = DATA_DIRECTORY / "paper-requirements.txt"
RECORDED_LIBRARIES = ("numpy", "scipy", "cvxpy", "joblib", "torch")

_COMPLETE_MARKER = "ttme-complete"


def get_environment_directory() -> Path:
    digest = hashlib.sha256(PYTHON_VERSION.encode() + REQUIREMENTS_FILE.read_bytes()).hexdigest()
    return get_cache_directory() / "environments" / f"tttdiscover-{digest[:12]}"


def is_environment_built() -> bool:
    directory = get_environment_directory()
    return (directory / _COMPLETE_MARKER).exists() and (directory / "bin" / "python").exists()


def ensure_environment() -> Path:
    """Build the environment unless it is complete, and return its directory. Only a build needs a network."""
    directory = get_environment_directory()
    if is_environment_built():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not is_environment_built():
            logger.info(f"Building the environment of the paper's programs in {directory}.")
            _build_environment(directory)
    return directory


def resolve_interpreter(python: str | None) -> Interpreter | None:
    """Return the interpreter for `python`, a path or PAPER_PYTHON. None, in and out, means the current interpreter."""
    return find_python(str(ensure_environment()) if python == PAPER_PYTHON else python) if python else None


def read_program_versions(python: str | None) -> dict[str, str]:
    """Return the versions of Python and of RECORDED_LIBRARIES in the interpreter that `python` selects."""
    interpreter = resolve_interpreter(python) or get_current_interpreter()
    paths = interpreter.package_paths
    packages = (package for name in RECORDED_LIBRARIES for package in distributions(name=name, path=paths))
    python_version = ".".join(map(str, interpreter.version))
    return {"python": python_version} | {package.name.lower(): package.version for package in packages}


def _build_environment(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    if error := _run_uv("venv", "--no-project", "--python", PYTHON_VERSION, directory):
        raise TtmeError(
            f"Programs for this task need Python {PYTHON_VERSION}, which uv can neither find nor download: {error} "
            "Install it, and run `ttme bootstrap tttdiscover`."
        )
    # The sandbox is read-only, so without bytecode every program would compile its libraries again.
    install = ("pip", "install", "--python", directory, "--compile-bytecode", "--requirements", REQUIREMENTS_FILE)
    if _run_uv(*install, "--torch-backend", "cpu") and (error := _run_uv(*install)):  # a mirror may lack that build
        raise TtmeError(
            f"The libraries of the paper's programs cannot be installed: {error} "
            "Run `ttme bootstrap tttdiscover` where the package index can be reached."
        )
    (directory / _COMPLETE_MARKER).touch()


def _run_uv(*arguments: str | Path) -> str | None:
    """Run uv outside any project, whose settings it would read. Return its error message, or None on success."""
    command = [sys.executable, "-m", "uv", "--quiet", *arguments]
    result = subprocess.run(command, cwd=get_cache_directory(), capture_output=True, errors="replace", check=False)
    return truncate_start(collapse_whitespace(result.stderr), 400) or "uv failed." if result.returncode else None
