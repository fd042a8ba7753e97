"""A method file's own options: the `method.KEY` settings."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any


class MethodOptions(Mapping[str, Any]):
    """A read-only mapping that records which options were read, so that a run can report a misspelled one."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})
        self.unread_names = set(self._values)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(f"method.{name} is not set. Pass --set method.{name}=VALUE")
        self.unread_names.discard(name)
        return copy(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
