import json
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.conftest import REAL_RUN
from tests.support.injection import INJECTION_TEXT
from tests.support.synthetic import EXAMPLE_EFFECTS, write_run
from ttme import load
from ttme.store import open_store


def test_show_matches_export_for_unfinished_run(tmp_path, run_cli):
    run_directory = write_run(tmp_path / "run", steps=6, completed_steps=4)
    summary = json.loads(run_cli("show", run_directory, "--json")[1])
    records = [json.loads(line) for line in run_cli("export", run_directory)[1].splitlines()]
    calls = [json.loads(line) for line in run_cli("export", run_directory, "--calls")[1].splitlines()]

    assert summary["steps_done"] == 4
    assert summary["candidates"]["total"] == len(records) == 4 * 16 + 8
    assert summary["candidates"]["valid"] == sum(record["valid"] for record in records)
    assert summary["candidates"]["guided"] == sum(bool(record["direction"]) for record in records) == 32
    best = min((r for r in records if r["valid"] and r["step"] < 4), key=lambda r: r["score"])
    assert summary["best"]["score"] == best["score"]
    assert Path(summary["best"]["program"]).read_text() == best["code"]
    assert summary["tokens"]["reply"] == sum(call["reply_tokens"] for call in calls)
    assert all(" " in call["prompt"] and " " in call["reply"] for call in calls)
    assert len(summary["guidelines"]) == 4
    assert max(strategy["updated"] for strategy in summary["strategies"]) == 3
    assert summary["warnings"] == []


def test_empty_run_has_no_best_score_or_records(tmp_path, run_cli):
    run_directory = write_run(tmp_path / "run", completed_steps=0, parents=0)
    assert json.loads(run_cli("show", run_directory, "--json")[1])["best"]["score"] is None
    assert "none yet" in run_cli("show", run_directory)[1]
    assert run_cli("export", run_directory) == (0, "", "")


def test_show_warns_about_checkout_failures_and_empty_memory(tmp_path, run_cli):
    run_directory = write_run(
        tmp_path / "run", valid_fraction=0, metadata={"starts": [{"clean": True}, {"clean": False}]}
    )
    with open_store(run_directory) as store, store.begin_transaction():
        for index in range(4):
            store.db.put_row("incidents", step=5, kind="fallback", subject=f"adapt {index}", detail="cut off twice")
    text = run_cli("show", run_directory)[1]
    assert "modified checkout" in text
    assert "Candidates keep failing: 0 of 64" in text
    assert "Memory calls gave nothing usable since step 0: adapt 4 of" in text
    assert "Strategy Memory is still empty after 3 updates" in text
    assert "Guideline Memory" not in text


def test_warning_names_settings_if_run_ends_before_first_update(tmp_path, run_cli):
    warnings = json.loads(run_cli("show", write_run(tmp_path / "run", steps=1), "--json")[1])["warnings"]
    assert warnings == [
        f"The run ended before {name} Memory's first update. Raise --steps, or lower memory.interval."
        for name in ("Guideline", "Strategy")
    ]


def test_control_characters_in_model_text_are_escaped(tmp_path, run_cli):
    run_directory = write_run(tmp_path / "run", text_suffix=INJECTION_TEXT)
    shown, exported = run_cli("show", run_directory)[1], run_cli("export", run_directory)[1]
    assert "\x1b" not in shown + exported
    assert "[/bold] \\x1b[31m" in shown
    assert INJECTION_TEXT in json.loads(exported.splitlines()[0])["code"]


@pytest.mark.parametrize("command", ["show", "export"])
def test_missing_or_corrupt_store_is_reported(tmp_path, run_cli, command):
    code, _, error = run_cli(command, tmp_path)
    assert code == 2 and (f"{tmp_path} " in error and "no run.sqlite" in error)
    store_path = write_run(tmp_path / "run") / "run.sqlite"
    data = store_path.read_bytes()
    store_path.write_bytes(data[:4096] + bytes(len(data) - 4096))
    code, _, error = run_cli(command, store_path.parent)
    assert code == 1
    assert "cannot be read" in error


def test_show_gives_guidelines_as_the_prompts_had_them(run_cli):
    guidelines = json.loads(run_cli("show", REAL_RUN, "--json")[1])["guidelines"]
    text = run_cli("show", REAL_RUN)[1]
    prompts = "\n".join(call["prompt"] for call in load(REAL_RUN).calls if call["operation"] == "generate")
    first = guidelines[0]
    assert f"\n- {first['prompt_text']}\n" in prompts and first["text"] not in prompts + text
    assert f"(cut from 307 characters) {first['prompt_text']}" in text
    assert [guideline["created"] for guideline in guidelines if guideline["prompt_text"] is None] == [5]


def test_effect_is_helpful_or_harmful_only_if_its_interval_excludes_zero(tmp_path, run_cli):
    run_directory = write_run(tmp_path / "run", arm="ttme-adaptive", steps=2, effects=EXAMPLE_EFFECTS)
    summary = json.loads(run_cli("show", run_directory, "--json")[1])
    assert summary["effects"] == [asdict(effect) | {"prompt_text": None} for effect in EXAMPLE_EFFECTS]
    assert summary["warnings"] == []
    assert run_cli("show", run_directory)[1].partition("Effects (3)\n")[2].splitlines()[:9] == [
        "  Guideline: Check the shape",
        "    validity +0.80 (+0.20 to +1.40), helpful; improvement +0.30 (-0.10 to +0.70), inconclusive",
        "    shown 30, withheld 10; probability now 90.0%",
        "  Strategy s1: Restarts",
        "    validity -0.50 (-1.00 to +0.00), inconclusive; improvement -0.90 (-1.50 to -0.30), harmful",
        "    shown 12, withheld 20; probability now 0, retired",
        "  Any direction",
        "    validity not tested; improvement not tested",
        "    shown 0, withheld 8; probability now 50.0%",
    ]
