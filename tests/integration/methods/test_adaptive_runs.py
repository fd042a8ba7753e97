"""The arm ttme-adaptive in whole runs."""

from tests.support.runner import query_rows, read_full_state, run_ttme
from ttme.store import open_store


def test_extended_run_equals_uninterrupted_run(framework, build_short_run, copy_baseline_run):
    baseline = copy_baseline_run(framework, arm="ttme-adaptive")
    for steps in (2, 4):
        argv, run_directory = build_short_run(framework, arm="ttme-adaptive", steps=steps)
        run_ttme(*argv)
    assert read_full_state(run_directory) == read_full_state(baseline)
    assert query_rows(run_directory, "SELECT * FROM effects") == query_rows(baseline, "SELECT * FROM effects")


def test_stored_counts_match_prompts(copy_baseline_run):
    run_directory = copy_baseline_run(arm="ttme-adaptive")
    prompts = [row["prompt"] for row in query_rows(run_directory, "SELECT prompt FROM calls WHERE candidate NOT NULL")]
    guided = query_rows(run_directory, "SELECT strategy FROM candidates WHERE branch = 'guided'")
    with open_store(run_directory) as store:
        effects = store.memories.get_memory_after().effects
    assert {effect.kind for effect in effects} == {"guideline", "strategy", "direction"}
    for effect in effects:
        if effect.kind == "guideline":
            assert 0 < effect.shown_count == sum(effect.text in prompt for prompt in prompts) < 16
            assert effect.shown_count + effect.withheld_count == 16
        else:
            assert effect.shown_count == sum(effect.strategy in (None, row["strategy"]) for row in guided)


def test_memory_calls_take_at_most_half_of_ttme_tokens(copy_baseline_run):
    query = "SELECT sum(prompt_tokens + reply_tokens) AS tokens FROM calls WHERE operation != 'generate'"
    (adaptive,) = query_rows(copy_baseline_run(arm="ttme-adaptive", name="adaptive"), query)
    (ttme,) = query_rows(copy_baseline_run(), query)
    assert 0 < adaptive["tokens"] <= ttme["tokens"] / 2
