"""Parses the patch series, checks its rules, and applies it to upstream's files in memory."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from unidiff.errors import UnidiffParseError
from unidiff.patch import PatchSet

from ttme.exceptions import TtmeError
from ttme.upstream.lock import Upstream
from ttme.upstream.objects import TreeEntry
from ttme.upstream.repository import Repository
from ttme.utils.files import read_text

MAX_ADDED_LINES = 25


@dataclass(frozen=True)
class Insertion:
    """The lines that one hunk adds."""

    path: str
    after_line: int  # in the file as the earlier patches left it
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Patch:
    """One patch file and its rule violations."""

    name: str
    sha256: str
    purpose: str
    insertions: tuple[Insertion, ...]
    violations: tuple[str, ...]

    @property
    def added_line_count(self) -> int:
        return sum(len(insertion.lines) for insertion in self.insertions)


def read_series(upstream: Upstream) -> list[Patch]:
    return [_parse_patch(path.name, read_text(path), upstream) for path in upstream.patch_files]


def list_rule_violations(series: list[Patch]) -> list[str]:
    violations = [f"patch {patch.name} {violation}" for patch in series for violation in patch.violations]
    if (added := sum(patch.added_line_count for patch in series)) > MAX_ADDED_LINES:
        violations.append(f"the patches add {added} lines, and the limit is {MAX_ADDED_LINES}")
    return violations


def build_patched_files(
    upstream: Upstream, series: list[Patch], repository: Repository, files: Mapping[str, TreeEntry]
) -> dict[str, bytes]:
    """Return the content of each patched file as `git apply --unidiff-zero` would produce it, without writing it."""
    if violations := list_rule_violations(series):
        raise TtmeError(f"{upstream.name}: {'; '.join(violations)}.")
    texts: dict[str, list[bytes]] = {}
    for patch in series:
        for insertion in reversed(patch.insertions):
            path, line = insertion.path, insertion.after_line
            if path not in texts:
                blob_id = files[path].id if path in files else "missing"
                if blob_id != upstream.blobs[path]:
                    raise TtmeError(
                        f"{upstream.name}: the patches are for {path} as blob {upstream.blobs[path]}, and in "
                        f"this commit it is {blob_id}. Use a commit in which that file is the same."
                    )
                texts[path] = io.BytesIO(repository.read_object("blob", blob_id)).readlines()
            if line > len(texts[path]):
                raise TtmeError(f"{upstream.name}: patch {patch.name} adds lines past the end of {path}.")
            texts[path][line:line] = [text.encode() for text in insertion.lines]
    return {path: b"".join(lines) for path, lines in texts.items()}


def _parse_patch(name: str, text: str, upstream: Upstream) -> Patch:
    sha256 = hashlib.sha256(text.encode()).hexdigest()
    header = text.partition("\n")[0]
    purpose = header.removeprefix("Purpose:").strip() if header.startswith("Purpose:") else ""
    try:
        diff = PatchSet(text)
    except UnidiffParseError as error:
        return Patch(name, sha256, purpose, (), (f"does not parse: {str(error).strip()}",))
    insertions = tuple(
        Insertion(file.path, hunk.source_start, tuple(line.value for line in hunk if line.is_added))
        for file in diff
        for hunk in file
    )
    violations = [] if purpose else ["does not start with 'Purpose: ...'"]
    violations += _find_violations(diff, text, upstream)
    return Patch(name, sha256, purpose, insertions, tuple(dict.fromkeys(violations)))


def _find_violations(diff: PatchSet, text: str, upstream: Upstream) -> Iterator[str]:
    if not diff.added:
        yield "adds nothing"
    if sum(line.startswith("+") for line in text.split("\n")) > diff.added + len(diff):
        yield "has added lines that no hunk header counts"
    for file in diff:
        if file.path not in upstream.blobs:
            yield f"touches {file.path}, which has no blob id in upstream.lock"
        added = 0
        last_start = -1
        for hunk in file:
            if hunk.removed:
                yield "removes lines"
            if hunk.source_length > hunk.removed or hunk.section_header:
                yield "contains upstream's text as context"
            # Git uses target_start and build_patched_files uses source_start, so they must agree.
            elif hunk.target_start != hunk.source_start + added + 1 or hunk.source_start <= last_start:
                yield f"has inconsistent line numbers: -{hunk.source_start} +{hunk.target_start}"
            added += hunk.added
            last_start = hunk.source_start
