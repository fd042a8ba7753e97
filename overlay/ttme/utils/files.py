"""Size-limited reads of user files, atomic and durable writes, and TTME's data and cache directories."""

import os
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ttme.exceptions import UsageError

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
MEBIBYTE = 2**20


def get_cache_directory() -> Path:
    """Return the per-user directory for checkouts and environments: $TTME_HOME, or else ttme in the XDG cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TTME_HOME") or cache / "ttme").expanduser().absolute()


def make_path_absolute(path: str) -> str:
    """Expand `~` and normalize `path`, but keep its symbolic links. Raise ValueError if it is empty."""
    if not path or "\0" in path:
        raise ValueError(f"{path!r} is not a path")
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (pathlib keeps "..", and may raise)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path}: larger than the limit of {max_bytes // MEBIBYTE} MiB.")
    return data


def read_text(path: Path, max_bytes: int = MEBIBYTE) -> str:
    try:
        text = read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, max_bytes: int = MEBIBYTE) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path, max_bytes))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}.") from None
    if not values:
        raise UsageError(f"{path} sets nothing.")
    return values


def sync_to_disk(*paths: Path) -> None:
    """Call fsync on each file or directory, so that it survives a power failure."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, then rename it to `path`."""
    temp_path = path.with_name(f".{path.name}.partial")
    shutil.rmtree(temp_path) if temp_path.is_dir() else temp_path.unlink(missing_ok=True)
    yield temp_path
    temp_path.replace(path)


def write_atomically(path: Path, data: bytes) -> None:
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(data)
