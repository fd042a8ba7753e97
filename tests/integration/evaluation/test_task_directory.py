"""Evaluation of single programs by a task directory's evaluator, in the sandbox."""

import pytest

from tests.support.user_tasks import (
    CONFIG,
    EVALUATOR,
    PROGRAM,
    evaluate_code,
    load_task,
    make_guess_program,
    write_task_directory,
)


@pytest.fixture
def build_task(tmp_path):
    return lambda **overrides: load_task(write_task_directory(tmp_path / "problem", **overrides))


def build_evaluator_source(expression):
    return f"def evaluate(path):\n    return {expression}"


def test_result_contains_score_metrics_and_artifacts(build_task):
    result = evaluate_code(build_task(), make_guess_program("print('hello'); return 250"))
    assert (result.score, result.metrics, result.output) == (0.25, {"value": 250}, "hello")
    assert result.assessment == "value: 250\nhint: 250 is too low"


@pytest.mark.parametrize(
    ("body", "error", "detail"),
    [
        ("return {}[3]", "KeyError: 3", "line 3: return {}[3]"),
        ("return (", "SyntaxError", "line 3"),
        ("return 'text'", "TypeError: unsupported operand", "evaluator.py, line 10"),
        ("raise SystemExit(0)", "SystemExit: 0", "line 3"),
        ("import os; os._exit(0)", "The program ended the evaluator", ""),
        ("return float('nan')", "Invalid result: the evaluator gave combined_score = nan", ""),
        ("import os; os.write(2, b'50%'); import time; time.sleep(99)", "The program was still running", "line 3"),
        ("while True: pass", "The program was still running at its time limit of 1.5 s", "line 3: while True"),
    ],
)
def test_program_error_is_reported_when_evaluator_returns_zero(build_task, body, error, detail):
    result = evaluate_code(build_task(), make_guess_program(body), budget=0.5)
    assert result.score is None and result.error.startswith(error) and detail in result.detail


@pytest.mark.parametrize(
    ("expression", "score", "error"),
    [
        ("{'combined_score': 0.0}", 0.0, ""),
        ("{'combined_score': -3, 'error': 3.0}", -3, ""),
        ("{'a': 1, 'b': 2, 'ok': True, 'note': 'x'}", 1.5, ""),
        ("{'combined_score': 0.5, 'error': 'one case failed'}", 0.5, ""),
        ("{'combined_score': 0.0, 'error': 'overlap'}", None, "overlap"),
        ("{'combined_score': -1e9, 'error': 'overlap'}", None, "overlap"),
        ("{'runs': 0.5, 'error': 'wrong shape'}", None, "wrong shape"),
        ("{'combined_score': 0.0, 'validity': 0.0}", None, "not valid"),
        ("{'combined_score': 0.0, 'artifacts': {'error_message': 'nested'}}", None, "nested"),
        ("{}", None, "gave no combined_score"),
        ("0.5", None, "not a dict of metrics"),
    ],
)
def test_evaluator_return_value_determines_score_or_error(build_task, expression, score, error):
    result = evaluate_code(build_task(evaluator_py=build_evaluator_source(expression)), PROGRAM)
    assert result.score == score and error in result.error


def test_error_of_program_in_subprocess_is_reported(build_task):
    evaluator = (
        "import subprocess, sys\ndef evaluate(path):\n"
        "    subprocess.run([sys.executable, '-c', f'import runpy; runpy.run_path({path!r})[\"answer\"]()'])\n"
        "    return {'combined_score': 0.0}"
    )
    result = evaluate_code(build_task(evaluator_py=evaluator), make_guess_program("return 1 / 0"))
    assert result.error.startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("value", "settings", "score", "stages"),
    [
        (1, "", 0.1, "a"),
        (5, "", 0.55, "ab"),
        (9, "", 99, "abc"),
        (9, "cascade_thresholds: [0.2]", 0.99, "ab"),
        (9, "cascade_evaluation: false", -1, ""),
    ],
)
def test_cascade_stages_run_while_their_thresholds_are_met(build_task, value, settings, score, stages):
    lines = ["import runpy", build_evaluator_source("{'combined_score': -1}")]
    for stage_number, (name, scale) in enumerate({"a": 0.1, "b": 0.11, "c": 11}.items(), 1):
        metrics = f"{{'combined_score': runpy.run_path(path)['answer']() * {scale}, {name!r}: 1}}"
        lines.append(f"def evaluate_stage{stage_number}(path):\n    return {metrics}")
    cascade_task = build_task(evaluator_py="\n".join(lines), config_yaml=f"evaluator: {{{settings}}}")
    result = evaluate_code(cascade_task, make_guess_program(f"return {value}"))
    assert (result.score, "".join(result.metrics)) == (pytest.approx(score), stages)


def test_task_directory_is_read_only_and_excludes_secrets(build_task, tmp_path):
    task_directory = write_task_directory(tmp_path / "problem")
    for name in (".env", ".git/config", "runs/one/run.sqlite", "runs/one/best_program.py", "data/.token"):
        (task_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (task_directory / name).write_text("sk-very-secret")
    (task_directory / "keys.yml").write_text("OPENAI_API_KEY: sk-very-secret")
    (task_directory / "alias.txt").symlink_to(task_directory / ".env")
    count_secrets = (
        "import os; print([open(f'{d}/{n}', 'rb').read() for d, _, ns in os.walk('.', followlinks=True) for n in ns]"
        ".__repr__().count('sk-very-' + 'secret'), 'timeout' in open('config.yaml').read()); return 1"
    )
    assert evaluate_code(build_task(), make_guess_program(count_secrets)).output == "0 True"
    write_target = "open('target.txt', 'w').write('1'); return 1"
    read_secret = f"return len(open({str(task_directory / '.env')!r}).read())"
    for body in (write_target, read_secret):
        assert "Error" in evaluate_code(build_task(), make_guess_program(body)).error


def test_bom_crlf_and_unrelated_files_do_not_change_the_task(build_task, tmp_path):
    def to_windows_text(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    original = build_task().user_task
    edited_config = CONFIG.replace("very", "new").replace("timeout: ", "timeout:\xa0")
    texts = {"initial_program_py": PROGRAM, "evaluator_py": EVALUATOR, "config_yml": edited_config}
    windows_directory = write_task_directory(
        tmp_path / "windows", config_yaml=None, **{name: to_windows_text(text) for name, text in texts.items()}
    )
    (windows_directory / "nohup.out").write_text("progress")
    windows_task = load_task(windows_directory)
    assert (windows_task.user_task.sha256, windows_task.user_task.seed_program, windows_task.user_task.config) == (
        original.sha256,
        original.seed_program,
        original.config,
    )
    assert evaluate_code(windows_task, windows_task.user_task.seed_program).score == 0.001
    assert build_task(target_txt="999").user_task.sha256 != original.sha256
    assert "max_iterations, llm.api_base, llm.api_key" in original.notices[0] and "secret" not in str(original.notices)
