"""Parses upstream.lock, which pins each framework."""

import difflib
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from ttme.exceptions import UsageError
from ttme.utils.files import DATA_DIRECTORY, read_text


@dataclass(frozen=True)
class Release:
    """A published package that contains the same files as the pinned commit."""

    requirement: str
    sha256: str
    folder: str
    tree: str  # the git tree id of that directory at the pinned commit


@dataclass(frozen=True)
class Upstream:
    """A framework's repository URL, its pinned commit, and the files that must not change."""

    name: str
    url: str
    commit: str
    blobs: dict[str, str]
    controlled: dict[str, list[str]]
    leave_out: list[str] = field(default_factory=list)
    release: Release | None = None

    @property
    def patch_files(self) -> list[Path]:
        return sorted((DATA_DIRECTORY / "patches" / self.name).glob("*.patch"))

    def includes_path(self, path: str) -> bool:
        return not path.startswith(tuple(self.leave_out))


def read_lock() -> dict[str, Upstream]:
    lock = {}
    for name, table in tomllib.loads(read_text(DATA_DIRECTORY / "upstream.lock")).items():
        release = Release(**table.pop("release")) if "release" in table else None
        lock[name] = Upstream(name, **table, release=release)
    return lock


def get_upstream(framework: str) -> Upstream:
    lock = read_lock()
    if framework not in lock:
        matches = difflib.get_close_matches(framework.lower(), lock, 1)
        hint = f"Did you mean {matches[0]}?" if matches else f"Give {' or '.join(lock)}."
        raise UsageError(f"Unknown framework {framework!r}. {hint}")
    return lock[framework]
