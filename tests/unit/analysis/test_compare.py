import csv
import json
import re
import shutil

import pytest
from markdown_it import MarkdownIt

from tests.support.injection import INJECTION_TEXT
from tests.support.synthetic import CHAT_START, write_run
from ttme.store import open_store

TEXT_FORMATS = ("terminal", "csv", "markdown", "latex")


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for seed in range(5):
        write_run(directory / "ttt" / str(seed), arm="ttt", seed=seed)
        write_run(directory / "ttme" / str(seed), arm="ttme", seed=seed, effect=2)
    return directory


@pytest.fixture
def compare_runs(run_cli):
    def run_compare(*argv):
        code, out, error = run_cli("compare", *argv, "--json")
        assert code == 0, error
        return json.loads(out)

    return run_compare


def test_simulated_effect_is_detected_in_run_directories(study_directory, compare_runs):
    [result] = compare_runs(study_directory)["experiments"]
    [pair], arms = result["equal_candidates"]["pairs"], result["equal_candidates"]["arms"]
    assert (pair["better"], pair["against"], pair["exact"]) == ("ttme", "ttt", True)
    assert pair["p"] == pytest.approx(2 / 252)
    assert pair["interval"][0] < pair["difference"] < pair["interval"][1] < 0
    assert result["uncontrolled"] == result["warnings"] == []
    with open_store(study_directory / "ttme" / "0") as store:
        first_better_step = store.db.fetch_value(
            "SELECT min(step) FROM steps WHERE best_score < ?", arms["ttt"]["mean"]
        )
        validity = store.db.fetch_value("SELECT avg(score IS NOT NULL) FROM candidates")
    assert arms["ttme"]["runs"][0]["passes_baseline_at"] == first_better_step is not None
    assert arms["ttme"]["runs"][0]["validity"] == pytest.approx(validity)


def test_training_arm_has_fewer_steps_at_equal_compute(study_directory, compare_runs):
    [result] = compare_runs(study_directory)["experiments"]
    steps = {name: [run["steps"] for run in arm["runs"]] for name, arm in result["equal_compute"]["arms"].items()}
    assert max(steps["ttt"]) < min(steps["ttme"]) <= max(steps["ttme"]) == 6
    cost = result["cost"]["ttt"]
    assert cost["total"]["flops"] == pytest.approx(cost["generate"]["flops"] + cost["train"]["flops"])
    assert cost["train"]["seconds"] == pytest.approx(6 * 400)


def test_duplicate_seeds_are_counted_once(study_directory, tmp_path, compare_runs):
    shutil.copytree(study_directory / "ttme" / "0", tmp_path / "copy")
    (tmp_path / "link").symlink_to(study_directory / "ttme" / "1")
    result = compare_runs(study_directory, study_directory / "ttme" / "2", tmp_path / "copy", tmp_path / "link")
    assert result["experiments"][0]["equal_candidates"]["pairs"][0]["seeds"] == [5, 5]
    [reason] = result["left_out"]
    assert "repeats the arm and seed" in reason


def test_runs_are_truncated_to_the_unfinished_run(tmp_path, compare_runs):
    write_run(tmp_path / "a", arm="none")
    write_run(tmp_path / "b", completed_steps=3)
    write_run(tmp_path / "c", completed_steps=0, seed=1)
    result = compare_runs(tmp_path)
    [experiment] = result["experiments"]
    assert experiment["equal_candidates"]["budget"] == experiment["cost"]["ttme"]["generate"]["calls"] == 48
    with open_store(tmp_path / "a") as store:
        expected = store.db.fetch_value("SELECT best_score FROM steps WHERE step = 2")
    assert experiment["equal_candidates"]["arms"]["none"]["mean"] == expected
    assert "truncated to the 48 candidates" in experiment["warnings"][0]
    assert "has not finished a step" in result["left_out"][0]


def test_experiments_are_separate_and_matched_to_paper_results(tmp_path, compare_runs, run_cli):
    write_run(tmp_path / "paper", task="ac2")
    write_run(tmp_path / "task", task="erdos")
    write_run(tmp_path / "framework", task="ac2", framework="thetaevolve")
    write_run(tmp_path / "model", task="ac2", model="other/model")
    write_run(tmp_path / "file", metadata={"task": {"name": "ac2", "maximize": True, "sha256": "f" * 64}})
    experiments = compare_runs(tmp_path)["experiments"]
    assert len(experiments) == 5
    paper_scores = [result["paper"]["arms"]["ttme"]["score"] for result in experiments if result["paper"]]
    assert paper_scores == [0.949248, 0.380927]
    assert "erdos, paper's" in run_cli("compare", tmp_path)[1]
    assert "aper's" not in run_cli("compare", tmp_path / "file")[1]


