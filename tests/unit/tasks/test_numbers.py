import math

import numpy as np
import pytest

from ttme.tasks.catalog import PAPER_TASKS
from ttme.tasks.numbers import MAX_NUMBERS, check_numbers

INVALID_CONSTRUCTIONS = [
    ([1.0, math.nan], r"item \[1\] is nan"),
    ([math.inf, -math.inf], r"item \[0\] is inf"),
    ([[1.0], [2.0, True]], r"item \[1\]\[1\] is a bool"),
    (["0.5"], "a str"),
    ([1j], "a complex"),
    ([None], "is None"),
    (None, "the construction is None"),
    ({"a": 1}, "a dict"),
    ([], "empty list"),
    ([[1], []], r"item \[1\] is an empty list"),
    ([1, 2**63], "64 bits"),
    ([math.nan, 10**400], "is nan"),
    ([0.5, -(10**400)], "64 bits"),
]


@pytest.mark.parametrize("task", PAPER_TASKS)
@pytest.mark.parametrize(("construction", "reason"), INVALID_CONSTRUCTIONS)
def test_every_task_rejects_values_other_than_finite_numbers(task, construction, reason):
    with pytest.raises(ValueError, match=reason):
        PAPER_TASKS[task].compute_exact_score(construction)


@pytest.mark.parametrize(
    "construction", [3, 0.5, [1, 2.5], [[1, 2], [3], 4], [1e308, 1e308], [-(2**63), 1e30], [np.float64(1)]]
)
def test_nested_finite_numbers_are_accepted(construction):
    assert check_numbers(construction) is None


def test_size_limit_applies_to_flat_and_nested_lists():
    check_numbers([0.0] * MAX_NUMBERS)
    for construction in [0.0] * (MAX_NUMBERS + 1), [[[0.0] * 1000] * 1000] * 1000:
        with pytest.raises(ValueError, match="more than 1,000,000"):
            check_numbers(construction)


def test_depth_limit_rejects_cyclic_list():
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    with pytest.raises(ValueError, match="nested more than"):
        check_numbers(cyclic_list)
