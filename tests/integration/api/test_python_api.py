"""Runs that are started through the Python interface, and logging to W&B."""

from pathlib import Path

import pytest

import ttme
from tests.support.runner import run_ttme
from ttme.tasks import demo


def test_runs_started_from_one_process_are_isolated(framework, server, model_directories, tmp_path, capsys):
    doubled_task = tmp_path / "doubled.py"
    override = "\n_original_score = score\ndef score(construction):\n    return 2 * _original_score(construction)\n"
    doubled_task.write_text(Path(demo.__file__).read_text() + override)
    settings = {"model": model_directories["qwen3"], "endpoint": server.url, "steps": 1, "parents": 1, "candidates": 4}
    first = ttme.run(framework, out=tmp_path / "runs/a", memory={"interval": 1}, **settings)
    second = ttme.run(framework, out=tmp_path / "runs/b", task=doubled_task, arm="none", seed=None, **settings)
    assert second.summary.seed_score == pytest.approx(2 * first.summary.seed_score)
    assert first.memory.guidelines and len(first.candidates) == 4
    scores = [candidate["score"] for candidate in first.candidates if candidate["valid"]]
    assert first.best.score == min(first.summary.seed_score, *scores)
    assert ttme.load(str(tmp_path / "runs/a")) == first
    assert [experiment.baseline for experiment in ttme.compare(first, second).experiments] == ["ttme", "none"]
    assert "step 0" in capsys.readouterr().err
    with pytest.raises(ttme.UsageError, match=r"another run: memory.interval was 1"):
        ttme.run(framework, out=first, **settings)


def test_frozen_arm_logs_each_step_to_wandb(build_short_run):
    argv, run_directory = build_short_run(steps=2, parents=1, candidates=2, wandb_project="trial")
    run_ttme(*argv, env={"WANDB_MODE": "offline"})
    (log_path,) = run_directory.glob("upstream/wandb/offline-run-*/*.wandb")
    assert log_path.read_bytes().count(b"strategies") >= 2 and b"def solve" not in log_path.read_bytes()
