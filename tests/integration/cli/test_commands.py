"""End-to-end tests of the `ttme` commands that start, resume and read runs."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.conftest import require_checkout
from tests.support import fake_llm
from tests.support.runner import query_rows, read_full_state, run_ttme

MINIMAL_STEP = {"parents": 1, "candidates": 2}  # one direct and one guided candidate
TASK_SOURCE = """
DESCRIPTION = "Place two points in the unit square, {far} apart."
MAXIMIZE = True
SEED_PROGRAM = "def solve(previous):\\n    return [[0.4, 0.4], [0.5, 0.5]]\\n"

def score(points):
    if not all(0 <= x <= 1 for point in points for x in point):
        raise ValueError("outside the square")
    (a, b), (c, d) = points
    return (a - c) ** 2 + (b - d) ** 2 - 10
"""


def generate_improving_answer(prompt, rng):
    if fake_llm.detect_operation(prompt) != "generate":
        return fake_llm.generate_answer(prompt, rng)
    code = (
        "def solve(previous):\n    if previous:\n"
        f"        points = np.array(previous) + [[-{rng.random() / 50}], [0.01]]\n"
        "        assert score(points) > score(previous)\n        return points"
    )
    if "SEARCH" in prompt:
        return fake_llm.format_diff("def solve(previous):", code)
    return fake_llm.format_code_block(code)


def close_standard_output():
    os.close(1)
    sys.stdout = None


def simulate_older_version():
    """Change the source hash, the propose template and the default of limits.processes in this process."""
    from ttme.config import settings
    from ttme.execution.types import Limits
    from ttme.runs import metadata, prompts

    read_text = prompts.read_text
    prompts.read_text = lambda path: read_text(path).replace("fresh idea", "fresh idea, please")
    metadata.compute_source_hash = lambda: "older"
    settings.Settings.model_fields["limits"].default = settings.LimitSettings(processes=Limits.processes // 2)
    settings.Settings.model_rebuild(force=True)


def test_same_task_file_runs_on_each_framework(framework, build_short_run, server, tmp_path):
    task_path = tmp_path / "deux points é.py"
    task_path.write_bytes(TASK_SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    server.generate_answer = generate_improving_answer
    argv, run_directory = build_short_run(framework, str(task_path), name="my run", steps=3, **MINIMAL_STEP)
    run_ttme(*argv)
    summary = json.loads(run_ttme("show", run_directory, "--json").out)
    best = summary["best"]
    assert summary["candidates"]["valid"] == 6 and best["score"] > summary["seed_score"] == pytest.approx(-9.98)
    assert all(row["score"] > row["parent_score"] for row in query_rows(run_directory, "SELECT * FROM candidates"))
    assert json.loads(run_ttme("verify", task_path, best["construction"], "--json").out)["score"] == best["score"]
    calls = query_rows(run_directory, "SELECT prompt FROM calls WHERE operation = 'generate'")
    assert "{far} apart" in calls[0]["prompt"]


def test_failing_seed_is_reported_and_run_directory_stays_usable(build_short_run, tmp_path):
    task_path = tmp_path / "task.py"
    task_path.write_text(TASK_SOURCE.replace("0.4, 0.4", "4, 4"))
    argv, _ = build_short_run("tttdiscover", str(task_path), steps=1, **MINIMAL_STEP)
    assert "outside the square" in run_ttme(*argv, expected_code=2).err
    task_path.write_text(TASK_SOURCE)
    run_ttme(*argv)


def test_seed_program_runs_once_across_launches(framework, build_short_run, server, tmp_path):
    task_path = tmp_path / "task.py"
    task_path.write_text(TASK_SOURCE.replace("0.4, 0.4", "0.4, __import__('time').time() % 1"))
    server.get_failure_mode = lambda: "401"
    seed_scores = set()
    for steps, expected_code in ((1, 1), (1, 0), (2, 0)):
        argv, run_directory = build_short_run(framework, str(task_path), steps=steps, **MINIMAL_STEP)
        run_ttme(*argv, expected_code=expected_code)
        server.get_failure_mode = lambda: None
        rows = query_rows(run_directory, "SELECT score FROM parents WHERE id = 'seed-0'")
        seed_scores |= {row["score"] for row in rows}
    assert len(seed_scores) == 1


def test_resuming_finished_run_does_nothing_and_rejects_changed_settings(build_short_run, copy_baseline_run, server):
    run_directory = copy_baseline_run(steps=2)
    argv, _ = build_short_run(steps=2, name=run_directory.name)
    original_state = read_full_state(run_directory)
    assert "is finished" in run_ttme(*argv, "--set", "cores=1").err
    assert "memory.interval was 2, and is now 3" in run_ttme(*argv, "--set", "memory.interval=3", expected_code=2).err
    assert "steps was 2" in run_ttme(*argv, "--steps", 1, expected_code=2).err
    assert read_full_state(run_directory) == original_state and not server.requests


def test_extension_without_progress_can_be_reverted(build_short_run, copy_baseline_run, server):
    run_directory = copy_baseline_run(steps=2)
    argv, _ = build_short_run(steps=2, name=run_directory.name)
    server.get_failure_mode = lambda: "401"
    run_ttme(*argv, "--steps", 200, expected_code=1)
    assert "2 of 200" in run_ttme("show", run_directory).out
    process = run_ttme(*argv)
    assert "is finished" in process.err and "2 of 2 finished" in process.out


def test_closed_or_latin1_stdout_causes_no_traceback(build_short_run, server):
    guideline = "Guideline 1: When n grows -> error is √n -> scale by it"
    server.generate_answer = lambda prompt, rng: (
        guideline if fake_llm.detect_operation(prompt) == "distill" else fake_llm.generate_answer(prompt, rng)
    )
    argv, run_directory = build_short_run(steps=2, parents=1)
    run_ttme(*argv, initializer=close_standard_output)
    ttme_argv = [sys.executable, "-m", "ttme"]
    latin1_env = os.environ | {"PYTHONIOENCODING": "latin-1"}
    process = subprocess.run([*ttme_argv, "show", run_directory], env=latin1_env, capture_output=True, check=True)
    assert rb"error is \u221an" in process.stdout
    for command in ("show", "export", "compare"):
        shell_argv = ["sh", "-c", '"$@" >&-', "sh", *ttme_argv, command, run_directory]
        process = subprocess.run(shell_argv, capture_output=True)
        assert (process.returncode, process.stderr) == (0, b"")


def test_empty_store_file_is_reported(build_short_run):
    argv, run_directory = build_short_run()
    run_directory.mkdir()
    (run_directory / "run.sqlite").touch()
    assert "is empty" in run_ttme("show", run_directory, expected_code=1).err
    assert "is empty" in run_ttme(*argv, expected_code=1).err


def test_source_change_is_logged_on_resume_and_listed_by_compare(build_short_run):
    argv, run_directory = build_short_run(steps=1, name="runs/ttme", **MINIMAL_STEP)
    run_ttme(*argv, initializer=simulate_older_version)
    baseline_argv, _ = build_short_run(steps=2, name="runs/none", arm="none", **MINIMAL_STEP)
    run_ttme(*baseline_argv)
    stderr = run_ttme(*argv, "--steps", 2).err
    assert "source has changed since this run last started, and so have its prompts (propose)" in stderr
    assert "changed" not in run_ttme(*argv, "--steps", 3).err
    experiment = json.loads(run_ttme("compare", run_directory.parent, "--json").out)["experiments"][0]
    assert {difference["what"] for difference in experiment["uncontrolled"]} == {"source", "limits.processes"}


def test_server_with_different_tokenizer_is_rejected(build_short_run, model_directories, server):
    argv, _ = build_short_run()
    assert "whose tokenizer is not" in run_ttme(*argv, "--model", model_directories["deepseek"], expected_code=1).err
    assert not server.requests


def test_nonempty_output_directory_is_rejected_and_unmodified(build_short_run):
    argv, run_directory = build_short_run()
    run_directory.mkdir()
    (run_directory / "best_program.py").write_text("original")
    assert "holds other files" in run_ttme(*argv, expected_code=2).err
    assert [path.read_text() for path in run_directory.iterdir()] == ["original"]


def test_memory_from_initializes_memory_from_another_run(framework, build_short_run, copy_baseline_run, tmp_path):
    source_directory = copy_baseline_run(steps=2)
    argv, run_directory = build_short_run(framework, "demo", "--memory-from", source_directory, steps=2, **MINIMAL_STEP)
    run_ttme(*argv)
    (guideline,) = json.loads(query_rows(source_directory, "SELECT * FROM guideline_updates")[0]["guidelines"])
    query = "SELECT prompt, branch, strategy FROM candidates c JOIN calls ON candidate = id WHERE c.step = 0"
    first_step_rows = query_rows(run_directory, query)
    assert {row["branch"] for row in first_step_rows} == {"direct", "guided"}
    assert all(guideline["text"] in row["prompt"] for row in first_step_rows)
    assert all(bool(row["strategy"]) == (row["branch"] == "guided") for row in first_step_rows)
    run_ttme("report", run_directory, "--out", tmp_path / "report.html")


def test_modified_checkout_requires_allow_modified_and_is_recorded(build_short_run, tmp_path):
    argv, run_directory = build_short_run(steps=1, **MINIMAL_STEP)
    checkout_path = require_checkout("tttdiscover").path
    ttme_home = checkout_path.parents[1]
    home_copy = tmp_path / "home"
    checkout_copy = home_copy / checkout_path.relative_to(ttme_home)
    # Copy only the checkouts: the environments in TTME_HOME take gigabytes.
    shutil.copytree(checkout_path.parent, checkout_copy.parent, ignore=shutil.ignore_patterns("thetaevolve"))
    with (checkout_copy / "ttt_discover/tinker_utils/sampler.py").open("a") as file:
        file.write("\n")
    assert "sampler.py" in run_ttme(*argv, env={"TTME_HOME": home_copy}, expected_code=1).err
    run_ttme(*argv, "--allow-modified", env={"TTME_HOME": home_copy})
    assert json.loads(run_ttme("show", run_directory, "--json").out)["modified"]


def test_study_resumes_and_matches_a_standalone_run(build_short_run, model_directories, server, tmp_path):
    run_argv, standalone_directory = build_short_run(steps=2, seed=1, **MINIMAL_STEP)
    run_ttme(*run_argv)
    study_path, study_directory = tmp_path / "study.toml", tmp_path / "study"
    study_path.write_text(
        'framework = "tttdiscover"\ntasks = ["demo"]\narms = ["ttme", "none"]\nseeds = [1]\n'
        f'[settings]\nmodel = "{model_directories["qwen3"]}"\n'
        "steps = 2\nparents = 1\ncandidates = 2\ncontext = 150000\n"
    )
    argv = ("study", study_path, "--out", study_directory, "--endpoint", server.url)
    run_ttme(*argv, "--arm", "ttme")
    server.api_key = "unknown"
    assert re.search(r"demo-none-1: .*401", run_ttme(*argv, expected_code=1).err)
    server.api_key = None
    assert len(re.findall(r"demo-\w+-1 +done +2/2", run_ttme(*argv).out)) == 2
    assert read_full_state(study_directory / "demo-ttme-1") == read_full_state(standalone_directory)
    assert "none" in run_ttme("compare", study_directory).out


def test_idea_labels_are_cached_and_add_no_calls_to_the_run(copy_baseline_run, server):
    run_directory = copy_baseline_run(steps=2)
    original_calls = query_rows(run_directory, "SELECT key FROM calls")
    server.generate_answer = lambda prompt, rng: f"linear ramp; {rng.choice(['uniform noise', 'restarts'])}"
    argv = ("ideas", run_directory, "--endpoint", server.url)
    result = json.loads(run_ttme(*argv).out)
    request_count = len(server.requests)
    assert result["unlabelled"] == 0
    assert json.loads(run_ttme(*argv).out) == result and len(server.requests) == request_count
    assert query_rows(run_directory, "SELECT key FROM calls") == original_calls


def test_doctor_checks_endpoint_and_suggests_a_fix(server, model_directories):
    argv = ("doctor", "--endpoint", server.url, "--model", model_directories["qwen3"])
    stdout = run_ttme(*argv, expected_code=None).out
    assert re.search(r"ok +sandbox.*ok +endpoint.*memory +on ac1.*step time", stdout, re.DOTALL)
    server.context = 4096
    assert re.search(r"fail +endpoint .*--max-model-len 32768", run_ttme(*argv, expected_code=1).out)


def test_version_matches_pyproject():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert run_ttme("--version").out.strip() == project["version"]
