"""A compact form of a state's construction. Upstream's sampler needs only its length and a duplicate key."""

from dataclasses import dataclass
from typing import Any, Self

import msgpack
import numpy as np

from ttme.core.packed import PackedData
from ttme.store import Store, compute_digest


@dataclass
class CompactConstruction:
    """Held as bytes until its step ends, then only in the store. As lists, an archive would take gigabytes."""

    length: int
    key: str  # for the duplicate check
    packed: PackedData | None = None
    blob: str | None = None

    @classmethod
    def from_list(cls, construction: list[Any], packed: PackedData) -> Self:
        return cls(len(construction), hash_construction(construction), packed)

    def __len__(self) -> int:
        return self.length

    def flush_to_store(self, store: Store) -> dict[str, Any]:
        """Move the bytes to `store`, and return the constructor arguments that recreate this object."""
        if self.packed:
            self.blob = store.blobs.put_packed(self.packed)
            self.packed = None
        return {"length": self.length, "key": self.key, "blob": self.blob}


def hash_construction(construction: list[Any]) -> str:
    """Return a digest that is equal when upstream's tuple keys are: 1 equals 1.0, and 0.0 equals -0.0."""
    if isinstance(construction[0], int | float):
        return compute_digest((np.array(construction, dtype=float) + 0.0).tobytes())
    return compute_digest(msgpack.packb(construction))
