import json

import numpy as np
import pytest

from tests.conftest import REAL_RUN
from tests.support.synthetic import write_run
from ttme import compare
from ttme.analysis.comparison.conclusions import format_conclusion
from ttme.analysis.report import histories
from ttme.analysis.report.construction_charts import plot_construction
from ttme.analysis.report.markdown import render_markdown
from ttme.analysis.report.terms import ARM_DEFINITIONS
from ttme.core.arms import ARMS
from ttme.store import open_store
from ttme.store.metadata import TaskRecord


def get_captions(task_name, construction, sha256=None):
    return [chart.caption for chart in plot_construction(TaskRecord(task_name, False, sha256), construction, "")]


def make_guideline(text, created, affirmed, count=1):
    return {"text": text, "count": count, "created": created, "affirmed": affirmed}


def test_plotted_curves_peak_at_the_score():
    heights = np.random.default_rng(0).random(2000)
    ac1_score = 2 * 2000 * np.convolve(heights, heights).max() / heights.sum() ** 2
    erdos_score = np.correlate(heights, 1 - heights, "full").max() / 1000
    assert f"{ac1_score:.7g}" in get_captions("ac1", heights)[1]
    assert f"{erdos_score:.7g}" in get_captions("erdos", heights)[1]


def test_user_construction_is_plotted_only_if_vector_or_matrix():
    assert get_captions("ac1", [1, 2], sha256="f") == [" 2 numbers."]
    assert get_captions("points", [[0, 1], [2, 3], [4, 5]]) == [" 3 by 2."]
    assert [get_captions("other", value) for value in ([[1], [1, 2]], ["a"], {"a": 1}, [], 3)] == [[]] * 5


def test_guideline_active_steps_match_prompts_that_contain_it():
    with open_store(REAL_RUN) as store:
        calls = [call for call in store.calls.iterate_calls() if call.candidate]
        prompts = [(call.step, store.blobs.get_text(call.prompt)) for call in calls]
        guidelines = histories.load_guideline_histories(store)
    assert len(guidelines) == 5
    for guideline in guidelines:
        expected_steps = {step for step, prompt in prompts if f"- {guideline.text[:38]}" in prompt}
        assert set(guideline.get_active_steps(6)) == expected_steps


def test_guideline_history_records_proposals_and_removal(tmp_path):
    updates = {
        1: [make_guideline("old", 1, 1), make_guideline("weak", 1, 1)],
        3: [make_guideline("old", 1, 3, 2)],
        25: [make_guideline("weak", 25, 25)],
    }
    with open_store(write_run(tmp_path / "run", arm="none")) as store:
        for step, memory in updates.items():
            store.db.put_row("guideline_updates", step=step, guidelines=json.dumps(memory))
        guidelines = histories.load_guideline_histories(store)
    assert [(history.text, history.proposal_steps, history.removed_step, history.status) for history in guidelines] == [
        ("old", [1, 3], 25, "expired"),
        ("weak", [1], 3, "displaced"),
        ("weak", [25], None, "kept"),
    ]


def test_improvement_counts_match_candidate_rows(tmp_path):
    with open_store(write_run(tmp_path / "run")) as store:
        rows = store.db.execute_sql("SELECT * FROM candidates")
        counts_by_strategy = histories.count_improvements(store)
    for strategy, counts in counts_by_strategy.items():
        guided = [row for row in rows if row["branch"] == "guided" and row["strategy"] == strategy]
        parents = {(row["step"], row["parent_slot"]) for row in guided}
        direct = [row for row in rows if row["branch"] == "direct" and (row["step"], row["parent_slot"]) in parents]
        assert counts == histories.ImprovementCounts(
            guided=len(guided),
            guided_improved=sum(row["improved"] for row in guided),
            direct=len(direct),
            direct_improved=sum(row["improved"] for row in direct),
        )
    assert sum(counts.guided for counts in counts_by_strategy.values()) == 48


def test_ancestry_links_seed_to_best_candidate(tmp_path):
    with open_store(write_run(tmp_path / "run")) as store:
        ancestors = [change.candidate for change in histories.load_ancestry(store)]
        best_id = store.db.fetch_value("SELECT best FROM steps WHERE step = 5")
    parent_ids = [ancestor.parent for ancestor in ancestors]
    assert [*parent_ids, best_id] == ["seed-0", *(ancestor.id for ancestor in ancestors)]


def test_report_handles_empty_runs_and_invalid_output_paths(tmp_path, run_cli):
    write_run(tmp_path / "new", completed_steps=0)
    output_path = tmp_path / "nested" / "report.html"
    assert run_cli("report", tmp_path, "--out", output_path)[0] == 0
    assert "No run has finished a step yet" in output_path.read_text()
    assert run_cli("report", tmp_path, "--out", tmp_path / "new" / "run.sqlite")[0] == 2
    assert "cannot be written" in run_cli("report", tmp_path, "--out", output_path / "under-a-file.html")[2]
    write_run(tmp_path / "failing", valid_fraction=0, config=None)
    assert run_cli("report", tmp_path, "--out", output_path)[0] == 0
    assert "No candidate has been valid so far" in output_path.read_text()


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        (
            "# Idea\n**Suits:** *any* `a*b*c`",
            "<h5>Idea</h5>\n<p><strong>Suits:</strong> <em>any</em> <code>a*b*c</code></p>",
        ),
        ("x**2 + y**2, f(a)*b*c, __init__, \\(x\\)", "<p>x**2 + y**2, f(a)*b*c, __init__, \\(x\\)</p>"),
        ("<b>a</b> ![b](c) [d](e) &lt;", "<p>&lt;b&gt;a&lt;/b&gt; ![b](c) [d](e) &amp;lt;</p>"),
    ],
)
def test_markdown_keeps_code_and_markup_as_text(markdown, expected):
    assert render_markdown(markdown).strip() == expected


def test_every_built_in_arm_has_a_definition():
    assert ARM_DEFINITIONS.keys() == ARMS.keys()


def test_conclusion_names_no_leader_if_a_run_has_no_score(tmp_path):
    write_run(tmp_path / "a", arm="none", steps=2)
    write_run(tmp_path / "b", steps=2, effect=50)
    write_run(tmp_path / "c", steps=2, seed=1, valid_fraction=0)
    conclusion = format_conclusion(compare(tmp_path).experiments[0])
    assert "no arm can be said to lead: ttme has a score in 1 of 2 runs" in conclusion[0]
