"""A checkout's metadata. It is stored under .git, so it is moved or deleted with the checkout."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ttme.exceptions import TtmeError
from ttme.utils.files import write_atomically


@dataclass(frozen=True)
class CheckoutRecord:
    """The origin of a checkout, and the patches that were applied to it."""

    source: str  # without credentials
    commit: str
    pin: str  # the lock's commit at the time; if it equals `commit`, the checkout follows the lock
    head: str  # the commit itself, or for a release the local commit that holds its files
    patches: list[str]  # their SHA-256
    written: dict[str, str]  # the blob id of each patched file, to distinguish the patches from a user's edits

    @classmethod
    def from_directory(cls, directory: Path) -> "CheckoutRecord":
        try:
            return cls(**json.loads((directory / ".git/ttme.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            hint = "Move it away, and run `ttme bootstrap`."
            raise TtmeError(f"{directory} is not a checkout that bootstrap made, or is damaged. {hint}") from None

    def write_file(self, directory: Path) -> None:
        write_atomically(directory / ".git/ttme.json", json.dumps(asdict(self), indent=2).encode())
