"""Checks that the additional read-only paths of a sandbox exist, and expose nothing that programs must not read."""

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ttme.exceptions import UsageError

MAX_SCAN_DEPTH = 2  # a data set may have millions of files

_HOME_CREDENTIALS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".config/gcloud", ".config/gh", ".tinker"),
    *(".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".m2/settings.xml"),
)
_CREDENTIAL_NAMES = (
    *(".env", ".env.local", "credentials", "credentials.json", "credentials.toml", "credentials.y*ml"),
    *("secrets.json", "secrets.toml", "secrets.y*ml", ".netrc", ".git-credentials", ".pypirc"),
    *("id_rsa", "id_ecdsa", "id_ed25519", "stored_tokens"),
)
_SYSTEM_DIRECTORIES = {"/proc": "other processes' environment variables", "/dev": "devices"}


def check_sandbox_paths(sandbox_paths: Iterable[str], protected_paths: Mapping[Path, str] | None = None) -> None:
    """Raise UsageError if a path is missing, overlaps one of `protected_paths`, or exposes credentials.

    Each value of `protected_paths` describes its key, for the error message.
    """
    for path in map(Path, sandbox_paths):
        if not os.path.exists(path):  # noqa: PTH110 (it also returns False for a name that is too long)
            raise UsageError(f"sandbox_paths: {path} does not exist.")
        if not os.access(path, os.R_OK):
            raise UsageError(f"sandbox_paths: {path} is not readable.")
        if exposed := next(_list_exposed_paths(path.resolve(), protected_paths or {}), None):
            hint = "List only the subdirectories and files that programs need."
            raise UsageError(f"sandbox_paths: {path} would let programs read {exposed}. {hint}")


def are_overlapping(first: Path, second: Path) -> bool:
    """Return whether one path contains the other, after resolving symbolic links."""
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def _list_exposed_paths(path: Path, protected_paths: Mapping[Path, str]) -> Iterator[str]:
    credentials = [Path.home() / name for name in _HOME_CREDENTIALS] + [Path("/etc/shadow"), Path("/run/secrets")]
    if hub_directory := os.environ.get("HF_HOME"):
        credentials.append(Path(hub_directory, "token"))
    protected = {
        **protected_paths,
        **{Path(name): description for name, description in _SYSTEM_DIRECTORIES.items()},
        **{credential: "credentials" for credential in credentials if os.path.lexists(credential)},
    }
    for protected_path, description in protected.items():
        if are_overlapping(path, protected_path):
            yield f"{description} ({protected_path})"
    if (temp_directory := Path(tempfile.gettempdir()).resolve()).is_relative_to(path):
        yield f"other jobs' files ({temp_directory})"
    yield from _scan_entry(path, MAX_SCAN_DEPTH)


def _scan_entry(entry: Path | os.DirEntry[str], depth: int) -> Iterator[str]:
    """Describe the credentials, runs and sockets at most `depth` levels below `entry`. Links grant no access."""
    if entry.is_symlink():
        return
    with suppress(OSError):
        if entry.is_dir():
            if entry.name in (".ssh", ".aws"):
                yield f"credentials ({os.fspath(entry)})"
            for child in list(os.scandir(entry)) if depth else ():
                yield from _scan_entry(child, depth - 1)
        elif entry.name == "run.sqlite":
            yield f"a run directory ({Path(entry).parent})"
        elif any(fnmatchcase(entry.name, pattern) for pattern in _CREDENTIAL_NAMES):
            yield f"credentials ({os.fspath(entry)})"
        elif not entry.is_file() and stat.S_ISSOCK(entry.stat().st_mode):
            yield f"a Unix socket ({os.fspath(entry)})"
