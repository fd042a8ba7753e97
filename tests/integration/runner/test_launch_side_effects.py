"""A rejected launch and a dry run write no files."""

import json

from tests.support.runner import run_ttme


def test_paper_run_without_gpu_is_rejected_with_alternatives(tmp_path):
    argv = ("run", "tttdiscover", "--task", "erdos", "--out", tmp_path / "run")
    error = run_ttme(*argv, env={"CUDA_VISIBLE_DEVICES": "", "TTME_HOME": tmp_path / "home"}, expected_code=2).err
    assert "--endpoint" in error and "--task demo" in error
    assert not any(tmp_path.iterdir())


def test_dry_run_prints_settings_and_cost_and_writes_nothing(build_short_run, server):
    argv, run_directory = build_short_run("tttdiscover", "demo", "--dry-run", "--json")
    report = json.loads(run_ttme(*argv).out)
    assert report["runs"]["run"]["settings"]["memory"]["direct_share"] == 0.5
    assert report["seconds"] and "train.main" in report["command"]
    assert "any may take 16.0 GiB" in report["memory"]
    assert not run_directory.exists() and not server.requests
