"""Runs each paper task through upstream's patched loop, and compares the run with unpatched upstream."""

import json
import re
from collections import Counter
from functools import partial

import pytest

import ttme
from tests.conftest import require_checkout
from tests.support import stock
from tests.support.runner import ForkedProcess, build_run_argv, query_rows, read_search_state, run_ttme, start_ttme
from tests.support.scripted_step import read_archive_scores
from tests.support.server import ScriptedServer
from ttme.tasks.catalog import PAPER_TASKS

PARENT_COUNT, CANDIDATE_COUNT = 2, 4
EMPTY_PARENT_INSTRUCTION = "Write code to optimize this construction."


def record_upstream_prompts(path):
    """Append each prompt that upstream renders in this process to `path`, as a line of JSON."""
    from transformers import PreTrainedTokenizerBase

    apply_template = PreTrainedTokenizerBase.apply_chat_template

    def apply_and_record(self, *args, **kwargs):
        text = apply_template(self, *args, **kwargs)
        if "reasoning_effort" not in kwargs:  # TTME always passes it
            with path.open("a") as file:
                print(json.dumps(text), file=file)
        return text

    PreTrainedTokenizerBase.apply_chat_template = apply_and_record


def read_generations(run_directory):
    return query_rows(
        run_directory,
        """SELECT c.step, parent_slot, branch, direction, prompt, reply FROM candidates c
           JOIN calls ON candidate = c.id ORDER BY c.step, position""",
    )


def run_without_hook(function, trees, arguments, output_directory):
    """Call `function`, a driver of upstream's loop, on each of `trees` in parallel. Return the results."""
    # The drivers set PYTHONPYCACHEPREFIX. Unless bytecode is written there, every program recompiles its libraries.
    environment = {"PYTHONDONTWRITEBYTECODE": ""} if function is stock.run_thetaevolve else {}
    children = [
        ForkedProcess(function, tree, *arguments, output_directory / f"no-hook-{index}", env=environment)
        for index, tree in enumerate(trees)
    ]
    return [json.loads(child.wait_for_exit().out) for child in children]


def run_unpatched_tttdiscover(checkout, task, model, replies, output_directory):
    paths = ("ttt_discover", "examples/ac_inequalities", "examples/erdos*")
    trees = (stock.copy_unpatched_tree(checkout, output_directory / "unpatched", *paths), checkout.path)
    unpatched, patched = run_without_hook(stock.run_tttdiscover, trees, (task, model, replies), output_directory)
    assert patched == unpatched, "with no hook, the patched tree must give upstream's prompts, archives and RL batches"
    return unpatched


def assert_prompts_extend_upstream(generations, upstream_prompts, interval):
    """Check that each prompt is upstream's, with only guidelines and a direction appended to the user message."""
    for row, upstream_prompt in zip(generations, upstream_prompts, strict=True):
        end = max(upstream_prompt.rfind("<|im_end|>"), upstream_prompt.rfind("<|assistant|>"))
        assert row["prompt"].startswith(upstream_prompt[:end]) and row["prompt"].endswith(upstream_prompt[end:])
        appended = row["prompt"][end : end - len(upstream_prompt)]
        has_guidelines, is_guided = row["step"] >= interval, row["branch"] == "guided"
        assert bool(appended) == (has_guidelines or is_guided)
        assert ("# Guidelines" in appended) == has_guidelines
        assert appended.endswith(row["direction"]) and ("# Direction" in appended) == is_guided


def assert_memory_calls_quote_task(run_directory, upstream_prompts):
    """Check that the task statement in each memory call consists of lines from the parent's prompt."""
    calls = query_rows(run_directory, "SELECT * FROM calls WHERE operation IN ('propose', 'select', 'adapt')")
    assert calls
    for call in calls:
        statement_lines = re.search("<task>\n(.*)\n</task>", call["prompt"], re.DOTALL)[1].splitlines()
        parent_slot = int(re.search(r"/(\d+)", call["key"])[1])
        parent_prompt = upstream_prompts[(PARENT_COUNT * call["step"] + parent_slot) * CANDIDATE_COUNT]
        assert len(statement_lines) > 5
        assert [line for line in statement_lines if line not in parent_prompt] in ([], [EMPTY_PARENT_INSTRUCTION])


def assert_best_score_verifies(run_directory, task):
    summary = ttme.load(run_directory).summary
    assert json.loads(run_ttme("verify", task, summary.best.construction, "--json").out)["score"] == summary.best.score
    scores = [row["score"] for row in query_rows(run_directory, "SELECT score FROM candidates WHERE score NOT NULL")]
    if summary.seed_score is not None:
        scores.append(summary.seed_score)
    assert summary.best.score == pytest.approx((max if PAPER_TASKS[task].maximize else min)(scores), rel=1e-12)


