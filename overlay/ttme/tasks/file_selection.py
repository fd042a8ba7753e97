"""Selecting and hashing the files of a user's task. They are read once, and its programs get them read-only."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ttme.exceptions import UsageError
from ttme.tasks import references
from ttme.tasks.holdout import list_holdout_directories, list_holdout_paths
from ttme.tasks.languages import PYTHON, SOURCE_SUFFIXES, Language
from ttme.tasks.layout import CONFIG_DIRECTORY, PACKAGE_DIRECTORY
from ttme.tasks.secrets import YAML_SUFFIXES, is_private_name, redact_file
from ttme.utils.files import MEBIBYTE, read_bytes
from ttme.utils.text import truncate_text

MAX_MANIFEST_BYTES = 2**18
MAX_TASK_BYTES = 256 * MEBIBYTE
MAX_TASK_FILES = 5000
MANIFEST_FILE = ".ttme-files"  # lists a run's copy of a task, since best_program.py may write other files there
# A directory that contains one of these is a run, a study or a virtual environment.
_EXCLUDED_DIRECTORY_MARKERS = ("run.sqlite", ".lock", "pyvenv.cfg", "conda-meta")
_OUTPUT_PATTERNS = ("__pycache__", "openevolve_output", "*.log", "nohup.out", "slurm-*.out", "*~")
_REPORT_PATTERN = re.compile(rb"<title>TTME report</title>|Creator(\0| \()TTME report")
_MANIFEST_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".toml", ".ini", ".cfg", ".sh", *YAML_SUFFIXES)
# A build tool reads these without the evaluator naming them.
_BUILD_FILES = ("Makefile", "CMakeLists.txt", "Cargo.toml", "Cargo.lock", "go.mod", "go.sum", "package.json")

FileContents = dict[str, bytes]  # by relative path


def hash_files(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()


@dataclass
class FileSelection:
    """The files that a task's evaluation needs, with any credentials removed."""

    files: FileContents = field(default_factory=dict)
    excluded_names: list[str] = field(default_factory=list)
    redacted_names: list[str] = field(default_factory=list)

    def list_notices(self) -> list[str]:
        notices = {
            "these files are excluded, since the task's code does not name them": self.excluded_names,
            "keys in these files are hidden from programs and from the run directory": self.redacted_names,
        }
        return [f"{text}: {truncate_text(', '.join(sorted(names)), 500)}" for text, names in notices.items() if names]


def read_task_copy(directory: Path) -> FileContents:
    """Return the files of a run's copy of its task, as they are stored."""
    names = map(os.fsdecode, read_bytes(directory / MANIFEST_FILE, MEBIBYTE).split(b"\0"))
    return {name: read_bytes(directory / name, MAX_TASK_BYTES) for name in names if (directory / name).is_file()}


