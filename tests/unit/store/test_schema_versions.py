"""Opening a store whose schema version is older or newer than the current one."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ttme import TtmeError, load
from ttme.store import Store


@pytest.fixture
def old_run_directory(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "store/format_1/finished", tmp_path / "old")


def read_columns(store):
    query = "SELECT m.name, c.name, c.type, c.pk FROM sqlite_master m, pragma_table_info(m.name) c"
    with closing(store):
        return set(map(tuple, store.db.execute_sql(query)))


def test_migrated_store_has_same_columns_as_new_store(old_run_directory, tmp_path):
    migrated_store = Store.from_directory(old_run_directory, is_writable=True)
    assert read_columns(migrated_store) == read_columns(Store.create_store(tmp_path, {}))


def test_newer_schema_version_is_rejected(old_run_directory):
    with closing(sqlite3.connect(old_run_directory / "run.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(TtmeError, match=r"format 99.*Upgrade TTME"):
        load(old_run_directory)
