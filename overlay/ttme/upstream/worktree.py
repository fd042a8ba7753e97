"""Writes and patches the working tree of a checkout, and detects changes to it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ttme.upstream.lock import Upstream
from ttme.upstream.objects import TreeEntry, hash_file, hash_object, walk_files
from ttme.upstream.patches import build_patched_files, read_series
from ttme.upstream.record import CheckoutRecord
from ttme.upstream.repository import Repository
from ttme.utils.files import write_atomically


def select_checkout_files(upstream: Upstream, files: Mapping[str, TreeEntry]) -> dict[str, TreeEntry]:
    """Return the `files` to check out: all except submodules and the lock's `leave_out` paths."""
    return {path: entry for path, entry in files.items() if upstream.includes_path(path) and entry.mode != "160000"}


def write_files(upstream: Upstream, repository: Repository, head: str) -> None:
    """Check out `head`, so that `git status` and `git diff` in the checkout show only the patches."""
    files = repository.list_verified_files(head)
    excluded = files.keys() - select_checkout_files(upstream, files).keys()
    repository.run_git("read-tree", head)
    paths = os.fsencode("".join(f"{path}\0" for path in excluded))
    repository.run_git("update-index", "--skip-worktree", "-z", "--stdin", stdin=paths)
    repository.run_git("checkout-index", "--all", "--force", "--index")
    repository.run_git("update-ref", "--no-deref", "HEAD", head)


def apply_series(upstream: Upstream, directory: Path, record: CheckoutRecord) -> None:
    """Update the files in `directory` to the current patch series. Do nothing if that would overwrite an edit."""
    repository = Repository(directory / ".git")
    series = read_series(upstream)
    files = repository.list_verified_files(record.head)
    patched = build_patched_files(upstream, series, repository, files)
    restored = {path: repository.read_object("blob", files[path].id) for path in record.written.keys() - patched.keys()}
    texts = patched | restored
    for path, text in texts.items():
        # The new text is already there if an earlier attempt was interrupted.
        if hash_file(directory / path) not in (record.written.get(path, files[path].id), hash_object(text)):
            return
    for path, text in texts.items():
        write_atomically(directory / path, text)
    written = {path: hash_object(text) for path, text in patched.items()}
    replace(record, patches=[patch.sha256 for patch in series], written=written).write_file(directory)


def compare_files(directory: Path, expected: Mapping[str, TreeEntry]) -> tuple[list[str], list[str], list[str]]:
    """Compare the file contents in `directory` with `expected`. Return the changed, missing and untracked paths."""
    present = set(walk_files(directory))
    # A tracked file may be in a directory that walk_files skips.
    present |= {path for path in expected if "__pycache__/" in path and os.path.lexists(directory / path)}
    tracked = {path: entry for path, entry in expected.items() if path in present}
    changed = [path for path, entry in tracked.items() if hash_file(directory / path, entry.mode) != entry.id]
    return changed, sorted(expected.keys() - present), sorted(present - expected.keys())


def list_user_edits(upstream: Upstream, directory: Path, record: CheckoutRecord) -> list[str]:
    """Return the changed files, untracked files and local commits that deleting `directory` would lose."""
    repository = Repository(directory / ".git")
    expected = select_checkout_files(upstream, repository.list_verified_files(record.head))
    expected |= {path: TreeEntry("100644", blob_id) for path, blob_id in record.written.items()}
    changed, _, untracked = compare_files(directory, expected)
    commits = repository.read_output("rev-list", "--all", "--reflog", f"^{record.head}").split()
    return changed + untracked + [f"commit {commit[:12]}" for commit in commits]
