"""`sandbox_paths` in the commands that run a task."""

import json

from tests.support.runner import run_ttme

TASK = """\
DESCRIPTION = "Guess."
MAXIMIZE = True
SEED_PROGRAM = "def solve(previous):\\n    return [2]\\n"
FACTOR = int(open({path!r}).read())

def score(construction):
    return FACTOR * construction[0]
"""


def test_run_rerun_and_verify_read_the_listed_path(build_short_run, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "factor").write_text("21")
    (task := tmp_path / "guess.py").write_text(TASK.format(path=str(data / "factor")))
    argv, directory = build_short_run("tttdiscover", task, arm="none", steps=1, parents=1, candidates=1)
    assert "sandbox_paths=PATH" in run_ttme(*argv, "--dry-run", expected_code=2).err
    assert "the run directory" in run_ttme(*argv, f"--set=sandbox_paths={tmp_path}", expected_code=2).err
    run_ttme(*argv, f"--set=sandbox_paths={data}")
    assert json.loads(run_ttme("rerun", directory, "seed-0", "--json").out)["score"] == 42
    other_user = {"TTME_HOME": tmp_path / "home"}
    assert f"could read {data}" in run_ttme("rerun", directory, env=other_user, expected_code=2).err
    (tmp_path / "x.json").write_text("[3]")
    assert "score 63.0" in run_ttme("verify", task, tmp_path / "x.json", "--sandbox-path", data).out
