"""Runs with `--arm FILE.py`. search/test_crash_recovery.py kills and resumes each example method."""

import json
from pathlib import Path

import pytest

from tests.conftest import EXAMPLE_METHOD_PATHS, require_checkout
from tests.support.method_files import MINIMAL_METHOD, write_method_file
from tests.support.runner import query_rows, read_search_state, run_ttme
from ttme import compare, load

EXAMPLE_NAMES = [Path(path).stem for path in EXAMPLE_METHOD_PATHS]


def test_study_of_example_methods_names_them_in_all_outputs(server, model_directories, tmp_path):
    require_checkout("tttdiscover")
    study_path, study_directory = tmp_path / "study.toml", tmp_path / "out"
    arms = json.dumps(["none", *EXAMPLE_METHOD_PATHS])
    study_path.write_text(
        f'framework = "tttdiscover"\ntasks = ["demo"]\narms = {arms}\nseeds = [0]\n'
        f'[settings]\nmodel = "{model_directories["qwen3"]}"\nsteps = 2\nparents = 1\ncandidates = 2\n'
    )
    run_ttme("study", study_path, "--endpoint", server.url, "--out", study_directory)

    (experiment,) = json.loads(run_ttme("compare", study_directory, "--json").out)["experiments"]
    cost = experiment["cost"]
    assert list(cost) == ["none", *EXAMPLE_NAMES] and not experiment["uncontrolled"]
    assert cost["reflexion"]["reflect"]["calls"] == cost["fresh_ideas"]["propose"]["calls"] == 2

    run_ttme("report", study_directory, "--out", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert all(f"{name}, seed 0" in report for name in EXAMPLE_NAMES)

    records = [json.loads(line) for line in run_ttme("export", study_directory).out.splitlines()]
    assert len(records) == 16 and {record["arm"] for record in records} == {"none", *EXAMPLE_NAMES}
    assert [record["branch"] for record in records if record["arm"] == "fresh_ideas"].count("guided") == 2

    run = load(study_directory / "demo-reflexion-0")
    first_reply = next(call["reply"] for call in run.calls if call["operation"] == "reflect")
    reflection = first_reply.rpartition("reflect ")[2][:20]
    prompts = [call["prompt"] for call in run.calls if call["operation"] == "generate"]
    assert [reflection in prompt for prompt in prompts] == [False, False, True, True]
    assert run.memory.text in report


def test_empty_briefs_match_arm_none_and_file_edit_is_detected(copy_baseline_run, build_short_run, tmp_path):
    control_directory = copy_baseline_run(name="runs/none", arm="none", steps=2)
    method_path = write_method_file(tmp_path)
    argv, run_directory = build_short_run(name="runs/mine", arm=method_path, steps=2)
    run_ttme(*argv)
    assert read_search_state(run_directory) == read_search_state(control_directory)

    write_method_file(tmp_path, MINIMAL_METHOD.replace("Brief()", "Brief('Try harder.')"))
    assert "method.sha256 was" in run_ttme(*argv, "--steps", 3, expected_code=2).err
    argv, _ = build_short_run(name="runs/edited", arm=method_path, steps=1)
    run_ttme(*argv)
    arms = compare(tmp_path / "runs").experiments[0].cost
    assert [arm[:11] for arm in arms] == ["none", "mine (file=", "mine (file="]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (MINIMAL_METHOD.replace("Brief()", "{}[1]"), "mine.py, line 5: KeyError: 1"),
        (MINIMAL_METHOD.replace("Brief()", "'text'"), "should hold Brief(text) values, not 'text'"),
        (MINIMAL_METHOD.replace(" * self.context.candidates", ""), "2 lists, one for each parent, of 4 briefs each"),
        (MINIMAL_METHOD + "    async def observe(self, *_):\n        1 / 0\n", "line 7: ZeroDivisionError"),
        (MINIMAL_METHOD + "    def state(self):\n        return 'text'\n", "state should return a Memory, not str"),
    ],
    ids=["plan_raises", "brief_type", "plan_shape", "observe_raises", "state_type"],
)
def test_method_error_is_reported_without_resume_hint(source, message, build_short_run, tmp_path):
    argv, _ = build_short_run(arm=write_method_file(tmp_path, source), steps=2)
    stderr = run_ttme(*argv, expected_code=1).err
    assert message in stderr and "run the same command" not in stderr


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("await asyncio.create_task(stop())", "line 3: SystemExit: 3"),
        ("await asyncio.gather(stop(), asyncio.sleep(0))", "line 3: SystemExit: 3"),
        ("await self.context.start(stop())", "line 3: SystemExit: 3"),
        ("task = asyncio.create_task(asyncio.sleep(9)); task.cancel(); await task", "line 8: CancelledError"),
        ("Brief('x', 'an idea')", "line 8: TypeError: Brief takes text: str and direction: Direction | None"),
        ("Brief('x', Direction(None))", "line 8: TypeError: Direction takes text: str"),
    ],
    ids=["exit_in_task", "exit_in_gather", "exit_in_start", "cancelled_task", "brief_argument", "direction_argument"],
)
def test_exception_in_plan_is_reported_with_line_number(statement, message, build_short_run, tmp_path):
    header = "import asyncio, sys\nasync def stop():\n    sys.exit(3)\n"
    source = header + MINIMAL_METHOD.replace("        return", f"        {statement}\n        return")
    argv, _ = build_short_run(arm=write_method_file(tmp_path, source), steps=1)
    assert f"mine.py, {message}" in run_ttme(*argv, expected_code=1).err


def test_nondeterministic_method_state_is_detected_on_resume(build_short_run, tmp_path):
    source = MINIMAL_METHOD + "    def state(self):\n        return Memory(text=str(__import__('random').random()))\n"
    argv, run_directory = build_short_run(arm=write_method_file(tmp_path, source), steps=1, parents=1, candidates=2)
    run_ttme(*argv)
    assert "did not reach its earlier state" in run_ttme(*argv, "--steps", 2).err
    assert query_rows(run_directory, "SELECT kind FROM incidents") == [{"kind": "drift"}]


def test_method_file_named_like_built_in_arm_is_rejected(build_short_run, tmp_path):
    argv, _ = build_short_run(arm=write_method_file(tmp_path, name="ttme.py"))
    assert "collides with the built-in arm ttme" in run_ttme(*argv, expected_code=2).err
