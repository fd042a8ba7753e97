"""Serializes a paper task's result as plain data, preserving the types that upstream's verifiers distinguish."""

from array import array
from collections import deque
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np

_TUPLE, _ARRAY, _SCALAR, _HUGE_INT, _OTHER = range(5)
_NUMERIC_KINDS = "biufc"


def pack_value(value: Any) -> bytes:
    return msgpack.packb(value, default=_encode_extension, strict_types=True, unicode_errors="replace")


def unpack_value(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_decode_extension)


def _encode_extension(value: Any) -> Any:
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else msgpack.ExtType(_HUGE_INT, b"")
    if isinstance(value, list):
        return list(value)
    if isinstance(value, tuple | range | deque | array):
        return msgpack.ExtType(_TUPLE, pack_value(list(value)))
    if isinstance(value, np.ndarray | np.generic | complex):
        return _encode_array(np.asarray(value), _ARRAY if isinstance(value, np.ndarray) else _SCALAR)
    if hasattr(value, "tolist"):  # for example, a torch tensor
        return _encode_array(np.asarray(value.tolist()), _ARRAY)
    return msgpack.ExtType(_OTHER, type(value).__name__.encode())


def _encode_array(numbers: Any, type_code: int) -> Any:
    if numbers.dtype.kind not in _NUMERIC_KINDS:
        return numbers.tolist()
    return msgpack.ExtType(type_code, pack_value([numbers.dtype.str, list(numbers.shape), numbers.tobytes()]))


def _decode_extension(type_code: int, data: bytes) -> Any:
    if type_code == _TUPLE:
        return tuple(unpack_value(data))
    if type_code == _HUGE_INT:
        return 2**64
    if type_code == _OTHER:
        return _create_placeholder_type(data[:40].decode(errors="replace"))()
    dtype, shape, content = unpack_value(data)
    if np.dtype(dtype).kind not in _NUMERIC_KINDS or np.prod(np.maximum(shape, 1.0)) > max(len(content), 1):
        raise ValueError("not an array of numbers")
    numbers = np.frombuffer(content, dtype).reshape(shape)
    return numbers if type_code == _ARRAY else numbers[()]


@lru_cache(maxsize=64)
def _create_placeholder_type(name: str) -> type:
    """Return an empty class called `name`, so that a validation error can name the original type."""
    return type(name, (), {})
