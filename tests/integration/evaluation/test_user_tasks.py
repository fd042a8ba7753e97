"""End-to-end runs of task directories, and of task files that use local modules and data."""

import json
import re
import shutil
import venv
from pathlib import Path

import pytest

from tests.support import fake_llm
from tests.support.runner import read_candidate_prompts, read_full_state, run_standalone_program, run_ttme
from tests.support.user_tasks import EVALUATOR, generate_guess_answer, make_guess_program, write_task_directory
from ttme import load

EXAMPLES = Path(__file__).parents[3] / "examples"
TASK = """
import json
from pathlib import Path
from weights import compute_weight

DESCRIPTION = "Name a heavy animal."
MAXIMIZE = True
SEED_PROGRAM = '''
def solve(previous):
    print('seed output')
    return {'animal': 'ant', 'count': 1, 'tame': None}
'''
WEIGHTS = json.loads((Path(__file__).parent / "masses.json").read_text())

def score(choice):
    return {"score": compute_weight(WEIGHTS, choice), "legs": 6, "feedback": f"{choice['animal']} is light"}
"""


@pytest.fixture
def task_file(tmp_path, server):
    def generate_answer(prompt, rng):
        if fake_llm.detect_operation(prompt) != "generate":
            return fake_llm.generate_answer(prompt, rng)
        body = "def solve(previous):\n    count = previous['count'] + np.random.randint(1, 99)"
        body += "\n    return previous | {'animal': 'cow', 'count': count}"
        body += f"\n    {rng.random()}"
        return (
            fake_llm.format_diff("def solve(previous):", body)
            if "SEARCH/REPLACE" in prompt
            else fake_llm.format_code_block(body)
        )

    server.generate_answer = generate_answer
    (task_directory := tmp_path / "zoo").mkdir()
    (task_directory / "weights.py").write_text(
        "def compute_weight(weights, choice):\n    return weights[choice['animal']] * choice['count']"
    )
    (task_directory / "masses.json").write_text('{"ant": 1, "cow": 600}')
    (task_directory / "unreferenced.txt").write_text("original")
    (task_directory / "animals.py").write_text(TASK)
    return task_directory / "animals.py"


def test_task_directory_runs_resumes_and_reruns_after_deletion(framework, build_short_run, server, tmp_path):
    server.generate_answer = generate_guess_answer
    task_directory = write_task_directory(tmp_path / "problem")
    argv, run_directory = build_short_run(framework, task_directory, steps=2, memory__interval=1)
    process = run_ttme(*argv)
    assert "llm.api_base" in process.err and "verified" not in process.out
    summary = load(run_directory).summary
    assert (summary.task, summary.seed_score, summary.best.verified) == ("problem", 0.001, False)
    assert summary.best.score > 0.5 and summary.best.construction is None
    first_prompt = read_candidate_prompts(run_directory)[0]
    assert all(text in first_prompt for text in ("Guess the {number}.", "1 is too low", "within 7 seconds"))
    candidates = load(run_directory).candidates
    assert "KeyError: 3" in {candidate["error"] for candidate in candidates}
    valid_candidates = [candidate for candidate in candidates if candidate["valid"]]
    assert all(candidate["metrics"] == {"value": round(candidate["score"] * 1000)} for candidate in valid_candidates)
    distill_prompts = [call["prompt"] for call in load(run_directory).calls if call["operation"] == "distill"]
    assert any("KeyError: 3" in prompt for prompt in distill_prompts)
    assert not any(b"very-secret" in path.read_bytes() for path in run_directory.rglob("*") if path.is_file())

    argv, resumed_directory = build_short_run(framework, task_directory, steps=1, name="resumed", memory__interval=1)
    run_ttme(*argv)
    run_ttme(*argv, "--steps", 2)
    assert read_full_state(resumed_directory) == read_full_state(run_directory)
    shutil.rmtree(task_directory)
    (run_directory / "task" / "plot.png").write_text("written by best_program.py")
    rerun_result = json.loads(run_ttme("rerun", run_directory, "--json").out)
    assert rerun_result["valid"] and rerun_result["score"] == rerun_result["recorded"] == summary.best.score
    run_standalone_program(summary.best.program, tmp_path)


def test_noisy_best_score_is_reported_as_a_mean(build_short_run, server, tmp_path):
    server.generate_answer = lambda *_: fake_llm.format_code_block(
        "def guess():\n    import os; return 2 + 2**23 + int.from_bytes(os.urandom(2))"
    )
    task_directory = write_task_directory(tmp_path / "problem")
    argv, run_directory = build_short_run("tttdiscover", task_directory, steps=1, parents=1, candidates=2, arm="none")
    assert "the score is noisy" in run_ttme(*argv).err
    best = load(run_directory).best
    assert best.score not in [candidate["score"] for candidate in load(run_directory).candidates]
    assert best.score == pytest.approx(2**23 / 1000, abs=66) and best.draw_count >= 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluator_py": "import no_such_package\n" + EVALUATOR}, "no_such_package.*\n.*--python PATH"),
        ({"initial_program_py": make_guess_program("import no_such_package")}, "no_such_package.*\n.*--python PATH"),
        ({"evaluator_py": "evaluate = lambda _: {'combined_score': 0, 'error': 'No module named x'}"}, "--python PATH"),
        ({"target_txt": None}, "FileNotFoundError.*target.txt"),
    ],
)
def test_failing_seed_stops_run_before_any_request(build_short_run, server, tmp_path, overrides, message):
    argv, _ = build_short_run("tttdiscover", write_task_directory(tmp_path / "problem", **overrides))
    for extra_argv in ([], ["--dry-run"]):
        assert re.search(message, run_ttme(*argv, *extra_argv, expected_code=2).err)
    assert not server.requests


