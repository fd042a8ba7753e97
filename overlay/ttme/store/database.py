"""The SQLite connection, the base class of tables, and content-addressed blob storage."""

import hashlib
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from ttme.core.packed import PackedData

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_ERRORS = (sqlite3.DatabaseError, zstd.ZstdError)

LOCK_TIMEOUT_SECONDS = 600
DiskError = sqlite3.OperationalError


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def pack_value(value: Any) -> bytes:
    return zstd.compress(msgpack.packb(value), 1)


def unpack_value(data: bytes) -> Any:
    return msgpack.unpackb(zstd.decompress(data))


class Database:
    """A SQLite connection with a rollback journal, because WAL is unsafe on the network file systems of clusters.

    An open query blocks the writer, so `execute_sql` always fetches every row.
    """

    def __init__(self, path: Path) -> None:
        self.connection = sqlite3.connect(
            path, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        self.connection.row_factory = sqlite3.Row

    @contextmanager
    def begin_transaction(self, mode: str) -> Iterator[None]:
        with self.connection:
            self.connection.execute(f"BEGIN {mode}")
            yield

    def execute_sql(self, sql: str, *parameters: Any) -> Sequence[sqlite3.Row]:
        return self.connection.execute(sql, parameters).fetchall()

    def fetch_value(self, sql: str, *parameters: Any) -> Any:
        rows = self.execute_sql(sql, *parameters)
        return rows[0][0] if rows else None

    def fetch_records[T](self, record_type: Callable[..., T], sql: str, *parameters: Any) -> list[T]:
        return [record_type(*row) for row in self.execute_sql(sql, *parameters)]

    def put_row(self, table: str, **row: Any) -> None:
        placeholders = ", ".join("?" * len(row))
        self.execute_sql(f"INSERT OR REPLACE INTO {table} ({', '.join(row)}) VALUES ({placeholders})", *row.values())


@dataclass(frozen=True)
class Table:
    """The base class for typed queries on a table, or on a group of related tables."""

    db: Database


class BlobTable(Table):
    """Deduplicated texts and constructions. Records refer to them by digest."""

    def put_text(self, text: str) -> str:
        return self._put_bytes(encode_text(text))

    def put_optional_text(self, text: str) -> str | None:
        return self.put_text(text) if text else None

    def put_data(self, value: Any) -> str:
        return self._put_bytes(msgpack.packb(value))

    def put_packed(self, value: PackedData) -> str:
        return self._put_bytes(value.data)

    def get_packed(self, digest: str | None) -> PackedData | None:
        return PackedData(self._get_bytes(digest)) if digest else None

    def get_text(self, digest: str | None) -> str:
        return self._get_bytes(digest).decode() if digest else ""

    def get_data(self, digest: str) -> Any:
        return msgpack.unpackb(self._get_bytes(digest))

    def _put_bytes(self, data: bytes) -> str:
        digest = compute_digest(data)
        if not self.db.fetch_value("SELECT 1 FROM blobs WHERE digest = ?", digest):
            self.db.put_row("blobs", digest=digest, data=zstd.compress(data, 3))
        return digest

    def _get_bytes(self, digest: str) -> bytes:
        return zstd.decompress(self.db.fetch_value("SELECT data FROM blobs WHERE digest = ?", digest))
