"""`ttme compare --summary`."""

import csv
import json
from itertools import product
from statistics import mean

import pytest

import ttme
from tests.support.injection import INJECTION_TEXT
from tests.support.latex import compile_latex
from tests.support.synthetic import write_run


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for task, arm, seed in product(("ac1", "ac2"), ("none", "ttme"), range(4)):
        effect = 5 * ((arm == "ttme") == (task == "ac1"))
        write_run(directory / f"{task}-{arm}-{seed}", task=task, arm=arm, seed=seed, effect=effect, steps=3)
    return directory


def test_cells_have_the_mean_and_cost_of_their_runs(study_directory, run_cli):
    rows = json.loads(run_cli("compare", study_directory, "--summary", "--json")[1])["rows"]
    cells = {(row["arm"], task): cell for row in rows for task, cell in row["tasks"].items()}
    assert len(cells) == 4
    for (arm, task), cell in cells.items():
        summaries = [ttme.load(path).summary for path in study_directory.glob(f"{task}-{arm}-*")]
        assert cell["search"]["mean"] == mean(summary.best.score for summary in summaries)
        assert cell["tokens"] == mean(summary.tokens.total for summary in summaries)
    assert {key for key, cell in cells.items() if cell["search"]["is_best"]} == {("ttme", "ac1"), ("none", "ac2")}
    assert [key for key, cell in cells.items() if cell["search"]["beats_baseline"]] == [("ttme", "ac1")]


def test_each_format_is_one_table_that_marks_the_best(study_directory, run_cli):
    best = ttme.compare(study_directory, summary=True).rows[1].tasks["ac1"].search
    text = f"{best.mean:#.7g} ± {best.sd:.2g}"
    outputs = {
        name: run_cli("compare", study_directory, "--summary", "--format", name)[1]
        for name in ("terminal", "markdown", "latex", "csv")
    }
    assert f"*{text}†" in outputs["terminal"]
    assert f"**{text}†**" in outputs["markdown"] and outputs["markdown"].count("**") == 4
    assert outputs["latex"].count(r"\begin{tabular}") == 1 and outputs["latex"].count(r"\textbf") == 2
    assert rf"\textbf{{\boldmath {best.mean:#.7g} $\pm$" in outputs["latex"]
    rows = list(csv.DictReader(outputs["csv"].splitlines()))
    assert [(row["arm"], row["ac1/search/is_best"]) for row in rows] == [("none", "False"), ("ttme", "True")]
    assert float(rows[1]["ac1/search/mean"]) == best.mean
    assert ttme.compare(study_directory, summary=True, format="latex") + "\n" == outputs["latex"]


def test_runs_that_are_not_comparable_share_no_cell_or_row(tmp_path):
    def write_own_run(name, task, sha256="a" * 64, **options):
        metadata = {"task": {"name": task, "maximize": True, "sha256": sha256}}
        write_run(tmp_path / name, task=task, arm="mine", steps=2, metadata=metadata, **options)

    write_own_run("a", "first", settings={"method": {"depth": 10}})
    write_own_run("b", "first", settings={"method": {"depth": 2}}, seed=1)
    write_own_run("c", "first", seed=2)
    write_own_run("d", "first", "b" * 64, settings={"method": {"depth": 2}}, seed=3)
    write_own_run("e", "second", settings={"method": {"depth": 3}, "budget": 5})
    write_own_run("f", "second", model="other", completed_steps=1)
    summary = ttme.compare(tmp_path, summary=True)
    assert [(row.model, row.arm, list(row.tasks)) for row in summary.rows] == [
        ("Qwen/Qwen3-8B", "mine (method.depth=2)", ["first (file aaaaaaaa)", "first (file bbbbbbbb)"]),
        ("Qwen/Qwen3-8B", "mine (method.depth=3)", ["second"]),
        ("Qwen/Qwen3-8B", "mine (method.depth=10)", ["first (file aaaaaaaa)"]),
        ("Qwen/Qwen3-8B", "mine (method.depth=unset)", ["first (file aaaaaaaa)"]),
        ("other", "mine", ["second"]),
    ]
    assert {cell.search.seeds for row in summary.rows for cell in row.tasks.values()} == {1}
    text = ttme.compare(tmp_path, summary=True, format="markdown")
    assert "(2 of 3 tasks)" in text and "16 on second with tttdiscover, other" in text
    assert "Some runs are unfinished: second, other" in text


def test_arm_with_an_unscored_seed_is_not_marked_best(tmp_path):
    write_run(tmp_path / "a", arm="none", steps=2)
    write_run(tmp_path / "b", arm="guidelines", steps=2, effect=5)
    write_run(tmp_path / "c", steps=2, effect=50)
    write_run(tmp_path / "d", steps=2, seed=1, valid_fraction=0)
    scores = {row.arm: row.tasks["ac1"].search for row in ttme.compare(tmp_path, summary=True).rows}
    assert scores["ttme"].mean < scores["guidelines"].mean
    assert [arm for arm, score in scores.items() if score.is_best] == ["guidelines"]
    assert "(1 of 2 scored)" in ttme.compare(tmp_path, summary=True, format="terminal")


@pytest.mark.parametrize("is_summary", [True, False])
def test_latex_compiles_with_any_text(tmp_path, is_summary):
    text = f'{INJECTION_TEXT} \\input{{absent}} ^^M ~ "Erdős" ą 中 λ 🙂 --\n\n]'
    for arm in ("none", "[*mine_%"):
        write_run(tmp_path / arm, arm=arm, task=text, model=text, steps=2, completed_steps=1, settings={text: arm})
    latex = ttme.compare(tmp_path, summary=is_summary, format="latex")
    assert latex.isascii() and r"Erd\H{o}s" in latex and "(U+4E2D)" in latex and r"\input" not in latex
    compile_latex(latex, tmp_path)
