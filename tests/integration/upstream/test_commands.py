import json
import subprocess
import sys
from pathlib import Path

import pytest

from ttme.execution import paper_environment
from ttme.upstream.checkout import ensure_checkout, find_checkout


def test_bootstrap_sets_up_both_frameworks_and_the_environment(run_cli, monkeypatch):
    monkeypatch.setattr(paper_environment, "ensure_environment", lambda: "ENVIRONMENT_PATH")
    exit_code, stdout, _ = run_cli("bootstrap")
    assert (exit_code, stdout.count("(the pin)"), stdout.count("run in ENVIRONMENT_PATH")) == (0, 2, 1)
    assert "ENVIRONMENT_PATH" not in run_cli("bootstrap", "--skip-environment")[1]


def test_bootstrap_sets_up_only_frameworks_named_in_options(fake_upstream, run_cli):
    exit_code, stdout, _ = run_cli(
        "bootstrap",
        "--source",
        f"thetaevolve={fake_upstream.origin}",
        "--commit",
        f"thetaevolve={fake_upstream.later_commit}",
    )
    assert (exit_code, find_checkout("tttdiscover")) == (0, None)
    assert "NOT the pin" in stdout


def test_bootstrap_falls_back_to_the_release_and_exits_1(fake_upstream, run_cli):
    fake_upstream.write_lock(url=fake_upstream.root / "missing")
    exit_code, stdout, stderr = run_cli("bootstrap")
    assert exit_code == 1
    assert "--source tttdiscover=" in stderr and "--source thetaevolve=" in stderr
    assert "The release covers demo and task files" in stdout
    assert find_checkout("tttdiscover", should_allow_release=True).kind == "release"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--source https://me:s3cret@127.0.0.1/x", "takes NAME=VALUE"),
        ("tttdiscover --source thetaevolve=x", "NAME is tttdiscover"),
        ("--source thetaevolve=a --source thetaevolve=b", "twice"),
        ("--commit tttdiscover=main", "40 hex digits"),
        ("--source thetaevolve=a.whl", "Name a git repository"),
        ("theta-evolve", "Did you mean thetaevolve"),
    ],
)
def test_invalid_bootstrap_arguments_exit_2(run_cli, arguments, message):
    exit_code, stdout, stderr = run_cli("bootstrap", *arguments.split())
    assert (exit_code, stdout) == (2, "")
    assert message in stderr and "s3cret" not in stderr


def test_bootstrap_script_runs_ttme_bootstrap():
    script = Path(__file__).parents[3] / "bootstrap.py"
    process = subprocess.run([sys.executable, script, "--help"], capture_output=True, text=True)
    assert process.stdout.startswith("Usage: ttme bootstrap")


def test_missing_checkout_fails_audit_only_if_named_or_none_exists(run_cli):
    assert run_cli("audit")[0] == 1
    ensure_checkout("tttdiscover")
    exit_code, stdout, _ = run_cli("audit")
    assert exit_code == 0 and "thetaevolve: no checkout" in stdout
    assert run_cli("audit", "thetaevolve")[0] == 1


def test_audit_prints_patches_controlled_files_substitutions_and_diff(fake_upstream, run_cli):
    ensure_checkout("tttdiscover")
    stdout = run_cli("audit", "tttdiscover")[1]
    assert f"commit {fake_upstream.pinned_commit} (the pin)" in stdout
    assert "0001-hook.patch (+2): Call the hook." in stdout
    assert "parent selection:\n      identical  pkg/sampler.py" in stdout
    assert "Executor: each program runs in a sandbox" in stdout and "replacing train.ttme_hook" in stdout
    stdout = run_cli("audit", "--diff")[1]
    assert "Executor" not in stdout and stdout.startswith("tttdiscover: clean")
    assert " one = 1\n+hook = None\n two = 2\n+late = 1\n three = 3\n+last = 1" in stdout


def test_edited_checkout_fails_audit_and_appears_in_the_diff(run_cli):
    (ensure_checkout("thetaevolve").path / "pkg/sampler.py").write_text("pick = max\n")
    exit_code, stdout, _ = run_cli("audit", "--json", "--diff")
    result = json.loads(stdout)
    assert (exit_code, result["clean"], result["frameworks"]["tttdiscover"]["present"]) == (1, False, False)
    assert "-pick = min\n+pick = max" in result["frameworks"]["thetaevolve"]["diff"]
    assert "edits were preserved" in run_cli("bootstrap", "thetaevolve")[1]
