"""`--start-from`, the time budget in prompts, and the `stop.*` rules."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import fake_llm
from tests.support.runner import query_rows, read_full_state, run_standalone_program, run_ttme
from ttme import compare, load
from ttme.tasks.catalog import PAPER_TASKS

CONSTRUCTIONS = {
    "demo": ((np.arange(50) + 1.0) ** -0.5).tolist(),
    "ac1": ((np.arange(1200) + 1.0) ** -0.5).tolist(),
    "ac3": ((np.arange(80) + 1.0) ** -0.5).tolist(),
    "erdos": [0.3] * 10 + [0.7] * 20 + [0.3] * 10,
}


@pytest.mark.parametrize(
    ("framework", "task"),
    [
        ("tttdiscover", "demo"),
        ("thetaevolve", "demo"),
        ("tttdiscover", "ac1"),
        ("tttdiscover", "erdos"),
        ("thetaevolve", "ac3"),
    ],
)
def test_run_starts_from_construction_run_or_program(framework, task, build_short_run, tmp_path):
    def run_search(name, *extra_argv, **settings):
        settings = {"arm": "none", "budget": 20, "steps": 1, "parents": 1, "candidates": 1} | settings
        argv, run_directory = build_short_run(framework, task, *extra_argv, name=name, **settings)
        run_ttme(*argv)
        return load(run_directory)

    construction_path = tmp_path / "construction.py"
    construction_path.write_text(f"heights = np.array({CONSTRUCTIONS[task]})")
    score = PAPER_TASKS["ac3" if task == "demo" else task].compute_exact_score(CONSTRUCTIONS[task])
    warm_run = run_search("warm", "--start-from", construction_path, parents=2)
    parents = query_rows(warm_run.folder, "SELECT score FROM parents")
    assert [parent["score"] for parent in parents] == [pytest.approx(score)] * 2
    assert warm_run.summary.started_from and warm_run.best.score <= score * (1 + 1e-12)
    construction_path.unlink()  # a resumed run reads the construction from its store
    run_search("warm", "--start-from", construction_path, parents=2, steps=2)

    cold_run = run_search("cold", steps=2, candidates=3)
    experiments = compare(cold_run, warm_run).experiments
    assert ["started from" in experiment.task for experiment in experiments] == [False, True]
    candidate_id = next(record["id"] for record in cold_run.candidates if record["valid"] and record["step"])
    for extra_argv in ([], [candidate_id]):
        assert json.loads(run_ttme("rerun", cold_run.folder, *extra_argv, "--json").out)["agrees"]

    best = cold_run.best
    assert run_search("from-run", "--start-from", cold_run.folder).summary.seed_score == pytest.approx(best.score)
    has_improved = not best.candidate.startswith("seed")
    assert has_improved or task != "demo"
    if has_improved:
        assert run_standalone_program(best.program, tmp_path)
        assert run_search("from-program", "--start-from", best.program).summary.seed_score == pytest.approx(best.score)


@pytest.mark.parametrize(
    ("task", "file_name", "text", "message"),
    [
        ("erdos", "a.json", "[0.9, 0.9]", "not a valid construction for erdos: the heights sum to"),
        ("demo", "a.json", "[1, 2]", "expected 50 heights"),
        ("demo", "a.py", "def solve(previous):\n    return 1 / 0", "ZeroDivisionError"),
        ("demo", "a.json", '{"a": [1], "b": [2]}', "start_entry"),
    ],
    ids=["wrong_sum", "wrong_length", "program_raises", "ambiguous_entry"],
)
def test_invalid_start_from_is_rejected_before_any_request(
    task, file_name, text, message, build_short_run, server, tmp_path
):
    (tmp_path / file_name).write_text(text)
    argv, _ = build_short_run("tttdiscover", task, "--start-from", tmp_path / file_name)
    assert message in run_ttme(*argv, expected_code=2).err
    assert not server.requests


@pytest.mark.parametrize("task", ["ac1", "ac2", "erdos"])
def test_prompt_states_configured_budget(build_short_run, task):
    argv, run_directory = build_short_run("tttdiscover", task, steps=1, parents=1, candidates=1, arm="none", budget=45)
    run_ttme(*argv)
    prompt = query_rows(run_directory, "SELECT prompt FROM calls WHERE candidate = '0-0'")[0]["prompt"]
    assert "45 seconds" in prompt or "45s for your code" in prompt
    assert not any(default in prompt for default in ("1000 seconds", "1000s for", "budget_s=1000"))
    assert task == "erdos" or "1000s of items" in prompt


def test_stopped_run_reports_rule_and_extends_exactly(framework, copy_baseline_run, build_short_run):
    baseline_directory = copy_baseline_run(framework)
    first_best_score = query_rows(baseline_directory, "SELECT best_score FROM steps")[0]["best_score"]
    argv, run_directory = build_short_run(framework)
    assert "by stop.target" in run_ttme(*argv, f"--set=stop.target={first_best_score}").out
    run = load(run_directory)
    assert run.summary.steps_done == 1
    assert "is finished" in run_ttme(*argv, f"--set=stop.target={first_best_score}").err

    run_ttme(*argv, f"--set=stop.tokens={run.summary.tokens.total + 1}")
    assert (run.summary.stopped["rule"], run.summary.steps_done) == ("tokens", 2)
    assert not any("unfinished" in warning for warning in compare(run).experiments[0].warnings)

    run_ttme(*argv)
    assert run.summary.stopped is None
    assert read_full_state(run_directory) == read_full_state(baseline_directory)


def test_stop_patience_ends_run_without_improvement(build_short_run, server):
    program = "def solve(previous):\n    return [1.0] + [0.0] * 49"
    server.generate_answer = lambda *_: fake_llm.format_code_block(program)
    argv, run_directory = build_short_run(arm="none", parents=1, candidates=1, stop__patience=2)
    run_ttme(*argv)
    summary = load(run_directory).summary
    assert (summary.stopped["rule"], summary.steps_done) == ("patience", 2)
    assert len(json.loads(Path(summary.best.construction).read_text())) == 50


def test_stop_target_met_by_seed_ends_run_before_any_call(build_short_run):
    argv, run_directory = build_short_run(arm="none", stop__target=5)
    assert "by stop.target" in run_ttme(*argv).out
    assert not load(run_directory).calls