def is_task_copy(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file()


def select_for_task_file(task_file: Path, source: str, *, has_holdout: bool = False) -> FileSelection:
    """Select only the files that `source` imports or names, transitively: its directory may contain many others.

    Only with `has_holdout` does the selection contain held-out files.
    """
    selector = _FileSelector(task_file.parent, should_infer_names=False, has_holdout=has_holdout)
    selector.unused_paths = [path for path in selector.unused_paths if path.name != task_file.name]
    selector.follow_references({task_file.name: source.encode()})
    selector.add_holdout()
    return selector.selection


def select_for_task_directory(
    directory: Path, required_names: Collection[str], config_text: str, language: Language, *, has_holdout: bool = False
) -> FileSelection:
    """Select `required_names`, and the files that they or `config_text` may refer to.

    A subdirectory with the seed or the evaluator is selected whole. Held-out files require `has_holdout`.
    """
    config_names = [name for name in required_names if name.endswith(YAML_SUFFIXES)]
    top_names = {name if name in config_names else name.partition("/")[0] for name in required_names}
    is_nested = not top_names.issuperset(required_names)
    selector = _FileSelector(directory, should_infer_names=True, has_holdout=has_holdout, language=language)
    selector.should_ignore_parents = is_nested
    if not language.is_python and (build_names := {path.name for path in selector.unused_paths} & set(_BUILD_FILES)):
        top_names |= build_names | {path.name for path in selector.unused_paths} & {PACKAGE_DIRECTORY, "include"}
    files = selector.add_files(directory / name for name in top_names)
    sources = {name: data for name, data in files.items() if name not in config_names}
    selector.follow_references(sources | {"config.txt": config_text.encode(errors="replace")})
    files = selector.selection.files
    modules = (data.decode(errors="replace") for name, data in files.items() if name.endswith(".py"))
    # If no subdirectory is selected, a directory listing in the code must be of the task directory itself.
    has_subdirectory = any("/" in name for name in files.keys() - config_names)
    if not has_subdirectory and any(map(references.has_directory_listing, modules)):
        paths = [path for path in selector.unused_paths if path.resolve().is_relative_to(directory.resolve())]
        selector.add_files(path for path in paths if not is_private_name(path.name))
    selector.add_holdout()
    used_names = {CONFIG_DIRECTORY} if any("/" in name for name in config_names) else set()
    selector.selection.excluded_names += [path.name for path in selector.unused_paths if path.name not in used_names]
    return selector.selection


class _FileSelector:
    def __init__(
        self, directory: Path, *, should_infer_names: bool, has_holdout: bool, language: Language = PYTHON
    ) -> None:
        self.selection = FileSelection()
        self.should_ignore_parents = False  # read "../data" as "data", for code in a subdirectory
        self._directory = directory
        self._should_infer_names = should_infer_names
        self._has_holdout = has_holdout
        self._source_suffixes = () if language.is_python else (*SOURCE_SUFFIXES, language.suffix.lower())
        self._copied_names = read_task_copy(directory).keys() if is_task_copy(directory) else None
        self._referenced_names: set[str] = set()  # the last component of each path literal in the code
        # A run's copy has exactly the files that its search used.
        self._holdout_paths = set() if is_task_copy(directory) else set(list_holdout_paths(directory))
        self.unused_paths = [path for path in _list_entries(directory) if not self._is_held_out(path)]

    def follow_references(self, pending_files: FileContents) -> None:
        while pending_files:
            name, data = pending_files.popitem()
            text = data.decode(errors="replace") if name.endswith(".py") or len(data) <= MAX_MANIFEST_BYTES else ""
            patterns: set[str] = set()
            if name.endswith(".py"):
                text = text.replace("../", "") if self.should_ignore_parents else text
                patterns.update(references.list_explicit_patterns(text))
                patterns.update(references.list_inferred_patterns(text) if self._should_infer_names else ())
                self._referenced_names.update(re.findall(r"[\w.-]+(?=[\"'])", text))
            elif self._should_infer_names and name.endswith(_MANIFEST_SUFFIXES) and "/" not in name:
                patterns.update(references.list_text_patterns(text))
            elif self._source_suffixes and (name.lower().endswith(self._source_suffixes) or name in _BUILD_FILES):
                patterns.update(references.list_source_patterns(text))
            wildcards = [pattern for pattern in patterns if re.search(r"[*?\[]", pattern.removesuffix(".*"))]
            matches = [path for path in self.unused_paths if self._matches_patterns(path, patterns, wildcards)]
            pending_files |= self.add_files(matches)

    def add_holdout(self) -> None:
        """If this selection is for the held-out evaluation, add the held-out files and those that they refer to."""
        if self._has_holdout:
            self._holdout_paths = set()
            self.follow_references(self.add_files(list_holdout_directories(self._directory)))

    def add_files(self, paths: Iterable[Path]) -> FileContents:
        """Add `paths` and return the added files. Add a private name such as prod.env only if the code names it."""
        paths = [path for path in paths if path.name in self._referenced_names or not is_private_name(path.name)]
        self.unused_paths = [path for path in self.unused_paths if path not in paths]
        added = {}
        for path in _list_files(self._directory, paths, self.selection.files, self._is_held_out):
            name = str(path.relative_to(self._directory))
            if is_private_name(path.name) and path.name not in self._referenced_names:
                self.selection.excluded_names.append(name)
            elif self._copied_names is None or name in self._copied_names:
                if _is_report(name, data := _read_file(path)):
                    continue
                added[name] = redact_file(name, data)
                if added[name] != data and not name.endswith(YAML_SUFFIXES):
                    self.selection.redacted_names.append(name)
        self.selection.files |= added
        return added

    def _is_held_out(self, path: Path) -> bool:
        """Return whether `path` is held-out data, directly or through symbolic links."""
        if not self._holdout_paths:
            return False
        target = path.resolve()
        return not self._holdout_paths.isdisjoint([target, *target.parents])

    def _matches_patterns(self, path: Path, patterns: Collection[str], wildcards: Iterable[str]) -> bool:
        is_imported = _is_imported(path, patterns)
        if self._should_infer_names and path.name == PACKAGE_DIRECTORY and path.is_dir():
            has_packages = f"{PACKAGE_DIRECTORY}/" in patterns and any(path.glob("*/*.py"))
            is_imported |= has_packages or any(_is_imported(child, patterns) for child in path.iterdir())
        is_named = path.name in patterns or f"{path.name.partition('.')[0]}.*" in patterns
        return is_imported or is_named or any(fnmatchcase(path.name, pattern) for pattern in wildcards)


def _is_imported(path: Path, patterns: Collection[str]) -> bool:
    return path.name.removesuffix(".py") + "/" in patterns and (path.suffix == ".py" or any(path.glob("*.py")))


def _list_entries(directory: Path) -> list[Path]:
    try:
        return sorted(path for path in directory.iterdir() if _is_selectable(path))
    except OSError as error:
        raise UsageError(f"{directory}: {error.strerror}.") from None


def _is_selectable(path: Path) -> bool:
    if path.name.startswith(".") or any(fnmatchcase(path.name, pattern) for pattern in _OUTPUT_PATTERNS):
        return False
    if path.is_symlink():  # follow it, unless its target is hidden or is an ancestor directory (a cycle)
        target = Path(os.path.realpath(path))
        ancestor = os.path.commonpath([target, path.parent.resolve()])
        if ancestor == str(target) or any(part.startswith(".") for part in target.relative_to(ancestor).parts):
            return False
    with suppress(OSError):
        if path.is_dir():
            return not any((path / marker).exists() for marker in _EXCLUDED_DIRECTORY_MARKERS)
        return path.is_file() and not _is_redirect_target(path)
    return False


def _is_redirect_target(path: Path) -> bool:
    """Return whether stdout or stderr is redirected to `path`, as in `ttme run > progress.txt`."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return False


def _list_files(
    root: Path, paths: Iterable[Path], files: FileContents, is_excluded: Callable[[Path], bool]
) -> list[Path]:
    """Expand directories. Raise UsageError if the result and `files` together exceed the limits."""
    remaining_bytes = MAX_TASK_BYTES - sum(map(len, files.values()))
    file_paths = []
    pending = list(paths)
    while pending:
        if is_excluded(path := pending.pop()):
            continue
        if path.is_dir():
            pending += _list_entries(path)
        else:
            file_paths.append(path)
            remaining_bytes -= path.stat().st_size
        if remaining_bytes < 0 or len(file_paths) + len(files) > MAX_TASK_FILES:
            raise UsageError(
                f"{root}: the task's files exceed the limit of {MAX_TASK_BYTES // MEBIBYTE} MiB or {MAX_TASK_FILES:,} "
                f"files, at {path.relative_to(root)}. Keep in that directory only what the task needs."
            )
    return sorted(file_paths)


def _read_file(path: Path) -> bytes:
    data = read_bytes(path, MAX_TASK_BYTES)
    is_python = path.suffix == ".py"  # a byte order mark or CRLF does not change its meaning
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") if is_python else data


def _is_report(name: str, data: bytes) -> bool:
    """Return whether the file is a page or figure that `ttme report` wrote."""
    return name.endswith((".html", ".htm", ".png", ".pdf")) and bool(_REPORT_PATTERN.search(data))
