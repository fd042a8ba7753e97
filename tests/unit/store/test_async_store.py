"""Deferred transactions: their order, their commit without a later transaction, and their failure."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from tests.integration.execution.jobs import wait_until
from ttme import TtmeError
from ttme.store import Store, async_store
from ttme.store.async_store import AsyncStore


@pytest.fixture
def store(tmp_path):
    with closing(AsyncStore(Store.create_store(tmp_path, {}))) as store:
        yield store


def read_blob_count(directory):
    with closing(Store.from_directory(directory)) as reader:
        return reader.db.fetch_value("SELECT count(*) FROM blobs")


def test_deferred_actions_commit_in_order_with_the_next_transaction(store, tmp_path, monkeypatch):
    monkeypatch.setattr(async_store, "MAX_DEFERRAL_SECONDS", 3600)
    digests = []
    for text in "ab":
        store.defer_transaction(lambda store, text=text: digests.append(store.blobs.put_text(text)))
    assert read_blob_count(tmp_path) == 0
    assert asyncio.run(store.run_transaction(lambda store: list(map(store.blobs.get_text, digests)))) == ["a", "b"]
    assert read_blob_count(tmp_path) == 2


def test_deferred_action_commits_after_the_delay(store, tmp_path):
    store.defer_transaction(lambda store: store.blobs.put_text("a"))
    assert asyncio.run(wait_until(lambda: read_blob_count(tmp_path))) == 1


def test_close_commits_deferred_actions(store, tmp_path, monkeypatch):
    monkeypatch.setattr(async_store, "MAX_DEFERRAL_SECONDS", 3600)
    store.defer_transaction(lambda store: store.blobs.put_text("a"))
    store.close()
    assert read_blob_count(tmp_path) == 1


def test_nothing_is_written_after_a_deferred_action_fails(store, tmp_path):
    def fail_write(_):
        raise sqlite3.OperationalError("database or disk is full")

    store.defer_transaction(fail_write)
    for _ in range(2):
        with pytest.raises(TtmeError, match="disk is full"):
            asyncio.run(store.run_transaction(lambda store: store.blobs.put_text("a")))
    with pytest.raises(TtmeError, match="disk is full"):
        store.defer_transaction(lambda store: store.blobs.put_text("b"))
    assert read_blob_count(tmp_path) == 0
