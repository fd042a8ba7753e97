"""Which Tinker-API server a run uses, and the key that is sent to it."""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from ttme.inference.errors import format_url, read_api_key

KEY_VARIABLE = "TTME_TRAINING_API_KEY"
PLACEHOLDER_KEY = "tml-none"  # the SDK requires a key with this prefix, even for a server that checks none


def is_tinker_configured() -> bool:
    """Return whether the SDK has a key, a credential command, a stored login or a base URL."""
    if any(os.environ.get(name) for name in ("TINKER_API_KEY", "TINKER_CREDENTIAL_CMD", "TINKER_BASE_URL")):
        return True
    if not find_spec("tinker"):
        return Path("~/.tinker/credentials.json").expanduser().exists()  # where the SDK stores a login
    import tinker

    return tinker.auth.tinker_has_credentials()


@dataclass(frozen=True)
class TinkerConnection:
    """A server's URL and key. `api_key` is None where the SDK finds its own credentials."""

    base_url: str = field(repr=False)
    api_key: str | None = field(repr=False)
    is_paid_service: bool

    @classmethod
    def from_url(cls, training_url: str | None) -> Self:
        """Return the connection for `training_url`. The key of Tinker's service is never sent to that URL."""
        import tinker
        from tinker.lib.base_url import DEFAULT_BASE_URL, resolve_base_url

        url = resolve_base_url(training_url)
        if url == DEFAULT_BASE_URL:
            return cls(url, None, is_paid_service=True)
        if training_url:
            return cls(url, read_api_key(KEY_VARIABLE) or PLACEHOLDER_KEY, is_paid_service=False)
        has_credentials = os.environ.get("TINKER_API_KEY") or tinker.auth.tinker_has_credentials()
        return cls(url, None if has_credentials else PLACEHOLDER_KEY, is_paid_service=False)

    @property
    def url(self) -> str:
        """The URL for messages."""
        return format_url(self.base_url)

    def get_key(self) -> str:
        """Return the static key, or "" if there is none."""
        import tinker

        return self.api_key or tinker.auth.get_tinker_token() or os.environ.get("TINKER_API_KEY", "")
