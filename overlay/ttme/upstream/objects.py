"""Computes git object ids in Python, so that no check depends on git's caches or configuration."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple


class TreeEntry(NamedTuple):
    """A file's mode and object id, as `git ls-tree` lists them."""

    mode: str
    id: str


def hash_object(data: bytes, object_type: str = "blob") -> str:
    return hashlib.sha1(f"{object_type} {len(data)}\0".encode() + data).hexdigest()


def hash_tree(files: Mapping[str, TreeEntry]) -> str:
    """Return the id of the tree that contains exactly `files`."""
    children = {path: entry for path, entry in files.items() if "/" not in path}
    subtrees: dict[str, dict[str, TreeEntry]] = {}
    for path, entry in files.items():
        directory, slash, rest = path.partition("/")
        if slash:
            subtrees.setdefault(directory + slash, {})[rest] = entry  # git sorts a directory with its trailing slash
    children |= {name: TreeEntry("40000", hash_tree(entries)) for name, entries in subtrees.items()}
    rows = (
        os.fsencode(f"{children[name].mode} {name.rstrip('/')}\0") + bytes.fromhex(children[name].id)
        for name in sorted(children, key=os.fsencode)
    )
    return hash_object(b"".join(rows), "tree")


def hash_file(path: Path, mode: str = "100644") -> str | None:
    """Return the blob id of the file at `path`, or None if it is unreadable or its type does not match `mode`."""
    try:
        if mode == "120000":
            return hash_object(os.readlink(os.fsencode(path)))  # noqa: PTH115 (a Path would normalize the target)
        return hash_object(path.read_bytes()) if path.is_file() and not path.is_symlink() else None
    except OSError:
        return None


def walk_files(root: Path, prefix: str = "") -> Iterator[str]:
    """Yield every file and symlink under `root`, including git-ignored ones. Skip .git and __pycache__."""
    with os.scandir(root / prefix) as entries:
        for entry in entries:
            path = prefix + entry.name
            if not entry.is_dir(follow_symlinks=False):
                yield path
            elif path != ".git" and entry.name != "__pycache__":
                yield from walk_files(root, path + "/")
