"""How a run validates and scores the values that programs return."""

import json
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from tests.support import fake_llm
from tests.support.runner import query_rows, run_ttme
from tests.support.scripted_step import make_reply_with_result, read_archive_scores, run_first_step
from ttme.tasks.catalog import PAPER_TASKS

# Each expression, and a word that its error message must contain.
INVALID_VALUES = {
    "[float('nan')] * 40": "nan",
    "[float('inf')] * 40": "inf",
    "[True, False] * 20": "bool",
    "['0.5'] * 40": "str",
    "np.full(40, 0.5 + 0j)": "complex",
    "[]": "empty",
}


def test_erdos_score_comes_from_construction_not_reported_value(build_short_run, server):
    heights = [0.3] * 10 + [0.7] * 20 + [0.3] * 10
    exact_score = PAPER_TASKS["erdos"].compute_exact_score(heights)
    values = [f"{heights}, {exact_score - 9e-5}, 40", f"{heights}, {exact_score}, 40.9999999999", f"{heights}, 0.1, 40"]
    replies = [fake_llm.format_code_block(f"def run():\n    return {value}") for value in values]
    candidates, run_directory = run_first_step(build_short_run, server, "tttdiscover", "erdos", replies)
    within_tolerance, fractional_size, outside_tolerance = candidates
    assert within_tolerance["score"] == pytest.approx(exact_score, abs=1e-14)
    assert max(read_archive_scores(run_directory)) == pytest.approx(-exact_score, abs=1e-14)
    distill_calls = query_rows(run_directory, "SELECT prompt FROM calls WHERE operation = 'distill'")
    assert f"to {exact_score:.10f}" in distill_calls[0]["prompt"]
    assert "shape" in fractional_size["error"] and "mismatch" in outside_tolerance["error"]


@pytest.mark.parametrize(
    ("framework", "task"),
    [("tttdiscover", "demo"), ("tttdiscover", "erdos"), ("tttdiscover", "ac1"), ("thetaevolve", "ac3")],
)
def test_non_real_values_are_invalid_and_the_run_continues(framework, task, build_short_run, server):
    replies = [make_reply_with_result(framework, task, value) for value in INVALID_VALUES]
    candidates, run_directory = run_first_step(build_short_run, server, framework, task, replies, steps=2)
    for row, keyword in zip(candidates, INVALID_VALUES.values(), strict=True):
        assert row["score"] is None and row["error"].startswith("Invalid result")
        if framework == "tttdiscover":
            assert keyword in row["error"].lower()
    assert len(query_rows(run_directory, "SELECT * FROM steps")) == 2


@pytest.mark.parametrize("task", ["ac1", "ac2"])
def test_clipped_or_unarchived_best_construction_verifies(task, build_short_run, server):
    long_heights = "((np.arange(9000) + 500.0) ** -0.5).tolist()"  # longer than upstream's archive accepts
    clipped_heights = "[-5.0, 2000.0, 600.0, 500.0, 400.0, 400.0]"
    values = [clipped_heights, long_heights, "np.ones(2000)", "(1.0, 2.0)", "[0.0] * 9000"]
    replies = [make_reply_with_result("tttdiscover", task, value) for value in values]
    candidates, run_directory = run_first_step(build_short_run, server, "tttdiscover", task, replies)
    compute_score = PAPER_TASKS[task].compute_exact_score
    expected = [compute_score([0, 1000, 600, 500, 400, 400]), compute_score(eval(long_heights, {"np": np}))]
    scores = [row["score"] for row in candidates]
    assert scores[:2] == pytest.approx(expected, rel=1e-12) and scores[2:] == [None] * 3
    assert "not an array" in candidates[2]["error"] and not query_rows(run_directory, "SELECT * FROM incidents")
    verified = json.loads(run_ttme("verify", task, run_directory / "best_construction.json", "--json").out)
    assert verified["score"] == (min if task == "ac1" else max)(expected)


def install_reward_assertions():
    """Assert for each result that TTME's reward equals upstream's, and that NumPy is limited to one thread."""
    from ttme.search.step import Step

    report_result = Step.report_result

    def check_and_report(step, position, result):
        evaluator = sys.modules["slime.rollout.sglang_rollout"].ttme_hook._evaluator
        if result.score is not None:
            assert evaluator.build_metrics(result, {})["rl_normalized_reward"] == result.metrics["rl_normalized_reward"]
        assert {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]} == {1}
        report_result(step, position, result)

    Step.report_result = check_and_report


def test_recomputed_reward_matches_upstream_on_one_thread(build_short_run):
    argv, run_directory = build_short_run("thetaevolve", "ac3", steps=1, parents=1, arm="none", budget=3)
    run_ttme(*argv, initializer=install_reward_assertions)
    assert query_rows(run_directory, "SELECT count(score) AS valid_count FROM candidates")[0]["valid_count"]