def test_search_starts_from_invalid_seed_that_has_a_score(framework, build_short_run, server, tmp_path):
    branch = "    if value == 1:\n        return {'combined_score': 0.0, 'error': 'one is too few'}\n    return Eval"
    task_directory = write_task_directory(
        tmp_path / "problem", evaluator_py=EVALUATOR.replace("    return Eval", branch)
    )
    server.generate_answer = generate_guess_answer
    argv, run_directory = build_short_run(framework, task_directory, arm="none", steps=1, parents=1, candidates=3)
    stderr = run_ttme(*argv).err
    assert "the seed runs and scores 0, but is not valid: one is too few" in stderr and "noisy" not in stderr
    assert all("one is too few" in prompt for prompt in read_candidate_prompts(run_directory))
    assert load(run_directory).summary.seed_score == 0 < load(run_directory).best.score


def test_example_task_directory_improves_on_its_seed(build_short_run, server):
    code = "def schedule(jobs):\n    return sorted(range(len(jobs)), key=lambda n: jobs[n][0] / jobs[n][2])"
    server.generate_answer = lambda *_: fake_llm.format_code_block(code)
    argv, run_directory = build_short_run(
        "tttdiscover", EXAMPLES / "job_scheduling", steps=1, parents=1, candidates=1, arm="none"
    )
    run_ttme(*argv)
    assert 0 < load(run_directory).summary.seed_score < load(run_directory).best.score < 1
    assert run_standalone_program(load(run_directory).best.program, run_directory.parent) == "[1, 2, 0]\n"


def test_task_file_with_local_module_data_and_dict_construction(framework, build_short_run, task_file, tmp_path):
    argv, run_directory = build_short_run(framework, task_file, steps=2, parents=1, candidates=2)
    run_ttme(*argv)
    best = load(run_directory).best
    construction = json.loads(Path(best.construction).read_text())
    assert (best.score, best.verified, construction["tame"]) == (600 * construction["count"], True, None)
    prompts = read_candidate_prompts(run_directory)
    assert all(text in prompts[0] for text in ("seed output", "legs: 6", "ant is light"))
    assert "cow is light" in prompts[-1]
    copied_names = sorted(path.name for path in (run_directory / "task").glob("[!.]*"))
    assert copied_names == ["masses.json", "ttme_task.py", "weights.py"]
    assert json.loads(run_ttme("verify", task_file, best.construction, "--json").out)["score"] == best.score
    assert json.loads(run_standalone_program(best.program, tmp_path)) == construction
    assert json.loads(run_ttme("rerun", run_directory, "1-1", "--json").out)["agrees"]

    (task_file.parent / "unreferenced.txt").write_text("changed")
    run_ttme(*argv)
    (task_file.parent / "masses.json").write_text('{"ant": 1, "cow": 601}')
    assert re.search(r"task.files was.*: masses.json", run_ttme(*argv, "--steps", 3, expected_code=2).err)


@pytest.mark.parametrize("sandbox", ["auto", "landlock"])
def test_python_option_selects_the_interpreter_for_programs(build_short_run, server, tmp_path, sandbox):
    venv.create(venv_directory := tmp_path / "env", symlinks=True)
    (next(venv_directory.glob("lib/*/site-packages")) / "venv_module.py").write_text("SEVEN = 7")
    (task := tmp_path / "task.py").write_text(
        "import venv_module\nDESCRIPTION = 'Large.'\nMAXIMIZE = True\n"
        "SEED_PROGRAM = 'def solve(previous):\\n    return 1'\n"
        "def score(number):\n    return number * venv_module.SEVEN"
    )
    server.generate_answer = lambda *_: fake_llm.format_code_block(
        "import venv_module\ndef solve(previous):\n    return score(venv_module.SEVEN)"
    )
    argv, run_directory = build_short_run(
        "tttdiscover", task, steps=1, parents=1, candidates=1, arm="none", sandbox=sandbox
    )
    assert "--python PATH" in run_ttme(*argv, expected_code=2).err
    assert "is not Python" in run_ttme(*argv, "--python", shutil.which("true"), expected_code=2).err
    run_ttme(*argv, "--python", venv_directory / "bin" / "python")
    assert load(run_directory).best.score == 343
    assert json.loads(run_ttme("rerun", run_directory, "--json").out)["score"] == 343
    other_user_env = {"TTME_HOME": tmp_path / "another user"}
    assert "--python PATH" in run_ttme("rerun", run_directory, env=other_user_env, expected_code=2).err
