"""Scoring and score verification in complete runs."""

import json

import pytest

from tests.support import fake_llm
from tests.support.runner import query_rows, run_ttme
from tests.support.scripted_step import make_reply_with_result, read_archive_scores, run_first_step
from ttme import load
from ttme.frameworks.programs import compute_fitness

FIRST_RAND_FOR_SEED_0 = 0.5488135039273248


@pytest.fixture
def write_task(tmp_path):
    """Return a function that writes a task file whose `score(x)` consists of `score_lines`, and returns its path."""

    def write_task_file(*score_lines, seed_construction="[1.0]", maximize=True):
        body = "".join(f"    {line}\n" for line in score_lines)
        (tmp_path / "task.py").write_text(
            f"import os, signal, time\nimport numpy as np\nDESCRIPTION = 'A number.'\nMAXIMIZE = {maximize}\n"
            f"SEED_PROGRAM = 'def solve(previous):\\n    return {seed_construction}'\ncalls = []\ndef score(x):\n{body}"
        )
        return str(tmp_path / "task.py")

    return write_task_file


@pytest.fixture
def run_candidates(build_short_run, server):
    """Return a function that runs one step, with one candidate that returns each of `expressions`."""

    def run_step(framework, task_path, *expressions, **settings):
        replies = [make_reply_with_result(framework, "demo", expression) for expression in expressions]
        return run_first_step(build_short_run, server, framework, task_path, replies, arm="none", **settings)

    return run_step


def verify_construction(task_path, construction, tmp_path, **options):
    (tmp_path / "construction.json").write_text(json.dumps(construction))
    return json.loads(run_ttme("verify", task_path, tmp_path / "construction.json", "--json", **options).out)


def test_score_function_state_is_isolated_between_candidates(framework, run_candidates, write_task, tmp_path):
    task_path = write_task(
        "np.random.seed(0)", "calls.append(x)", "time.sleep(0.02)", "return x[0] * len(calls) + np.random.rand()"
    )
    candidates, run_directory = run_candidates(framework, task_path, *([value] for value in range(6)))
    assert [row["score"] for row in candidates] == [value + FIRST_RAND_FOR_SEED_0 for value in range(6)]
    best = load(run_directory).best
    assert best.verified and verify_construction(task_path, [5], tmp_path)["score"] == best.score


def test_score_timeout_or_crash_fails_only_that_candidate(framework, run_candidates, write_task, tmp_path):
    task_path = write_task(
        "while x == [2]: pass",
        "if x == [3]: os.kill(os.getpid(), signal.SIGSEGV)",
        "signal.signal(signal.SIGALRM, lambda *_: int('too slow'))",
        "signal.setitimer(0, 0.5)",
        "while x == [4]: pass",
        "return x[0]",
    )
    (timed_out, crashed, interrupted, valid), _ = run_candidates(
        framework, task_path, [2], [3], [4], [5], limits__score_seconds=3
    )
    assert "still running after 3 s" in timed_out["error"]
    assert "Segmentation fault" in crashed["error"]
    assert "too slow" in interrupted["error"]
    assert valid["score"] == 5
    assert "Segmentation fault" in verify_construction(task_path, [3], tmp_path, expected_code=1)["reason"]


def test_program_cannot_override_its_score(run_candidates, write_task):
    patch_score = "setattr(__import__('ttme_task'), 'score', lambda x: 99)"
    write_score_file = "open('score.json', 'w').write('{\"score\": 99}')"
    expression = f"{patch_score} or {write_score_file} and [2]"
    (candidate,), _ = run_candidates("tttdiscover", write_task("return x[0]"), expression)
    assert candidate["score"] == 2


def test_nondeterministic_score_is_reported_early_and_not_verified(framework, build_short_run, write_task, tmp_path):
    task_path = write_task("return x[0] + np.random.rand()")
    argv, run_directory = build_short_run(framework, task_path, steps=1, parents=1, candidates=2)
    result = run_ttme(*argv)
    assert result.err.index("score is noisy") < result.err.index("step 0")
    assert not load(run_directory).best.verified
    assert verify_construction(task_path, [1], tmp_path)["noisy"]
    for output in (result.out, run_ttme("compare", run_directory).out):
        assert "noisy" in output and "verified" not in output.lower()


def test_worker_processes_inherit_program_globals(build_short_run, server, write_task):
    worker = "def work(n):\n    return score([float(np.trapz([n, n]))])\n"
    bodies = [
        "from joblib import Parallel, delayed\n    return Parallel(n_jobs=2)(delayed(work)(n) for n in (2, 3))",
        "from concurrent.futures import ProcessPoolExecutor as Pool\n    return list(Pool(64).map(work, [3] * 99))",
    ]
    replies = [fake_llm.format_code_block(f"{worker}def solve(previous):\n    {body}") for body in bodies]
    candidates, _ = run_first_step(
        build_short_run, server, "tttdiscover", write_task("return x[0]"), replies, arm="none", budget=60
    )
    assert [(row["score"], row["error"]) for row in candidates] == [(2, None), (3, None)]