def test_confounders_are_listed(tmp_path, compare_runs):
    start = {"time": 5, "hardware": {"cpu": "Made-up CPU", "cores": 2, "gpus": ["H100"]}, "clean": False}
    start |= {"versions": {"ttme": "0.1.0"}, "serving": "endpoint", "sandbox": "bubblewrap"}
    metadata = {"starts": [start], "prompts": {"distill": "e" * 64}, "upstream": {"commit": "other"}}
    write_run(tmp_path / "a", arm="none", steps=4, settings={"task": "other/ac1"})
    write_run(tmp_path / "b", settings={"temperature": 0.7}, metadata=metadata)

    def get_confounders():
        [result] = compare_runs(tmp_path)["experiments"]
        return {confounder["what"]: confounder["values"] for confounder in result["uncontrolled"]}

    confounders = get_confounders()
    # prompt.distill is not listed, because arm=none does not use that template.
    assert set(confounders) == {"checkout", "hardware.cores", "temperature", "upstream.commit"}
    assert confounders["temperature"] == {"1.0": ["none"], "0.7": ["ttme"]}
    write_run(tmp_path / "c", arm="guidelines")
    assert "prompt.distill" in get_confounders()


def test_runs_with_different_settings_are_separate_variants(tmp_path, compare_runs):
    write_run(tmp_path / "a", settings={"budget": 1})
    write_run(tmp_path / "b", settings={"budget": 2})
    [result] = compare_runs(tmp_path, "--baseline", "ttme (budget=2)")["experiments"]
    assert list(result["cost"]) == ["ttme (budget=1)", "ttme (budget=2)"]
    assert result["equal_candidates"]["pairs"][0]["against"] == "ttme (budget=2)"


def test_unknown_flops_fall_back_to_tokens_unless_an_arm_trains(tmp_path, compare_runs, run_cli):
    for arm in ("none", "ttme", "ttt"):
        write_run(tmp_path / arm, arm=arm, config=None)
    assert compare_runs(tmp_path / "none", tmp_path / "ttme")["experiments"][0]["equal_compute"]["unit"] == "tokens"
    assert "No comparison at equal compute" in run_cli("compare", tmp_path)[1]


@pytest.mark.parametrize("output_format", TEXT_FORMATS)
def test_each_format_includes_conclusion_and_paper_score(study_directory, run_cli, output_format):
    out = run_cli("compare", study_directory, "--format", output_format)[1]
    assert "The arm ttme is better." in out
    assert "1.504329" in out


def test_each_format_escapes_names(tmp_path, run_cli):
    for arm in ("none", "ttme"):
        write_run(
            tmp_path / arm, arm=arm, task="=1+1", model=INJECTION_TEXT, settings={"note": f"@{arm}\n{INJECTION_TEXT}"}
        )
    outputs = {name: run_cli("compare", tmp_path, "--format", name)[1] for name in TEXT_FORMATS}
    assert not any("\x1b" in text for text in outputs.values())
    assert "[/bold]" in outputs["terminal"]

    rows = list(csv.reader(outputs["csv"].splitlines()))
    assert {len(row) for row in rows} == {5}
    assert rows[1][2].startswith("'=1+1")
    assert all(re.match(r"[^=+@-]|-[\d.]+(e-\d+)?$|$", cell) for row in rows for cell in row)

    html = MarkdownIt().enable("table").render(outputs["markdown"])
    assert "<script" not in html
    assert html.count("a|b_%&amp;#") == 1
    assert re.search(r"<td[^>]*>@ttme &lt;/script&gt;.*\|im_end\|", html)

    assert r"\$\textbackslash{}bad\{\$ a\textbar{}b\_\%\&\#" in outputs["latex"]


def test_invalid_arguments_are_reported(study_directory, tmp_path, run_cli):
    for argv, expected_code, message in [
        ([tmp_path / "absent"], 2, "is not a directory"),
        ([tmp_path], 2, "contains no run"),
        ([study_directory, "--baseline", "none"], 2, "They have: ttt, ttme"),
        ([study_directory, "--json", "--format", "csv"], 2, "Give one of them"),
    ]:
        code, _, error = run_cli("compare", *argv)
        assert code == expected_code and message in error
    write_run(tmp_path / "new", completed_steps=0)
    assert "no run has finished a step" in run_cli("compare", tmp_path)[2]


def test_method_option_is_a_confounder_only_between_method_files(tmp_path, compare_runs):
    write_run(tmp_path / "a", arm="none", steps=1)
    write_run(tmp_path / "b", arm="first", steps=1, settings={"method": {"depth": 1}})
    assert compare_runs(tmp_path)["experiments"][0]["uncontrolled"] == []
    write_run(tmp_path / "c", arm="second", steps=1)
    [confounder] = compare_runs(tmp_path)["experiments"][0]["uncontrolled"]
    assert confounder == {"what": "method.depth", "values": {"1": ["first"], "unset": ["second"]}}


def test_chat_server_is_a_confounder_only_where_runs_differ(tmp_path, compare_runs):
    write_run(tmp_path / "a", arm="none", steps=1, metadata={"starts": [CHAT_START]})
    write_run(tmp_path / "b", steps=1, metadata={"starts": [CHAT_START]})
    [result] = compare_runs(tmp_path)["experiments"]
    assert (result["uncontrolled"], result["left_to_server"]) == ([], ["top-p"])
    start = CHAT_START | {"server": {"model": "served", "version": "2"}, "uncontrolled": ["top-p", "the seed"]}
    write_run(tmp_path / "c", arm="guidelines", steps=1, metadata={"starts": [start]})
    confounders = {item["what"]: item["values"] for item in compare_runs(tmp_path)["experiments"][0]["uncontrolled"]}
    assert confounders == {
        "server.version": {"1": ["none", "ttme"], "2": ["guidelines"]},
        "left to the chat server": {"the seed": ["guidelines"]},
    }
