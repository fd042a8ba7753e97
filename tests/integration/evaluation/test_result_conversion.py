"""Scores and failures from the values that an evaluator returns in the sandbox."""

import pytest

from tests.support.user_tasks import load_task, make_guess_program, write_task_directory
from ttme.evaluation.loading import create_evaluator
from ttme.evaluation.sandbox_runner import SandboxRunner
from ttme.exceptions import UsageError

PASSTHROUGH_EVALUATOR = "import runpy\nimport numpy as np\nfrom fractions import Fraction\n" + (
    "def evaluate(path):\n    return runpy.run_path(path, globals())['answer']()"
)


def evaluate_after_seed(
    tmp_path, seed_expression, *expressions, evaluator_source=PASSTHROUGH_EVALUATOR, score_metric=None
):
    """Return the results of the seed, which returns `seed_expression`, and of a program for each of `expressions`."""
    seed = make_guess_program(f"return {seed_expression}")
    task = load_task(write_task_directory(tmp_path / "task", evaluator_py=evaluator_source, initial_program_py=seed))
    evaluator = create_evaluator("task", task, budget=30, score_seconds=30, python=None, score_metric=score_metric)
    programs = [make_guess_program(f"return {expression}") for expression in expressions]

    async def evaluate_programs(attempt):
        seed_result = await evaluator.evaluate_seed(attempt, seed, None)
        return [seed_result, *[await evaluator.evaluate_program(attempt, program, None) for program in programs]]

    return SandboxRunner().run_attempt(evaluate_programs)


def test_scores_are_converted_in_the_sandbox(tmp_path):
    values = ["np.array([0.14])", "Fraction(7, 50)", "(0.14,)", "0.14 + 0j", "0.14 + 1j", "np.array([0.14, 2])"]
    expressions = [f"{{'combined_score': {value}, 'evaluations': 100}}" for value in values] + ["{'evaluations': 100}"]
    _, *results = evaluate_after_seed(tmp_path, "{'combined_score': 0.1, 'evaluations': 1}", *expressions)
    assert [result.score for result in results] == [0.14] * 4 + [None] * 3
    assert "gave no combined_score, only evaluations" in results[-1].error


@pytest.mark.parametrize(("stage2_score", "expected"), [("0.2", 0.2), ("[0.2, 0.3]", None)])
def test_numpy_score_passes_threshold_and_next_stage_replaces_it(tmp_path, stage2_score, expected):
    stages = "\ndef evaluate_stage1(path):\n    return {'combined_score': np.float32(0.9)}\nevaluate_stage2 = evaluate"
    expression = f"{{'combined_score': {stage2_score}}}"
    _, result = evaluate_after_seed(
        tmp_path, "{'combined_score': 0.1}", expression, evaluator_source=PASSTHROUGH_EVALUATOR + stages
    )
    assert result.score == expected


@pytest.mark.parametrize(("score_metric", "expected_scores"), [(None, [3, 5, 5]), ("points", [5, 9, 9])])
def test_score_without_combined_score_uses_seed_metrics_and_failure_flags(tmp_path, score_metric, expected_scores):
    valid = [{"points": 9, "valid_solution": 1}, {"points": 9, "valid_solution": 1, "penalty": 1e6}]
    failing = [
        {"points": 2209, "valid_solution": 0},
        {"points": 2209, "valid_solution": False},
        {"points": 2209, "valid_solution": 1, "error": "overlap"},
        {"error": 1.0},
        {"valid_solution": 1, "seconds": 99},
    ]
    seed = {"points": 5, "valid_solution": 1}
    results = evaluate_after_seed(tmp_path, seed, *valid, *failing, score_metric=score_metric)
    assert [result.score for result in results] == expected_scores + [None] * len(failing)
    assert results[0].averaged_metrics == (() if score_metric else ("points", "valid_solution"))
    assert "reports valid_solution = 0" in results[3].error


def test_unknown_score_metric_error_lists_available_metrics(tmp_path):
    with pytest.raises(UsageError, match="gave no pionts, only points, speed"):
        evaluate_after_seed(tmp_path, {"points": 5, "speed": 1}, score_metric="pionts")


@pytest.mark.parametrize(
    "source",
    [
        "import initial_program\ndef evaluate(path):\n    return {'combined_score': initial_program.answer()}",
        "import initial_program, random\ndef evaluate(path):\n    print(path)\n"
        "    return {'combined_score': initial_program.answer() + random.SystemRandom().random() / 9}",
        "def evaluate(path):\n    return {'combined_score': 0.5}",
    ],
)
def test_evaluator_that_ignores_the_program_is_rejected(tmp_path, source):
    with pytest.raises(UsageError, match="does not evaluate the file at its program_path"):
        evaluate_after_seed(tmp_path, 1, evaluator_source=source)


def test_evaluator_may_compare_program_with_seed(tmp_path):
    source = (
        "import initial_program, runpy\ndef evaluate(path):\n"
        "    return {'combined_score': runpy.run_path(path)['answer']() / initial_program.answer()}"
    )
    assert [result.score for result in evaluate_after_seed(tmp_path, 2, 6, evaluator_source=source)] == [1, 3]


def test_handled_exceptions_call_no_hook_and_do_not_mask_program_error(tmp_path):
    source = """\
import runpy, sys
def evaluate(path):
    try:
        value = runpy.run_path(path)["answer"]()
    except KeyError:
        value = 0
    calls = []
    sys.setprofile(lambda frame, event, argument: event == "call" and calls.append(frame))
    for index in range(1000):
        try:
            {}[index]
        except KeyError:
            pass
        try:
            1 / 0
        except Exception:
            pass
    sys.setprofile(None)
    return {"combined_score": value, "calls": len(calls)}
"""
    seed, failing = evaluate_after_seed(tmp_path, 1, "{}['missing']", evaluator_source=source)
    assert seed.metrics == {"calls": 0} and failing.error == "KeyError: 'missing'"
