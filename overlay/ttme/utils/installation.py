"""The installed TTME: the hash of its source, and its optional dependencies."""

import hashlib
import importlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ttme.exceptions import TtmeError

INSTALL_VARIABLE = "TTME_INSTALL_EXTRAS"  # set by the run scripts
MODULES_BY_EXTRA = {
    "demo": ("torch", "llguidance"),
    "tinker": ("torch", "tinker"),
    "training": ("torch", "llguidance", "tinker", "peft"),
    "ray": ("ray",),
    "wandb": ("wandb",),
    "thetaevolve": ("httpx", "openai", "pybase64", "pylatexenc", "sglang_router", "sympy", "tqdm"),
}

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKOUT_DIRECTORY = _PACKAGE_DIRECTORY.parents[1]
_SOURCE_SUFFIXES = (".py", ".jinja", ".sql", ".toml")


@cache
def compute_source_hash() -> str:
    """Return a hash of the package's source files, which detects an edit even if the version is unchanged."""
    digest = hashlib.sha256()
    for path in sorted(path for path in _PACKAGE_DIRECTORY.rglob("*") if path.suffix in _SOURCE_SUFFIXES):
        digest.update(f"{path.relative_to(_PACKAGE_DIRECTORY)}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def list_missing_extras(extras: Iterable[str]) -> list[str]:
    return [extra for extra in extras if not all(map(find_spec, MODULES_BY_EXTRA[extra]))]


def format_install_command(*extras: str) -> str:
    """Return the command that installs `extras`. It pins the installed version, so pip does not download TTME."""
    if _is_checkout_environment() and "vllm" not in extras:  # the lock file excludes vLLM
        return shlex.join([str(_CHECKOUT_DIRECTORY / "scripts" / "setup.sh"), ",".join(extras)])
    return shlex.join([sys.executable, "-m", "pip", "install", f"ttme[{','.join(extras)}]=={version('ttme')}"])


def describe_missing_extras(extras: list[str]) -> str:
    return f"the extra{'s' * (len(extras) > 1)} {', '.join(extras)}. Run: {format_install_command(*extras)}"


def require_extras(extras: Iterable[str]) -> None:
    """Raise TtmeError if any of `extras` is missing. Under a run script, try to install the missing ones first."""
    if (missing := list_missing_extras(extras)) and os.environ.get(INSTALL_VARIABLE) and _is_checkout_environment():
        subprocess.run([_CHECKOUT_DIRECTORY / "scripts" / "setup.sh", ",".join(missing)], check=False)
        importlib.invalidate_caches()
    if missing := list_missing_extras(missing):
        raise TtmeError(f"This needs {describe_missing_extras(missing)}")


def _is_checkout_environment() -> bool:
    return Path(sys.prefix).resolve() == (_CHECKOUT_DIRECTORY / ".venv").resolve()