def assert_errors_name_failing_line(run_directory):
    failures = query_rows(run_directory, "SELECT error, detail, code FROM candidates WHERE error LIKE 'KeyError%'")
    assert failures
    for failure in failures:
        assert failure["error"] == "KeyError: 3"
        line_number = int(re.fullmatch(r"line (\d+): \{\}\[3\]", failure["detail"])[1])
        assert failure["code"].split("\n")[line_number - 1].strip() == "{}[3]"


@pytest.mark.parametrize(
    ("framework", "task", "budget", "interval"),
    [
        ("tttdiscover", "erdos", 1000, 2),
        ("tttdiscover", "ac1", 1000, 1),
        ("tttdiscover", "ac2", 1000, 1),
        ("thetaevolve", "ac3", 60, 2),
        ("thetaevolve", "hadamard", 300, 1),
        ("thetaevolve", "ac2", 4, 1),  # the seed program needs over a minute, so this also covers a failed parent
    ],
)
def test_memory_only_appends_to_upstream_prompts(framework, task, budget, interval, model_directories, tmp_path):
    checkout = require_checkout(framework, task)
    model = model_directories["qwen3" if framework == "tttdiscover" else "deepseek"]
    none_directory, ttme_directory, prompts_path = tmp_path / "none", tmp_path / "ttme", tmp_path / "prompts.jsonl"
    step_count = 2 * interval  # two memory updates
    settings = {"steps": step_count, "parents": PARENT_COUNT, "candidates": CANDIDATE_COUNT, "budget": budget}
    with ScriptedServer(model) as server:
        build_argv = partial(build_run_argv, framework, task, model=model, url=server.url, **settings)
        runs = [
            start_ttme(*build_argv(none_directory, arm="none")),
            start_ttme(
                *build_argv(ttme_directory, memory__interval=interval),
                initializer=partial(record_upstream_prompts, prompts_path),
            ),
        ]
        for run in runs:
            run.wait_for_exit()

    assert read_search_state(none_directory) == read_search_state(ttme_directory)
    assert query_rows(none_directory, "SELECT DISTINCT operation FROM calls") == [{"operation": "generate"}]
    for table in ("guideline_updates", "strategy_updates"):
        update_steps = [row["step"] for row in query_rows(ttme_directory, f"SELECT step FROM {table}")]
        assert update_steps == [interval - 1, step_count - 1]
    generations = read_generations(ttme_directory)
    branch_counts = Counter((row["step"], row["parent_slot"], row["branch"]) for row in generations)
    assert list(branch_counts.values()) == [CANDIDATE_COUNT // 2] * (step_count * PARENT_COUNT * 2)

    if framework == "tttdiscover":
        unpatched = run_unpatched_tttdiscover(checkout, task, model, [row["reply"] for row in generations], tmp_path)
        assert len(unpatched["rl"]) == step_count
        upstream_prompts = unpatched["prompts"]
        assert [row["prompt"] for row in read_generations(none_directory)] == upstream_prompts
        tolerance = 1e-14 if task == "erdos" else 0
        assert read_archive_scores(none_directory) == pytest.approx(unpatched["archives"][-1], rel=tolerance, abs=0)
    else:
        lines = prompts_path.read_text().splitlines()
        upstream_prompts = [json.loads(line) for line in lines for _ in range(CANDIDATE_COUNT)]
    assert_prompts_extend_upstream(generations, upstream_prompts, interval)
    assert_memory_calls_quote_task(ttme_directory, upstream_prompts)
    assert_best_score_verifies(ttme_directory, task)
    assert_errors_name_failing_line(ttme_directory)


def remove_timings(prompts):
    return [re.sub(r"(eval_time|program_runtime): [\d.]+", "", prompt) for prompt in prompts]


def test_thetaevolve_none_arm_matches_unpatched_upstream(model_directories, tmp_path):
    checkout, model = require_checkout("thetaevolve", "ac3"), model_directories["deepseek"]
    run_directory = tmp_path / "run"
    with ScriptedServer(model) as server:
        settings = {"arm": "none", "steps": 3, "candidates": 2}
        run_ttme(*build_run_argv("thetaevolve", "ac3", run_directory, model, server.url, **settings))
    generations = read_generations(run_directory)
    paths = ("slime", "openevolve_adapted/openevolve", "*/examples/third*")
    trees = (stock.copy_unpatched_tree(checkout, tmp_path / "unpatched", *paths), checkout.path)
    replies = [row["reply"] for row in generations]
    for result in run_without_hook(stock.run_thetaevolve, trees, (model, replies), tmp_path):
        assert remove_timings(result["prompts"]) == remove_timings(row["prompt"] for row in generations)
        assert result["archives"][-1] == read_archive_scores(run_directory)
