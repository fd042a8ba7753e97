"""Held-out scores in `show` and `compare`."""

import json
from statistics import mean, stdev

import pytest

import ttme
from tests.support.synthetic import write_run
from ttme.store import open_store


def reverse_score(score):
    """A held-out score that is worst for the best search score."""
    return 10 - score


def test_holdout_is_that_of_the_best_by_search_score(tmp_path, run_cli):
    directories = [write_run(tmp_path / str(seed), seed=seed, holdout=reverse_score) for seed in range(3)]
    bests = [ttme.load(directory).best for directory in directories]
    expected = [reverse_score(best.score) for best in bests]
    assert [best.holdout_score for best in bests] == expected
    assert json.loads(run_cli("show", directories[0], "--json")[1])["best"]["holdout_score"] == expected[0]
    assert f"Held-out      {expected[0]:.10g} (for that best; the seed's: 8.4)" in run_cli("show", directories[0])[1]
    holdout = ttme.compare(tmp_path).experiments[0].equal_candidates.arms["ttme"].holdout
    assert (holdout.best, holdout.mean, holdout.sd) == (max(expected), mean(expected), stdev(expected))
    assert ttme.compare(tmp_path, summary=True).rows[0].tasks["ac1"].holdout.mean == mean(expected)


def test_truncated_run_has_the_holdout_of_its_best_at_that_step(tmp_path):
    write_run(tmp_path / "long", holdout=reverse_score)
    write_run(tmp_path / "short", arm="none", steps=2, holdout=reverse_score)
    [experiment] = ttme.compare(tmp_path).experiments
    [run] = experiment.equal_candidates.arms["ttme"].runs
    assert run.holdout_score == reverse_score(run.score) != ttme.load(tmp_path / "long").best.holdout_score
    for pair, holdout_pair in (
        (*result.pairs, *result.holdout_pairs) for result in (experiment.equal_candidates, experiment.equal_compute)
    ):
        assert holdout_pair.difference == pytest.approx(-pair.difference)


def test_failed_and_missing_holdouts_are_stated(tmp_path, run_cli):
    write_run(tmp_path / "control", arm="none", steps=2, holdout=reverse_score)
    write_run(tmp_path / "scored", steps=2, holdout=reverse_score)
    write_run(tmp_path / "failed", steps=2, seed=1, holdout=lambda score: None)
    write_run(tmp_path / "missing", steps=2, seed=2)
    assert "Held-out      failed: IndexError" in run_cli("show", tmp_path / "failed")[1]
    assert "held-out" not in "".join(run_cli(name, tmp_path / "missing")[1] for name in ("show", "compare")).lower()
    for options in ([], ["--summary"]):
        text = " ".join(run_cli("compare", tmp_path, "--format", "markdown", *options)[1].split())
        assert "(1 of 3 scored)" in text
        assert "failed: No held-out score (failed: IndexError)" in text
        assert "missing: No held-out score (not evaluated)" in text
    [pair] = ttme.compare(tmp_path).experiments[0].equal_candidates.holdout_pairs
    assert pair.difference is None and "has no held-out score" in pair.verdict


def test_scores_on_different_holdouts_are_not_pooled(tmp_path):
    write_run(tmp_path / "a", steps=2, holdout=reverse_score)
    with open_store(write_run(tmp_path / "b", steps=2, seed=1, holdout=reverse_score)) as store:
        store.metadata.put_documents(holdout="another digest")
    [experiment] = ttme.compare(tmp_path).experiments
    assert experiment.equal_candidates.arms["ttme"].holdout.mean is None
    assert "scored on different holdouts" in experiment.warnings[0]
