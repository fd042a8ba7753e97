"""Finds and creates the patched checkouts in the per-user cache."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock

from ttme.exceptions import TtmeError, UsageError
from ttme.upstream import sources, worktree
from ttme.upstream.lock import Upstream, get_upstream
from ttme.upstream.patches import read_series
from ttme.upstream.record import CheckoutRecord
from ttme.upstream.repository import Repository
from ttme.utils.files import get_cache_directory
from ttme.utils.text import truncate_text

CheckoutKind = Literal["clone", "release"]


@dataclass(frozen=True)
class Checkout:
    """A patched framework on disk."""

    framework: str
    path: Path
    commit: str
    is_pin: bool
    kind: CheckoutKind
    source: str


def find_checkout(framework: str, *, should_allow_release: bool = False) -> Checkout | None:
    """Return the existing checkout, updated to the current patches, or None. Never fetch."""
    upstream = get_upstream(framework)
    kinds: list[CheckoutKind] = ["clone", "release"] if should_allow_release and upstream.release else ["clone"]
    for kind in kinds:
        directory = _get_directory(upstream, kind)
        if record := _find_record(directory):
            if record.patches != [patch.sha256 for patch in read_series(upstream)]:
                with _lock_directory(directory):
                    worktree.apply_series(upstream, directory, CheckoutRecord.from_directory(directory))
            return _load_checkout(upstream, kind)
    return None


def ensure_checkout(framework: str, *, should_allow_release: bool = False) -> Checkout:
    """Return the checkout, creating it if necessary. With `should_allow_release`, prefer a release to a new clone."""
    upstream = get_upstream(framework)
    use_release = should_allow_release and upstream.release and not _find_record(_get_directory(upstream, "clone"))
    return _sync_checkout(upstream, "release" if use_release else "clone", None, None)


def bootstrap_checkout(framework: str, source: str | None = None, commit: str | None = None) -> Checkout:
    """Return the checkout of `commit` from `source`. Each defaults to its recorded value, then to the lock's."""
    upstream = get_upstream(framework)
    if commit is not None and not re.fullmatch("[0-9a-fA-F]{40}", commit):
        raise UsageError(f"--commit {framework}= takes all 40 hex digits, as `git rev-parse` prints them.")
    source = source and sources.resolve_source(source)
    is_wheel = source is not None and source.endswith(".whl")
    if is_wheel and (commit or not upstream.release or not str(source).startswith("/")):
        hint = "Name a local file, with no --commit." if upstream.release else "Name a git repository."
        raise UsageError(f"--source {framework}= cannot be this wheel. {hint}")
    return _sync_checkout(upstream, "release" if is_wheel else "clone", source, commit and commit.lower())


def _sync_checkout(upstream: Upstream, kind: CheckoutKind, source: str | None, commit: str | None) -> Checkout:
    directory = _get_directory(upstream, kind)
    patches = [patch.sha256 for patch in read_series(upstream)]
    record = _find_record(directory)
    if record and record.patches == patches and _resolve_fetch_target(upstream, kind, record, source, commit) is None:
        return _load_checkout(upstream, kind)  # without locking, so that a read-only cache works
    with _lock_directory(directory):
        record = _find_record(directory)  # another process may have finished while we waited
        if target := _resolve_fetch_target(upstream, kind, record, source, commit):
            _install_checkout(upstream, kind, record, *target)
        if (record := CheckoutRecord.from_directory(directory)).patches != patches:
            worktree.apply_series(upstream, directory, record)
    return _load_checkout(upstream, kind)


def _resolve_fetch_target(
    upstream: Upstream, kind: CheckoutKind, record: CheckoutRecord | None, source: str | None, commit: str | None
) -> tuple[str, str] | None:
    """Return the source and commit to fetch, or None if `record` already matches them."""
    default = upstream.release.requirement if kind == "release" and upstream.release else upstream.url
    if record is None:
        return source or default, commit or upstream.commit
    is_same_source = source is None or sources.strip_credentials(source) == record.source
    has_custom_commit = is_same_source and record.commit != record.pin
    commit = commit or (record.commit if has_custom_commit else upstream.commit)
    if is_same_source and commit == record.commit:
        return None
    return source or (record.source if kind == "clone" else default), commit


def _install_checkout(
    upstream: Upstream, kind: CheckoutKind, old_record: CheckoutRecord | None, source: str, commit: str
) -> None:
    """Build the checkout in a temporary sibling directory and rename it, so that installation is atomic."""
    directory = _get_directory(upstream, kind)
    prefix = f".{directory.name}.partial-"
    for stale_directory in directory.parent.glob(f"{prefix}*"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=directory.parent, ignore_cleanup_errors=True) as scratch:
        staging = Path(scratch, "new")
        head = commit
        repository = Repository.create_repository(staging)
        if kind == "release" and upstream.release:
            wheel = source if source.endswith(".whl") else None
            head = sources.commit_release(repository, upstream, upstream.release, wheel)
        else:
            sources.fetch_commit(repository, upstream, source, commit)
        source = sources.strip_credentials(source)
        if old_record and old_record.commit == commit:
            replace(old_record, source=source).write_file(directory)
            return
        worktree.write_files(upstream, repository, head)
        worktree.apply_series(upstream, staging, CheckoutRecord(source, commit, upstream.commit, head, [], {}))
        if old_record:
            if edits := worktree.list_user_edits(upstream, directory, old_record):
                raise TtmeError(
                    f"{directory} contains your edits ({truncate_text(', '.join(edits), 200)}), so it stays at "
                    f"{old_record.commit}. Move it away to get {commit}."
                )
            directory.rename(Path(scratch, "old"))
        staging.rename(directory)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f".{directory.name}.lock")):
            yield
    except OSError as error:
        raise TtmeError(f"Cannot write {directory}: {error}. TTME_HOME moves the checkouts.") from None


def _get_directory(upstream: Upstream, kind: CheckoutKind) -> Path:
    return get_cache_directory() / "checkouts" / (upstream.name if kind == "clone" else f"{upstream.name}-release")


def _find_record(directory: Path) -> CheckoutRecord | None:
    try:
        return CheckoutRecord.from_directory(directory) if directory.exists() else None
    except OSError as error:
        raise TtmeError(f"Cannot read {directory}: {error.strerror}. TTME_HOME moves the checkouts.") from None


def _load_checkout(upstream: Upstream, kind: CheckoutKind) -> Checkout:
    directory = _get_directory(upstream, kind)
    record = CheckoutRecord.from_directory(directory)
    return Checkout(upstream.name, directory, record.commit, record.commit == upstream.commit, kind, record.source)
