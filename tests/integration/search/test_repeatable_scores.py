"""The best score is reproducible: noisy scores are resampled, and programs are seeded."""

import json
import subprocess
import sys
from functools import partial

import pytest

from tests.support import fake_llm
from tests.support.runner import query_rows, read_full_state, run_ttme
from tests.support.scripted_step import run_first_step
from tests.support.user_tasks import make_guess_program, write_task_directory
from ttme import load

NOISY_EVALUATOR = """\
import runpy
import numpy as np
def evaluate(path):
    return {"combined_score": runpy.run_path(path)["answer"]() + np.random.default_rng().normal()}
"""
TASK_HEADER = """\
import numpy as np
DESCRIPTION = "A number."
MAXIMIZE = False
SEED_PROGRAM = "def solve(previous):\\n    return [9.0]"
"""
NOISY_TASK = f"""\
{TASK_HEADER}def score(values):
    return values[0] + np.random.default_rng().normal(0, 0.1)
"""
DISTINCT_VALUES_TASK = f"""\
{TASK_HEADER}def score(values):
    assert len(set(values)) == len(values)
    return np.mean(values)
"""
WORKER_PROGRAM_HEADER = """\
import multiprocessing as mp, random
from concurrent.futures import ProcessPoolExecutor
def draw(_=0):
    return random.random() + np.random.rand() + np.random.default_rng().random() + random.Random().random()
def send(queue):
    queue.put(draw())
def solve(previous):
"""
WORKER_PROGRAM_BODIES = [
    "return list(ProcessPoolExecutor(2).map(draw, range(8)))",
    "return list(ProcessPoolExecutor(1).map(draw, range(8)))",
    "return mp.get_context('fork').Pool(3).map(draw, range(8), 1)",
    "pool = mp.get_context('fork').Pool(3); return [r.get() for r in [pool.apply_async(draw) for _ in range(8)]]",
    "from joblib import Parallel, delayed; return Parallel(2)(delayed(draw)() for _ in range(8))",
    "queue = mp.Queue(); return [mp.Process(target=send, args=[queue]).start() or queue.get() for _ in range(2)]",
]


def make_answer_generator(value, signature="def guess():"):
    """Return a `generate_answer` whose programs all return `value` and differ only in a comment."""

    def generate_answer(prompt, rng):
        code = f"{signature}\n    return {value}  # {rng.random()}"
        return fake_llm.format_diff(signature, code) if "SEARCH/REPLACE" in prompt else fake_llm.format_code_block(code)

    return generate_answer


@pytest.mark.parametrize(("true_score", "beats_seed"), [(0.5, False), (6, True)])
def test_noisy_best_is_selected_and_reported_on_fresh_seeds(
    framework, true_score, beats_seed, build_short_run, server, tmp_path
):
    task_directory = write_task_directory(tmp_path / "task", evaluator_py=NOISY_EVALUATOR)
    server.generate_answer = make_answer_generator(true_score)
    build_run = partial(build_short_run, framework, task_directory, arm="none", parents=1)
    argv, run_directory = build_run(steps=2)
    assert "the score is noisy" in run_ttme(*argv).err

    best = load(run_directory).best
    assert best.candidate.startswith("seed") != beats_seed and best.draw_count >= 8
    assert abs(best.score - max(true_score, 1)) < 3 * best.standard_error < 2
    assert max(row["score"] for row in query_rows(run_directory, "SELECT score FROM candidates")) > best.score + 0.5
    assert not query_rows(run_directory, "SELECT * FROM incidents WHERE kind = 'rescored'")
    rerun = json.loads(run_ttme("rerun", run_directory, "--json").out)
    assert rerun["agrees"] and rerun["is_noisy"] and rerun["best_score"] == best.score

    argv, resumed_directory = build_run(steps=1, name="resumed")
    run_ttme(*argv)
    run_ttme(*argv, "--set=steps=2")
    assert read_full_state(resumed_directory) == read_full_state(run_directory)


def test_noisy_task_file_reports_standard_error(framework, build_short_run, server, tmp_path):
    (tmp_path / "task.py").write_text(NOISY_TASK)
    server.generate_answer = make_answer_generator("[2.0]", "def solve(previous):")
    argv, run_directory = build_short_run(framework, tmp_path / "task.py", arm="none", steps=1, parents=1, candidates=1)
    assert "standard error" in run_ttme(*argv).out
    best = load(run_directory).best
    assert best.score == pytest.approx(2, abs=0.25) and 0 < best.standard_error < 0.1


def test_deterministic_best_is_not_resampled(build_short_run, server, tmp_path):
    task_directory = write_task_directory(tmp_path / "task")
    replies = [fake_llm.format_code_block(make_guess_program(f"return {value}")) for value in (5, 7, 3)]
    _, run_directory = run_first_step(build_short_run, server, "tttdiscover", task_directory, replies, arm="none")
    best = load(run_directory).best
    assert (best.score, best.draw_count, best.standard_error) == (0.007, None, None)


def test_metrics_are_averaged_and_logged_unless_score_metric_is_set(framework, build_short_run, server, tmp_path):
    evaluator = "import runpy\ndef evaluate(path):\n    return {'size': runpy.run_path(path)['answer'](), 'speed': 3}"
    task_directory = write_task_directory(tmp_path / "task", evaluator_py=evaluator)
    server.generate_answer = make_answer_generator(9)
    build_run = partial(build_short_run, framework, task_directory, arm="none", steps=1, parents=1, candidates=1)
    argv, run_directory = build_run()
    assert "the mean of size, speed" in run_ttme(*argv).err
    assert load(run_directory).best.score == 6
    argv, run_directory = build_run(score_metric="size", name="size")
    assert "the mean of" not in run_ttme(*argv).err
    assert load(run_directory).best.score == 9


def test_worker_processes_are_seeded_from_candidate_seed(build_short_run, server, tmp_path):
    (tmp_path / "task.py").write_text(DISTINCT_VALUES_TASK)
    replies = [fake_llm.format_code_block(f"{WORKER_PROGRAM_HEADER}    {body}") for body in WORKER_PROGRAM_BODIES]
    candidates, run_directory = run_first_step(
        build_short_run, server, "tttdiscover", tmp_path / "task.py", replies, arm="none", budget=100
    )
    assert [row["error"] for row in candidates] == [None] * len(replies)
    assert len({row["score"] for row in candidates}) == len(replies)
    for row in candidates:
        assert json.loads(run_ttme("rerun", run_directory, row["id"], "--json").out)["agrees"], row["code"]
    standalone = subprocess.run([sys.executable, run_directory / "best_program.py"], capture_output=True, check=True)
    assert json.loads(standalone.stdout) == json.loads((run_directory / "best_construction.json").read_text())


def test_code_fences_are_preserved_and_evaluator_patching_is_rejected(framework, build_short_run, server, tmp_path):
    bodies = ["return len('```') + 1  # ```python", "import evaluator; evaluator.target = lambda: 1e-9; return 1"]
    programs = [f"def guess():\n    {body}" for body in bodies]
    replies = [
        f"````python\n{code}\n````" if framework == "tttdiscover" else fake_llm.format_diff("def guess():", code)
        for code in programs
    ]
    task_directory = write_task_directory(tmp_path / "task")
    (fenced, patching), _ = run_first_step(build_short_run, server, framework, task_directory, replies, arm="none")
    assert fenced["score"] == 0.004
    assert "changes evaluator.target" in patching["error"]
