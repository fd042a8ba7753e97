"""Verifies that a checkout is exactly its commit plus TTME's patches."""

import difflib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ttme.exceptions import TtmeError
from ttme.upstream.checkout import Checkout
from ttme.upstream.lock import Upstream, get_upstream
from ttme.upstream.objects import TreeEntry, hash_object, hash_tree
from ttme.upstream.patches import Patch, build_patched_files, list_rule_violations, read_series
from ttme.upstream.record import CheckoutRecord
from ttme.upstream.repository import GitError, Repository
from ttme.upstream.worktree import compare_files, select_checkout_files

_MODULE_SUFFIXES = (".py", ".pyw", ".pyc", ".pyo", ".so", ".pyd", ".pth")


@dataclass(frozen=True)
class AuditResult:
    """The result of auditing one checkout."""

    checkout: Checkout
    patches: tuple[Patch, ...]
    problems: tuple[str, ...]
    identical_file_count: int = 0  # files that are byte-identical to the commit
    patched_files: dict[str, bool] = field(default_factory=dict)  # path: whether it is the commit's plus the patches
    controlled_files: dict[str, dict[str, bool]] = field(default_factory=dict)  # role: path: whether identical
    changed_files: tuple[str, ...] = ()
    untracked_files: tuple[str, ...] = ()  # files that Python cannot import; the others are problems
    excluded_paths: tuple[str, ...] = ()

    @property
    def is_clean(self) -> bool:
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        patches = [
            {"name": p.name, "sha256": p.sha256, "purpose": p.purpose, "added_lines": p.added_line_count}
            for p in self.patches
        ]
        return vars(self.checkout) | {
            "path": str(self.checkout.path),
            "clean": self.is_clean,
            "problems": list(self.problems),
            "patches": patches,
            "identical_files": self.identical_file_count,
            "patched": self.patched_files,
            "controlled": self.controlled_files,
            "untracked": list(self.untracked_files),
            "left_out": list(self.excluded_paths),
        }


def audit_checkout(checkout: Checkout) -> AuditResult:
    upstream = get_upstream(checkout.framework)
    series = read_series(upstream)
    if violations := list_rule_violations(series):
        return AuditResult(checkout, tuple(series), tuple(violations))
    try:
        return _inspect_checkout(checkout, upstream, series)
    except (GitError, OSError) as error:
        problem = f"the checkout is damaged: {error}"
    except TtmeError as error:
        problem = str(error)
    return AuditResult(checkout, tuple(series), (problem,))


def format_diff(result: AuditResult) -> str:
    """Return a unified diff from the commit to the working tree, for each patched or changed file."""
    paths = sorted({*result.patched_files, *result.changed_files})
    if not paths:
        return ""
    repository, files = _list_commit_files(result.checkout, get_upstream(result.checkout.framework))
    lines: list[str] = []
    for path in paths:
        before = _decode_lines(repository.read_object("blob", files[path].id))
        after = _read_lines(result.checkout.path / path)
        lines += difflib.unified_diff(before, after, f"a/{path}", f"b/{path}", lineterm="")
    return "\n".join(lines)


def _inspect_checkout(checkout: Checkout, upstream: Upstream, series: list[Patch]) -> AuditResult:
    repository, files = _list_commit_files(checkout, upstream)
    patched = build_patched_files(upstream, series, repository, files)
    expected = select_checkout_files(upstream, files)
    expected |= {path: TreeEntry(files[path].mode, hash_object(text)) for path, text in patched.items()}
    root = checkout.path
    changed, missing, untracked = compare_files(root, expected)
    # A symlink may point to a package, regardless of its name.
    importable = [path for path in untracked if path.lower().endswith(_MODULE_SUFFIXES) or (root / path).is_symlink()]
    problems = [f"{path} differs from the commit{' plus the patches' * (path in patched)}" for path in changed]
    problems += [f"{path} is missing" for path in missing]
    problems += [f"{path} is not in the commit, and Python could import it" for path in importable]
    mismatched = {*changed, *missing}
    identical = expected.keys() - mismatched - patched.keys()
    controlled = {
        role: {path: path in identical for path in expected if path.startswith(tuple(prefixes))}
        for role, prefixes in upstream.controlled.items()
    }
    for role, paths in controlled.items():
        problems += [f"{path} decides {role}, and must not be patched" for path in paths if path in patched]
    return AuditResult(
        checkout,
        tuple(series),
        tuple(problems),
        identical_file_count=len(identical),
        patched_files={path: path not in mismatched for path in sorted(patched)},
        controlled_files=controlled,
        changed_files=tuple(changed),
        untracked_files=tuple(sorted(set(untracked) - set(importable))),
        excluded_paths=tuple(upstream.leave_out),
    )


def _list_commit_files(checkout: Checkout, upstream: Upstream) -> tuple[Repository, dict[str, TreeEntry]]:
    """Return the repository and its files, verified against the commit id or, for a release, the lock's tree id."""
    repository = Repository(checkout.path / ".git")
    if checkout.kind == "clone" or upstream.release is None:
        return repository, repository.list_verified_files(checkout.commit)
    files = repository.list_verified_files(CheckoutRecord.from_directory(checkout.path).head)
    prefix = f"{upstream.release.folder}/"
    files = {path: entry for path, entry in files.items() if path.startswith(prefix)}
    if hash_tree({path.removeprefix(prefix): entry for path, entry in files.items()}) != upstream.release.tree:
        raise GitError(f"its {prefix} is not the tree {upstream.release.tree} of upstream.lock")
    return repository, files


def _decode_lines(data: bytes) -> list[str]:
    return data.decode(errors="backslashreplace").removesuffix("\n").split("\n")


def _read_lines(path: Path) -> list[str]:
    try:
        return _decode_lines(path.read_bytes()) if path.is_file() else []
    except OSError:
        return []
