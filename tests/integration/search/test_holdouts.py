"""When held-out scores are computed and stored, and that they never change a search."""

import json
import os
import signal
from functools import partial
from statistics import mean

import pytest

from tests.support import holdout_tasks
from tests.support.holdout_tasks import HOLDOUT_OFFSET, SEARCH_EVALUATOR, write_holdout, write_task
from tests.support.runner import query_rows, read_full_state, run_ttme
from ttme.store import open_store


@pytest.fixture
def run_search(build_short_run, server, tmp_path):
    server.generate_answer = partial(holdout_tasks.generate_answer, tmp_path / "task")

    def run_command(task, name="run", expected_code=0, initializer=None, **settings):
        settings = {"arm": "none", "steps": 2, "parents": 1, "candidates": 2} | settings
        argv, _ = build_short_run("tttdiscover", task, name=name, **settings)
        return run_ttme(*argv, expected_code=expected_code, initializer=initializer)

    return run_command


def read_holdouts(directory):
    """Return each best's held-out record, from the seed to the final best."""
    with open_store(directory) as store:
        best_ids = store.steps.list_best_ids(store.steps.finished_count)
        assert store.holdouts.list_holdouts().keys() == set(best_ids) and len(best_ids) > 1
        return {key: store.holdouts.find_holdout(key) for key in best_ids}


def assert_holdout_scores(directory, offset=HOLDOUT_OFFSET, score_per_guess=0.75):
    scores = {row["id"]: row["score"] for row in query_rows(directory, "SELECT id, score FROM candidates")}
    for key, record in read_holdouts(directory).items():
        assert record.score == scores.get(key, score_per_guess) / score_per_guess + offset


def test_failing_holdout_does_not_change_the_search(run_search, tmp_path):
    task = write_task(tmp_path / "task", has_holdout=False)
    run_search(task, "plain", budget=1)
    holdout = (
        "def evaluate_holdout(path):\n    assert 'seen' in open(path).read(), 'no'\n    __import__('time').sleep(99)"
    )
    (task / "evaluator.py").write_text(SEARCH_EVALUATOR + holdout)
    assert "held-out evaluation of seed-0 failed: no" in run_search(task, budget=1).err
    assert read_full_state(tmp_path / "run") == read_full_state(tmp_path / "plain")
    seed, *others = read_holdouts(tmp_path / "run").values()
    assert (seed.score, seed.error) == (None, "no")
    assert {(record.score, record.error[:29]) for record in others} == {(None, "The program was still running")}
    assert (
        json.loads(run_ttme("rerun", tmp_path / "run", "--holdout", "--json", expected_code=1).out)["holdout_score"]
        is None
    )


def kill_during_first_candidates_holdout():
    from ttme.search import holdouts

    evaluate_holdouts = holdouts.evaluate_holdouts

    async def evaluate_or_kill(evaluator, plan, attempt):
        if plan.seed_id not in plan.solutions:
            os.kill(os.getpid(), signal.SIGKILL)
        return await evaluate_holdouts(evaluator, plan, attempt)

    holdouts.evaluate_holdouts = evaluate_or_kill


def test_resume_scores_a_best_whose_holdout_was_interrupted(run_search, tmp_path):
    task = write_task(tmp_path / "task")
    run_search(task, steps=1, expected_code=-signal.SIGKILL, initializer=kill_during_first_candidates_holdout)
    assert len(query_rows(tmp_path / "run", "SELECT * FROM steps, holdouts")) == 1
    run_search(task, steps=1)
    assert_holdout_scores(tmp_path / "run")


@pytest.mark.parametrize(("kind", "score_per_guess"), [("directory", 0.75), ("file", 1)])
def test_holdout_can_be_added_to_a_finished_run_and_changed(run_search, kind, score_per_guess, tmp_path):
    task, directory = write_task(tmp_path / "task", kind, has_holdout=False), tmp_path / "run"
    run_search(task)
    state = read_full_state(directory)
    assert "has no holdout. Define" in run_ttme("rerun", directory, "--holdout", expected_code=2).err
    write_task(tmp_path / "task", kind)
    assert "the holdout is new or has changed" in run_search(task).err
    result = json.loads(run_ttme("rerun", directory, "--holdout", "--json").out)
    assert_holdout_scores(directory, HOLDOUT_OFFSET, score_per_guess)
    assert result["holdout_score"] == read_holdouts(directory)[state["steps"][-1]["best"]].score
    assert read_full_state(directory) == state and json.loads(run_ttme("rerun", directory, "--json").out)["agrees"]

    (tmp_path / "task/holdout/data.json").write_text("not JSON")
    assert "keeps the scores of the previous" in run_ttme("rerun", directory, "--holdout", expected_code=1).err
    assert_holdout_scores(directory, HOLDOUT_OFFSET, score_per_guess)

    write_holdout(tmp_path / "task", offset=5)
    run_search(task, steps=3)
    assert_holdout_scores(directory, 5, score_per_guess)


def test_noisy_holdout_score_is_a_mean_of_fresh_draws(run_search, tmp_path):
    task = write_task(tmp_path / "task", "file")
    noise = "construction[0] + __import__('random').SystemRandom().random() / 100"
    task.write_text(task.read_text().replace("construction[0]", noise))
    run_search(task, steps=1)
    for record in read_holdouts(tmp_path / "run").values():
        assert len(set(record.draws)) == 8 and record.score == mean(record.draws) and 0 < record.standard_error < 0.01


def test_search_that_reads_the_holdout_fails_at_the_seed(run_search, tmp_path):
    task = write_task(tmp_path / "task")
    (task / "evaluator.py").write_text(f"DATA = open('holdout/data.json').read()\n{SEARCH_EVALUATOR}")
    assert "Only evaluate_holdout or holdout_score can read holdout/" in run_search(task, expected_code=2).err
