"""Which files and metrics are hidden from the search, and which edits of a task concern only its holdout."""

import pytest

from tests.support.user_tasks import EVALUATOR, load_task, write_task_directory
from tests.unit.tasks.test_file_selection import write_files
from ttme.evaluation.evaluator_output import EvaluatorOutput, ScoreRule
from ttme.evaluation.result import EvaluationResult
from ttme.execution.harness.metrics import convert_metrics
from ttme.tasks.holdout import differs_only_in_holdout

HOLDOUT_FUNCTION = "def evaluate_holdout(path):\n    return 1\n"


@pytest.mark.parametrize("code", ["", "import os; os.listdir()", "FILES = ['holdout', 'data', 'alias', '*.csv']"])
@pytest.mark.parametrize("function", [HOLDOUT_FUNCTION, ""])
def test_search_files_never_include_held_out_data(tmp_path, code, function):
    write_task_directory(tmp_path, evaluator_py=f"{EVALUATOR}{code}\n{function}")
    write_files(tmp_path, {"holdout/a.csv": "secret", "data/test/b.csv": "secret", "data/train.csv": "public"})
    (tmp_path / "holdout/more").symlink_to("../data/test")
    (tmp_path / "alias").symlink_to("holdout")
    (tmp_path / "data/link.csv").symlink_to("../holdout/a.csv")
    task = load_task(tmp_path)
    assert b"secret" not in task.user_task.files.values()
    assert ("data/train.csv" in task.user_task.files) == bool(code)
    if function:
        assert task.holdout.files["holdout/a.csv"] == task.holdout.files["holdout/more/b.csv"] == b"secret"
    else:
        assert not task.holdout and "no job can read holdout/" in task.user_task.notices[-1]


def test_holdout_beside_a_nested_evaluator_is_held_out(tmp_path):
    write_task_directory(tmp_path, evaluator_py=None)
    write_files(tmp_path, {"evaluator/evaluator.py": EVALUATOR + HOLDOUT_FUNCTION, "evaluator/holdout/a.csv": "x"})
    task = load_task(tmp_path)
    assert task.holdout.files.keys() - task.user_task.files.keys() == {"evaluator/holdout/a.csv"}


@pytest.mark.parametrize(
    ("metrics", "artifacts", "expected"),
    [
        ({"private": {"x": [1, float("nan")], "error": "text"}}, {}, {"x": [1, "nan"], "error": "text"}),
        ({"private": 9}, {}, {"private": 9}),
        ({"private": "text"}, {}, {"private": "text"}),
        ({}, {"private": {"x": 9}}, {"x": 9}),
    ],
)
def test_private_entry_is_in_neither_the_mean_nor_the_assessment(metrics, artifacts, expected):
    stage = {"metrics": convert_metrics({"a": 1, "b": 3} | metrics, []), "artifacts": artifacts, "caught": None}
    result = EvaluatorOutput(stages=[stage]).to_result(EvaluationResult(""), "", ScoreRule(None, ()), is_seed=True)
    assert (result.score, result.assessment, result.private_metrics) == (2, "a: 1; b: 3", expected)


OLD_SOURCE = "from math import pi\nLIMIT = 3\ndef evaluate(path):\n    return max(LIMIT, pi)\n"


@pytest.mark.parametrize(
    ("new_source", "expected"),
    [
        (OLD_SOURCE.replace("import pi", "import e, pi") + "import json\nDATA = 1\ndef read(): ...\n", True),
        (OLD_SOURCE + "LIMIT = 4\n", False),
        (OLD_SOURCE + "from numpy import max\n", False),
        (OLD_SOURCE + "print(1)\n", False),
        (OLD_SOURCE.replace("max", "min"), False),
        (OLD_SOURCE.replace("LIMIT = 3\n", ""), False),
    ],
)
def test_only_additions_count_as_a_change_of_the_holdout(new_source, expected):
    assert differs_only_in_holdout(OLD_SOURCE, new_source + HOLDOUT_FUNCTION) == expected
