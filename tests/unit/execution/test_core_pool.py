import tempfile

import pytest

from ttme.exceptions import TtmeError, UsageError
from ttme.execution.pool.cores import CorePool, get_pool_directory


def test_world_writable_pool_directory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    get_pool_directory().chmod(0o777)
    with pytest.raises(TtmeError, match="not a private directory"):
        CorePool(None)


def test_zero_core_count_is_rejected():
    with pytest.raises(UsageError, match="at least 1"):
        CorePool(0)
