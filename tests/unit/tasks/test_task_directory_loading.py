"""Loading and validation of a task directory."""

import pytest

from tests.support.user_tasks import (
    CONFIG,
    EVALUATOR,
    PROGRAM,
    create_evaluator,
    load_task,
    write_task_directory,
)
from ttme.evaluation.result import EvaluationResult
from ttme.exceptions import UsageError
from ttme.tasks import file_selection


@pytest.fixture
def build_task(tmp_path):
    return lambda **overrides: load_task(write_task_directory(tmp_path / "problem", **overrides))


def test_statement_lists_functions_that_must_not_be_renamed(build_task):
    def build_statement(program):
        return create_evaluator(build_task(initial_program_py=program)).build_statement(EvaluationResult(program))

    seed_program = PROGRAM.replace("def guess", "def unreferenced(): ...\ndef guess")
    assert build_statement(seed_program).endswith("Keep the name and arguments of `guess`.")
    assert build_statement(seed_program.replace("EVOLVE-BLOCK", "")).endswith(
        "Keep the name and arguments of `answer`."
    )


def test_numbered_directory_name_includes_parent_directory(tmp_path):
    (tmp_path / "packing").mkdir()
    assert load_task(write_task_directory(tmp_path / "packing" / "11")).name == "packing-11"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluator_py": None}, "has no evaluator.py"),
        ({"initial_program_py": None, "initial_py": "x = 1"}, "has no initial_program.py.*It has initial.py"),
        ({"initial_program_py": None, "initial_program_rs": "a", "initial_program_c": "b"}, "several seeds"),
        ({"config_yaml": "file_suffix: /../x"}, "file_suffix: String should match"),
        ({"config_yaml": "language: '```'"}, "language: String should match"),
        ({"evaluator_py": "def score(path): ..."}, "does not define evaluate"),
        ({"evaluator_py": "\ndef evaluate(:"}, "evaluator.py, line 2: SyntaxError"),
        ({"initial_program_py": "# EVOLVE-BLOCK-START\nx = 1"}, "needs an EVOLVE-BLOCK-END"),
        ({"config_yaml": "a: 1\napi_key: sk-secret: ["}, r"config.yaml, line 2: not YAML(?!.*secret)"),
        ({"config_yaml": "evaluator: {timeout: soon}"}, "evaluator.timeout: Input should be a valid number"),
        ({"config_yaml": "evaluator:\n  timeout:10"}, "evaluator should be a mapping"),
        ({"initial_program_py": "\n"}, "initial_program.py is empty"),
        ({"config_yml": CONFIG}, "both config.yaml and config.yml"),
    ],
)
def test_invalid_task_directory_error_names_the_cause(build_task, overrides, message):
    with pytest.raises(UsageError, match=message):
        build_task(**overrides)


def test_size_limit_applies_only_to_referenced_files(build_task, tmp_path):
    with (write_task_directory(tmp_path / "problem") / "huge.bin").open("wb") as file:
        file.truncate(file_selection.MAX_TASK_BYTES + 1)
    assert "huge.bin" not in build_task().user_task.files
    with pytest.raises(UsageError, match=r"limit of 256 MiB.*huge\.bin"):
        build_task(evaluator_py=f"{EVALUATOR}DATA = 'huge.bin'")
