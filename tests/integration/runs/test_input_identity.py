"""A stored result is identified by the content of its inputs, and no command corrupts another's output."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from tests.support import fake_llm
from tests.support.method_files import MINIMAL_METHOD, write_method_file
from tests.support.runner import query_rows, read_full_state, run_ttme
from tests.support.user_tasks import EVALUATOR, generate_guess_answer, make_guess_program, write_task_directory
from ttme import compare, load
from ttme.methods.ttme.templates import PromptTemplates
from ttme.store import open_store

MEMORY_TOML = '[[guidelines]]\ntext = "Check the bounds"\n'
PROBE_OPTIONS = ("--parents", 2, "--candidates", 1, "--primary-only")
MINIMAL_SIZE = {"steps": 1, "parents": 1, "candidates": 1}


def test_probe_is_repeated_when_memory_or_run_changes(framework, build_short_run, server, tmp_path):
    argv, run_directory = build_short_run(framework, arm="none", steps=1, candidates=1)
    run_ttme(*argv)
    memory_path = tmp_path / "memory.toml"
    memory_path.write_text(MEMORY_TOML)

    def run_probe():
        """Return the probe's directory, and whether the probe sent any request."""
        server.requests.clear()
        options = ["--endpoint", server.url, "--json", "--memory-from", memory_path, *PROBE_OPTIONS]
        return json.loads(run_ttme("probe", run_directory, *options).out)["folder"], bool(server.requests)

    def count_reported_probes(path):
        run_ttme("report", path, "--out", tmp_path / "report.html")
        return (tmp_path / "report.html").read_text().count("It does not measure the final score")

    probe_directory, _ = run_probe()
    assert run_probe() == (probe_directory, False)

    memory_path.write_text(MEMORY_TOML.replace("bounds", "types"))
    assert run_probe() == (f"{probe_directory}-2", True)

    run_ttme(*argv, "--set=steps=2")
    assert run_probe() == (f"{probe_directory}-3", True)
    assert count_reported_probes(run_directory) == 3

    shutil.rmtree(run_directory)
    run_ttme(*argv, "--set=steps=2", "--set=seed=5")
    assert count_reported_probes(tmp_path) == 0
    assert run_probe() == (f"{probe_directory}-4", True)
    assert count_reported_probes(run_directory) == 1


def test_probe_directory_is_not_reused_for_another_model(build_chat_run, chat_server, tmp_path):
    argv, run_directory = build_chat_run(arm="none", steps=1, candidates=1)
    run_ttme(*argv)
    (tmp_path / "memory.toml").write_text(MEMORY_TOML)
    argv = ["probe", run_directory, "--endpoint", chat_server.url, *PROBE_OPTIONS]
    argv += ["--memory-from", tmp_path / "memory.toml", "--out", tmp_path / "probe"]
    assert run_ttme(*argv).out == run_ttme(*argv).out
    assert "a probe with another model" in run_ttme(*argv, "--model", "other", "--api", "chat", expected_code=2).err
    chat_server.reply_model = "replacement"
    assert "contains a probe that served answered" in run_ttme(*argv, expected_code=2).err


def test_edited_helper_module_changes_method_identity(build_short_run, tmp_path):
    source = MINIMAL_METHOD.replace("        return", "        from advice import TEXT\n        return")
    method_path = write_method_file(tmp_path, source.replace("Brief()", "Brief(TEXT)"))
    (tmp_path / "advice.py").write_text("from wording.short import TEXT")
    helper_path = tmp_path / "wording" / "short.py"
    helper_path.parent.mkdir()
    helper_path.write_text("TEXT = 'first'")
    argv, run_directory = build_short_run(arm=method_path, name="runs/first", **MINIMAL_SIZE)
    run_ttme(*argv)

    helper_path.write_text("TEXT = 'second text'")
    assert "method.helpers was" in run_ttme(*argv, "--set=steps=2", expected_code=2).err
    run_ttme(*argv, "--set=seed=1", "--out", tmp_path / "runs/second")
    assert len(compare(tmp_path / "runs").experiments[0].cost) == 2
    with open_store(run_directory) as store:
        assert store.metadata.method_helpers["wording/short.py"] == "TEXT = 'first'"


def patch_inject_template():
    """Simulate a later TTME version whose built-in `inject` template differs."""
    from ttme.runs import directory, metadata

    original_init = PromptTemplates.__init__

    def init_with_edited_template(self, sources, overridden_names=()):
        edited = {"inject": ("inject", f"Edited. {sources['inject'][1]}")}
        original_init(self, dict(sources) | edited, overridden_names)

    PromptTemplates.__init__ = init_with_edited_template
    directory.compute_source_hash = metadata.compute_source_hash = lambda: "a later version"


def test_run_with_two_template_versions_stores_both_and_is_not_pooled(build_short_run, tmp_path):
    argv, run_directory = build_short_run(arm="guidelines", name="runs/mixed", **MINIMAL_SIZE)
    run_ttme(*argv)
    run_ttme(*argv, "--set=steps=2", initializer=patch_inject_template)
    later_directory = tmp_path / "runs/later"
    run_ttme(*argv, "--set=steps=2", "--set=seed=1", "--out", later_directory, initializer=patch_inject_template)
    with open_store(run_directory) as store:
        original, edited = store.metadata.prompt_versions["inject"].values()
    assert edited == f"Edited. {original}"
    (experiment,) = compare(tmp_path / "runs").experiments
    assert len(experiment.cost) == 2
    assert any("templates changed when it resumed: inject" in warning for warning in experiment.warnings)