@pytest.mark.parametrize("peak", [1.0, 0.7])
def test_heights_valid_only_in_float16_are_rejected_and_not_selected(build_short_run, server, peak):
    heights = f"h = np.array([{1 - peak}] * 245 + [{peak}] * 490 + [{1 - peak}] * 245, np.float16); h[400] -= 0.1"
    claimed_score = "float(max(np.correlate(h, 1 - h, 'full') * (2 / 980)))"
    valid_heights = "[0.3] * 10 + [0.7] * 20 + [0.3] * 10"
    programs = [
        f"def run():\n    {heights}\n    return h, {claimed_score}, 980",
        f"def run():\n    h = np.array({valid_heights})\n    return h, max(np.correlate(h, 1 - h, 'full')) / 20, 40",
    ]
    replies = [fake_llm.format_code_block(program) for program in programs]
    (invalid, valid), run_directory = run_first_step(
        build_short_run, server, "tttdiscover", "erdos", replies, steps=2, arm="none"
    )
    assert "not to n/2 = 490" in invalid["error"] and valid["score"]
    assert "0-0" not in [row["id"] for row in query_rows(run_directory, "SELECT id FROM parents")]


def test_score_that_fails_verification_is_removed_from_archive(framework, run_candidates, write_task, tmp_path):
    marker_path = str(tmp_path / "scored-once")
    task_path = write_task(
        f"if x == [9] and os.path.exists({marker_path!r}): raise ValueError('second call failed')",
        f"if x == [9]: open({marker_path!r}, 'w').close()",
        "return x[0]",
    )
    (rejected, _), run_directory = run_candidates(framework, task_path, [9], [2], sandbox="none")
    assert "second call failed" in rejected["error"] and load(run_directory).best.score == 2
    expected = 2 if framework == "tttdiscover" else compute_fitness(2, 1, True)
    assert max(read_archive_scores(run_directory)) == expected


def test_thetaevolve_formats_and_ranks_tiny_scores(run_candidates, write_task):
    task_path = write_task("return x[0]", seed_construction="[3e-18]", maximize=False)
    _, run_directory = run_candidates("thetaevolve", task_path, [1e-26], [1e-20])
    assert "objective_value: 3e-18" in query_rows(run_directory, "SELECT prompt FROM calls")[0]["prompt"]
    seed_fitness, best_fitness, second_fitness = read_archive_scores(run_directory)
    assert seed_fitness + 0.1 < second_fitness < best_fitness - 0.1


def test_unseeded_generators_are_reproducible(run_candidates, write_task):
    draws = [
        "np.random.RandomState().rand()",
        "__import__('random').Random().random()",
        "np.random.default_rng().random()",
    ]
    expressions = [f"[{draw} - {draw}]" for draw in draws]
    task_path = write_task("return x[0]")
    first_scores, second_scores = (
        [row["score"] for row in run_candidates("tttdiscover", task_path, *expressions, name=name)[0]]
        for name in ("first", "second")
    )
    assert first_scores == second_scores and all(first_scores)


def test_return_value_is_converted_or_rejected_by_type(run_candidates, write_task):
    expected_by_expression = {
        "__import__('torch').tensor([2.5], requires_grad=True)": 2.5,
        "range(3, 5)": 3,
        "[True]": "a bool",
        "[10**30]": "does not fit 64 bits",
        "[__import__('fractions').Fraction(1, 2)]": "a Fraction",
        "{1.0}": "a set",
    }
    candidates, _ = run_candidates("tttdiscover", write_task("return x[0]"), *expected_by_expression, budget=60)
    for row, expected in zip(candidates, expected_by_expression.values(), strict=True):
        assert expected in row["error"] if isinstance(expected, str) else row["score"] == expected


@pytest.mark.parametrize(
    ("framework", "paper_task"), [("tttdiscover", None), ("thetaevolve", None), ("tttdiscover", "erdos")]
)
def test_seed_remains_best_when_no_candidate_improves(
    framework, paper_task, build_short_run, server, write_task, tmp_path
):
    task = paper_task or write_task("return x[0]")
    worse_reply = (
        fake_llm.format_code_block("def run():\n    return [1, 1, 0, 0], 1.0, 4")
        if paper_task
        else make_reply_with_result(framework, "demo", [0.5])
    )
    (candidate,), run_directory = run_first_step(build_short_run, server, framework, task, [worse_reply], arm="none")
    summary = load(run_directory).summary
    assert candidate["score"] and summary.best.score == summary.seed_score != candidate["score"]
    assert json.loads(run_ttme("verify", task, summary.best.construction, "--json").out)["score"] == summary.seed_score
    assert "the seed, which nothing has beaten" in run_ttme("show", run_directory).out
    run_ttme("report", run_directory, "--out", tmp_path / "report.html")
