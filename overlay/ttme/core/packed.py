"""Constructions as MessagePack bytes. A step holds hundreds, and as Python lists they use four times the memory."""

from dataclasses import dataclass
from typing import Any, Self

import msgpack


@dataclass(frozen=True)
class PackedData:
    """A serialized JSON value. `data` has the same encoding as in the store."""

    data: bytes

    @classmethod
    def from_value(cls, value: Any) -> Self:
        return cls(msgpack.packb(value))

    def to_value(self) -> Any:
        return msgpack.unpackb(self.data)