def test_resume_finishes_planned_step_despite_token_limit(framework, build_chat_run, chat_server):
    build_run = partial(build_chat_run, framework, parents=1, candidates=2, memory__interval=1, memory__direct_share=0)
    argv, one_step_directory = build_run(stop__tokens=1, name="one-step")
    run_ttme(*argv)
    token_limit = load(one_step_directory).summary.tokens.total + 1
    first_step_seeds = {body["seed"] for body in chat_server.requests}
    argv, expected_directory = build_run(stop__tokens=token_limit, name="uninterrupted")
    run_ttme(*argv)

    def reject_candidates_after_first_step(body):
        operation = fake_llm.detect_operation(body["messages"][-1]["content"])
        if operation == "generate" and body["seed"] not in first_step_seeds:
            return web.json_response({"error": {"message": "Payment required"}}, status=402)
        return None

    chat_server.intercept_request = reject_candidates_after_first_step
    argv, run_directory = build_run(stop__tokens=token_limit, concurrency=1)
    run_ttme(*argv, expected_code=1)
    assert query_rows(run_directory, "SELECT key FROM calls WHERE step = 1 AND candidate IS NULL")
    chat_server.intercept_request = lambda body: None
    run_ttme(*argv)
    assert read_full_state(run_directory) == read_full_state(expected_directory)


def test_nested_run_directories_are_rejected(copy_baseline_run, build_short_run, tmp_path):
    run_directory = copy_baseline_run(name="study/first")
    (tmp_path / "study" / ".lock").touch()
    argv, _ = build_short_run(arm="none", steps=1)
    assert "holds other runs" in run_ttme(*argv, "--out", tmp_path / "study", expected_code=2).err
    assert "cannot contain other runs" in run_ttme(*argv, "--out", run_directory / "inner", expected_code=2).err


@pytest.mark.parametrize("command", ["export", "show", "compare"])
def test_enospc_on_stdout_is_one_line_error(command, copy_baseline_run):
    argv = [sys.executable, "-m", "ttme", command, copy_baseline_run()]
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run(argv, stdout=full_device, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and "No space left" in result.stderr


def test_unreferenced_task_files_are_not_copied_and_allow_resume(framework, build_short_run, server, tmp_path):
    task_directory = write_task_directory(tmp_path / "task", evaluator_py=f"{EVALUATOR}\nimport os\nos.listdir('.')")
    (task_directory / "prod.env").write_text("DATABASE=sk-very-secret")
    server.generate_answer = generate_guess_answer
    argv, run_directory = build_short_run(framework, task_directory, arm="none", **MINIMAL_SIZE)
    assert "excluded, since the task's code does not name them: prod.env" in run_ttme(*argv).err
    run_ttme("report", run_directory, "--out", task_directory / "report.html", "--figures", task_directory)
    run_ttme(*argv, "--set=steps=2")
    assert not any(b"sk-very-secret" in path.read_bytes() for path in run_directory.rglob("*") if path.is_file())


def test_legacy_run_that_hashed_all_task_files_resumes_and_reruns(build_short_run, server, tmp_path):
    task_directory = write_task_directory(tmp_path / "task", README_md="About this task.")
    server.generate_answer = generate_guess_answer
    argv, run_directory = build_short_run("tttdiscover", task_directory, arm="none", steps=1, parents=1, candidates=2)
    run_ttme(*argv)

    # Convert the run to store format 3, which copied and hashed every file of the task directory.
    shutil.copy(task_directory / "README.md", run_directory / "task")
    with (run_directory / "task" / ".ttme-files").open("ab") as manifest:
        manifest.write(b"\0README.md")
    with closing(sqlite3.connect(run_directory / "run.sqlite")) as database, database:
        database.execute("DELETE FROM meta WHERE key = 'task_selection'")
        database.execute("UPDATE meta SET value = json_set(value, '$.sha256', 'of all files') WHERE key = 'task'")

    run_ttme(*argv, "--set=steps=2")
    run_ttme("rerun", run_directory)
    (task_directory / "target.txt").write_text("9")
    assert "target.txt" in run_ttme(*argv, "--set=steps=3", expected_code=2).err


@pytest.mark.parametrize("seed_score", [1.0, -1e308])
def test_scores_near_float_max_are_compared_but_not_plotted(seed_score, build_short_run, server, tmp_path):
    program = make_guess_program(f"return {seed_score}")
    task_directory = write_task_directory(tmp_path / "task", target_txt="1", initial_program_py=program)
    runs = [("none", 0, 1e308), ("none", 1, 1.7e308), ("guidelines", 0, -1e308), ("guidelines", 1, 1.0)]
    for arm, seed, score in runs:
        server.generate_answer = lambda *_, score=score: fake_llm.format_code_block(f"def guess():\n    return {score}")
        name = f"runs/{arm}-{seed}"
        argv, _ = build_short_run("tttdiscover", task_directory, arm=arm, seed=seed, name=name, **MINIMAL_SIZE)
        run_ttme(*argv)
    assert not run_ttme("compare", tmp_path / "runs").err
    assert not run_ttme("compare", tmp_path / "runs", "--json").err
    result = run_ttme("report", tmp_path / "runs", "--out", tmp_path / "report.html", expected_code=1)
    assert "cannot be plotted" in result.err
