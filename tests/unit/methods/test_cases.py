import pytest

from tests.unit.methods.fakes import PARENT, make_outcome
from ttme.methods.ttme.cases import select_cases
from ttme.methods.types import Parent


@pytest.mark.parametrize("code", ["x = 1", "x=1  # faster\n\n", '"""A new plan."""\nx = (1)'])
def test_unchanged_code_with_a_better_score_is_not_selected(code):
    assert select_cases([make_outcome(0, code=code)], True, 12) == []


@pytest.mark.parametrize("parent", [Parent("p", "", 1.0), Parent("p", "x = 1", None)])
def test_parent_without_code_or_score_yields_no_case(parent):
    assert select_cases([make_outcome(0, parent)], True, 12) == []


def test_improvement_respects_maximize():
    lower, equal, higher, invalid = (make_outcome(n, score=score) for n, score in enumerate([0.5, 1.0, 2.0, None]))
    assert select_cases([lower, equal, higher, invalid], True, 12) == [higher]
    assert select_cases([lower, equal, higher, invalid], False, 12) == [lower]


def test_cases_are_ranked_interleaved_by_parent_and_deduplicated():
    other_parent = Parent("q", "y = 1", 1.0)
    best, duplicate, second = (
        make_outcome(0, score=9),
        make_outcome(1, score=8, code="x = 2  # again"),
        make_outcome(2, PARENT, 7),
    )
    other_child = make_outcome(3, other_parent, 2)
    assert select_cases([other_child, second, duplicate, best], True, 12) == [best, other_child, second]
    assert select_cases([other_child, second, duplicate, best], True, 2) == [best, other_child]
