"""Reads and resumes runs in store format 1.

Commit ef85b17 wrote both runs in tests/store/format_1, against the scripted server. One was killed in step 3.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.conftest import require_checkout
from tests.support.runner import query_rows, run_ttme
from tests.support.server import ScriptedServer
from ttme import load
from ttme.inference.hub import fetch_model
from ttme.search.replay import derive_seed
from ttme.store import open_store

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "store" / "format_1"


def read_tables(run_directory):
    with closing(sqlite3.connect(run_directory / "run.sqlite")) as connection:
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: set(connection.execute(f"SELECT * FROM {name}")) for name in names}


@pytest.mark.parametrize(("name", "step_count"), [("finished", 4), ("killed", 3)])
def test_commands_read_old_store_without_modifying_it(name, step_count, tmp_path):
    run_directory = shutil.copytree(FORMAT_1_DIRECTORY / name, tmp_path / name)
    tables = read_tables(run_directory)
    original_bytes = (run_directory / "run.sqlite").read_bytes()
    summary = json.loads(run_ttme("show", run_directory, "--json").out)
    assert summary["steps_done"] == step_count and summary["guidelines"] and summary["strategies"]
    assert summary["notes"]["total"] == len(tables["notes"])
    exported_count = len(run_ttme("export", run_directory).out.splitlines())
    assert exported_count == len(tables["candidates"]) == summary["candidates"]["total"]
    assert len(run_ttme("export", run_directory, "--calls").out.splitlines()) == len(tables["calls"])
    assert summary["guidelines"][0]["text"] in run_ttme("export", run_directory, "--memory").out
    verified = json.loads(run_ttme("verify", "demo", summary["best"]["construction"], "--json").out)
    assert verified["score"] == pytest.approx(summary["best"]["score"], rel=1e-12)
    comparison = json.loads(run_ttme("compare", run_directory, "--json").out)
    assert comparison["experiments"][0]["equal_candidates"]["arms"]["ttme"]["best"] == summary["best"]["score"]
    run_ttme("report", run_directory, "--out", tmp_path / "page.html")
    assert summary["strategies"][0]["label"] in (tmp_path / "page.html").read_text()
    assert (run_directory / "run.sqlite").read_bytes() == original_bytes


def test_killed_run_resumes_with_stored_settings_and_reports_changes(tmp_path):
    require_checkout("tttdiscover")
    run_directory = shutil.copytree(FORMAT_1_DIRECTORY / "killed", tmp_path / "killed")
    old_tables = read_tables(run_directory)
    finished_calls = query_rows(run_directory, "SELECT key FROM calls WHERE step < 3")
    finished_seeds = {derive_seed(0, row["key"]) for row in finished_calls}
    argv = ["run", "tttdiscover", "--model", MODEL, "--out", run_directory, "--steps", 4, "--parents", 2]
    argv += ["--candidates", 4, "--set=constrain=false", "--set=reply_tokens=1000"]
    with ScriptedServer(fetch_model(MODEL, None), model_root=MODEL) as server:
        process = run_ttme(*argv, "--endpoint", server.url)
    assert "source has changed" in process.err and "so have its prompts" in process.err
    assert not finished_seeds & {request["seed"] for request in server.requests}
    new_tables = read_tables(run_directory)
    assert all(old_tables[name] <= new_tables[name] for name in ("steps", "blobs", "guideline_updates", "notes"))
    run = load(run_directory)
    assert (run.summary.steps_done, len(run.candidates)) == (4, 32)
    with open_store(run_directory) as store:
        assert store.metadata.settings["limits"]["memory_mb"] == 4096
        assert store.db.fetch_value("PRAGMA user_version") == 5
