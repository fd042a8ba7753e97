"""Job directories, and the cache of shared files that they link to."""

import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ttme.exceptions import TtmeError
from ttme.execution.sandbox.environment import STARTUP_DIRECTORY, TEMP_DIRECTORY
from ttme.execution.types import Bundle, Job

_STARTUP_SOURCE = (Path(__file__).parents[1] / "sandbox" / "startup.py").read_bytes()
_STARTUP_FILE = f"{STARTUP_DIRECTORY}/sitecustomize.py"
_MIN_ENTRY_BYTES = 4096  # so that the disk limit also bounds the number of files
_MAX_PATH_LENGTH = 1500  # so that it also bounds the directory depth


def ensure_private_directory(directory: Path) -> Path:
    """Create `directory` if it is missing, as after a temporary file cleanup. Raise TtmeError if it is not private."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise TtmeError(f"{directory} is not a private directory that you own. Remove it, or point TMPDIR elsewhere.")
    return directory


def create_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    directory.mkdir(mode=0o700)
    write_job_files(directory, files)


def write_job_files(directory: Path, files: Mapping[str, bytes]) -> None:
    write_files(directory, {**files, _STARTUP_FILE: _STARTUP_SOURCE})


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of the job directory `directory` and of its TEMP_DIRECTORY."""
    return [*os.scandir(directory), *os.scandir(directory / TEMP_DIRECTORY)]


def remove_entries(directory: Path, kept_paths: Container[str]) -> None:
    for entry in list_entries(directory):
        if entry.path not in kept_paths:
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    for parent in {name.rpartition("/")[0] for name in map(_validate_relative_path, files)}:
        (directory / parent).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        with open(f"{directory}/{name}", "wb") as file:  # noqa: PTH123 (pathlib measurably slows every job)
            file.write(data)


def link_bundle(directory: Path, bundle: Path, mount_path: Path) -> None:
    """Symlink each entry of `bundle` into `directory`, unless the job has an entry with that name."""
    for entry in bundle.iterdir():
        with suppress(FileExistsError):
            (directory / entry.name).symlink_to(mount_path / entry.name)


def has_missing_files(directory: Path, names: Iterable[str]) -> bool:
    return not all(os.path.lexists(f"{directory}/{name}") for name in (*names, _STARTUP_FILE))


def _validate_relative_path(name: str) -> str:
    if not name or name.startswith("/") or ".." in name.split("/"):
        raise TtmeError(f"A job names {name!r}, which is not a path inside its directory.")
    return name


def exceeds_size(directory: Path, max_bytes: int) -> bool:
    """Return whether `directory` is larger than `max_bytes`, or the program has made it impossible to measure."""
    pending = [str(directory)]
    while pending and max_bytes >= 0:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    max_bytes -= max(status.st_size, status.st_blocks * 512, _MIN_ENTRY_BYTES)
                    if max_bytes < 0 or len(entry.path) - len(str(directory)) > _MAX_PATH_LENGTH:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            return True
    return max_bytes < 0


def check_free_disk_space(directory: Path, size_bytes: int) -> None:
    """Raise TtmeError if `size_bytes` cannot be allocated. Reading the free space would not detect a quota."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            os.posix_fallocate(file.fileno(), 0, size_bytes)
    except OSError as error:
        raise TtmeError(f"{directory}: {error.strerror}. Free some space, or point TMPDIR elsewhere.") from None


def collect_files(directory: Path, patterns: Iterable[str], max_bytes: int) -> dict[str, bytes] | None:
    """Return the regular files that match `patterns`, or None above `max_bytes`. All job processes must have exited."""
    files = {}
    for path in sorted({path for pattern in patterns for path in directory.glob(_validate_relative_path(pattern))}):
        name = path.relative_to(directory)
        has_symlink = os.path.realpath(path) != str(path)
        if has_symlink or name.parts[:1] == (TEMP_DIRECTORY,) or not os.access(path, os.R_OK):
            continue
        if path.is_file():
            if (max_bytes := max_bytes - path.stat().st_size) < 0:
                return None
            files[os.fsencode(name).decode(errors="replace")] = path.read_bytes()
    return files


def remove_directory(directory: Path) -> None:
    try:
        shutil.rmtree(directory)
    except (OSError, RecursionError):  # directories without permissions, or very deep ones
        if os.path.lexists(directory):
            for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
                subprocess.run([*command, directory], stderr=subprocess.DEVNULL, check=False)


class BundleCache:
    """One executor's bundles, in a directory that its launcher removes if the executor is killed."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def stage_bundle(self, job: Job) -> Job:
        """Write `job.bundle` to disk if needed. Return `job` with the bundle's path instead of its files."""
        if not job.bundle:
            return job
        path = self.directory / job.bundle.digest
        if self.is_bundle_missing(job):
            ensure_private_directory(self.directory.parent)
            write_files(path, job.bundle.files)
        return replace(job, bundle=Bundle({}, job.bundle.digest, str(path)))

    def is_bundle_missing(self, job: Job) -> bool:
        """Return whether a file of `job.bundle` is not on disk. A temporary file cleaner may have removed it."""
        bundle = job.bundle
        return bool(bundle and not all((self.directory / bundle.digest / name).exists() for name in bundle.files))

    def remove_bundles(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
