"""Studies with a sweep, and the estimates and checks of --dry-run."""

import json

import pytest

from tests.conftest import require_checkout
from tests.support.runner import run_ttme
from tests.support.user_tasks import PROGRAM, write_task_directory
from ttme import compare

STUDY_TOML = """
framework = "tttdiscover"
tasks = ["demo"]
arms = ["ttme", "none"]
seeds = [0, 1]
[settings]
steps = 1
parents = 1
candidates = 2
context = 150000
[sweep]
"""


def test_swept_arms_share_one_baseline_in_one_table(model_directories, server, tmp_path):
    require_checkout("tttdiscover")
    study_directory, report_path = tmp_path / "study", tmp_path / "report.html"
    (study_path := tmp_path / "study.toml").write_text(STUDY_TOML + '"memory.interval" = [1, 2]')
    model_option = f"--set=model={model_directories['qwen3']}"
    run_ttme("study", study_path, "--out", study_directory, "--endpoint", server.url, model_option)
    names = sorted(path.parent.name for path in study_directory.glob("*-0/run.sqlite"))
    assert names == ["demo-none-0", "demo-ttme-interval=1-0", "demo-ttme-interval=2-0"]
    (experiment,) = compare(study_directory).experiments
    seed_counts = {name: arm.seeds for name, arm in experiment.equal_candidates.arms.items()}
    assert seed_counts == {"none": 2, "ttme (memory.interval=1)": 2, "ttme (memory.interval=2)": 2}
    assert experiment.uncontrolled == []
    run_ttme("report", study_directory, "--out", report_path)
    assert "Best score against memory.interval" in report_path.read_text()


def test_study_dry_run_fits_24_lines_and_runs_startup_checks(tmp_path):
    study_directory = tmp_path / "study"
    offline_env = {"HF_HUB_OFFLINE": "1", "TINKER_API_KEY": "", "TINKER_CREDENTIAL_CMD": ""}
    stdout = run_ttme("study", "table1", "--dry-run", "--out", study_directory, "--set=cores=96", env=offline_env).out
    assert len(stdout.splitlines()) <= 24 and " days, on 96 cores" in stdout and "could not start" in stdout
    (study_path := tmp_path / "study.toml").write_text(STUDY_TOML.replace('"demo"', '"broken.py"'))
    (tmp_path / "broken.py").write_text(
        "DESCRIPTION = 'x'\nMAXIMIZE = True\nSEED_PROGRAM = 'def solve(p): 1 / 0'\nscore = abs"
    )
    assert "ZeroDivisionError" in run_ttme("study", study_path, "--dry-run", env=offline_env, expected_code=2).err
    assert not study_directory.exists()


@pytest.mark.parametrize(("arms", "run_count", "hour_range"), [(["ttme", "none"], 8, (12, 24)), ([], 16, (48, 96))])
def test_one_gpu_study_duration_is_in_expected_range(arms, run_count, hour_range):
    argv = ["study", "one_gpu", "--dry-run", "--json", "--set=cores=32", "--gpus", 1]
    plan = json.loads(run_ttme(*argv, *(f"--arm={arm}" for arm in arms), env={"HF_HUB_OFFLINE": "1"}).out)
    assert len(plan["runs"]) == run_count and hour_range[0] < plan["seconds"] / 3600 < hour_range[1]


def test_estimate_for_started_run_uses_its_measured_throughput(build_short_run, copy_baseline_run):
    run_directory = copy_baseline_run(steps=2)
    argv, _ = build_short_run(steps=2, name=run_directory.name)
    assert "is finished" in run_ttme(*argv, "--dry-run").out
    plan = json.loads(run_ttme(*argv, "--steps", 6, "--dry-run", "--json").out)
    assert plan["candidates"] == 4 * 8 and f"As measured on {run_directory}" in plan["assumptions"][0]


def test_reply_token_estimate_grows_with_program_length(chat_server, tmp_path):
    def estimate_reply_tokens(program):
        task = write_task_directory(tmp_path / "problem", initial_program_py=program)
        argv = ["--task", task, "--api", "chat", "--endpoint", chat_server.url, "--model", "m", "--thinking=off"]
        plan = json.loads(run_ttme("run", "tttdiscover", *argv, "--out", tmp_path / "run", "--dry-run", "--json").out)
        return plan["runs"]["run"]["estimate"]["operations"]["generate"]["reply_tokens"] / plan["candidates"]

    extra_tokens = estimate_reply_tokens(PROGRAM + "x = 12\n" * 2000) - estimate_reply_tokens(PROGRAM)
    assert extra_tokens == pytest.approx(4000, abs=2)
