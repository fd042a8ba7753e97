import json
from collections import Counter

import pytest

from tests.conftest import REAL_RUN
from ttme import compare, load
from ttme.core.error_groups import get_cause_hint, group_errors_by_cause


@pytest.mark.parametrize(
    "messages",
    [
        ["NameError: name 'time' is not defined", "NameError: name 'x2' is not defined"],
        ["ValueError: expected 50 heights, got shape (49,)", "ValueError: expected 50 heights, got shape (50, 2)"],
        ["Invalid result: the heights sum to 1e-05", "Invalid result: the heights sum to -489.9"],
        ["TypeError: solve() takes 1 argument", "TypeError: helper() takes 2 argument"],
    ],
)
def test_errors_that_differ_in_numbers_or_names_are_grouped(messages):
    causes = group_errors_by_cause(Counter([*messages, "KeyError: 3", "IndexError: 3"]))
    assert [message_counts.total() for message_counts in causes.values()] == [2, 1, 1] and "KeyError: 3" in causes


def test_cause_hint_names_relevant_setting():
    error_counts = Counter(
        {"ModuleNotFoundError: No module named 'numba'": 1, "ModuleNotFoundError: No module named 'jax'": 2}
    )
    assert get_cause_hint(error_counts).startswith("Programs lack jax, numba.")
    assert "--budget" in get_cause_hint(Counter(["The program was still running at its time limit of 11 s"]))
    assert get_cause_hint(Counter(["KeyError: 3"])) is None


def test_show_groups_failures_and_prints_candidate_details(run_cli):
    failures = json.loads(run_cli("show", REAL_RUN, "--json")[1])["failures"]
    assert sum(group["count"] for group in failures) == 14
    assert failures[0] == {
        "cause": "NameError: name 'time' is not defined",
        "count": 5,
        "example": "NameError: name 'time' is not defined",
        "candidate": "3-0",
        "advice": None,
        "by_branch": {"direct": 4, "guided": 1},
        "by_step": {"0": 1, "2": 2, "3": 2},
    }
    output = run_cli("show", REAL_RUN, "2-6")[1]
    titles = [line.strip("= ") for line in output.splitlines() if line.startswith("====")]
    assert titles == ["Prompt", "Direction", "Reply", "Diff", "Error"] and "guided by s1. It failed." in output
    assert json.loads(run_cli("show", REAL_RUN, "best", "--json")[1])["id"] == "5-0"
    assert "no candidate 9-9" in run_cli("show", REAL_RUN, "9-9")[2]


def test_show_and_compare_report_same_elapsed_time():
    assert compare(REAL_RUN).experiments[0].seconds == {"ttme": load(REAL_RUN).summary.seconds}
