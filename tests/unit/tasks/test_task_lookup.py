import pytest

from tests.support.user_tasks import load_task
from ttme.exceptions import UsageError


def test_unknown_task_name_suggests_closest_match():
    with pytest.raises(UsageError, match="Did you mean erdos"):
        load_task("Erdős")


def test_missing_task_file_is_reported():
    with pytest.raises(UsageError, match=r"absent\.py: No such file"):
        load_task("absent.py")
