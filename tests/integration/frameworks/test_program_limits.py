"""How a run applies the time budget and the resource limits to programs."""

from tests.support import fake_llm
from tests.support.scripted_step import make_reply_with_result, run_first_step

# Each expression, and the text that its error message must contain.
FAILING_EXPRESSIONS = {
    "__import__('os')._exit(1)": "exited with code 1",
    "np.ones(30 * 2**27).sum()": "memory",
    "all(print('x' * 9999) is None for _ in iter(int, 1))": "printed too much",
    "all(True for _ in iter(int, 1))": "time limit of 4 s",
    "__import__('os').environ['TTME_API_KEY']": "KeyError",
}


def test_failing_program_reports_its_cause_and_affects_no_other(framework, build_short_run, server, monkeypatch):
    monkeypatch.setenv("TTME_API_KEY", "secret")
    replies = [make_reply_with_result(framework, "demo", value) for value in (*FAILING_EXPRESSIONS, "[1.0] * 50")]
    limits = {"budget": 3, "limits__memory_mb": 512, "limits__output_mb": 16}
    (*failures, valid), _ = run_first_step(build_short_run, server, framework, "demo", replies, **limits)
    for row, cause in zip(failures, FAILING_EXPRESSIONS.values(), strict=True):
        assert cause in row["error"]
    assert valid["score"] == 2.0


def test_queue_time_does_not_count_against_budget(build_short_run, server):
    # On one core, the last program waits at least 4.5 s. The index makes each program distinct.
    replies = [fake_llm.make_save_diff("[1.0] * 9", f"import time; time.sleep(0.500{index})") for index in range(10)]
    settings = {"budget": 3, "cores": 1, "arm": "none"}
    candidates, _ = run_first_step(build_short_run, server, "thetaevolve", "ac3", replies, **settings)
    assert [row["score"] for row in candidates] == [2.0] * len(replies)


def test_budget_is_passed_to_entry_point_as_budget_s(build_short_run, server):
    reply = fake_llm.format_code_block("def run(budget_s=1000):\n    print(budget_s)\n    return [0.5] * 4, 0.5, 4")
    (row,), _ = run_first_step(build_short_run, server, "tttdiscover", "erdos", [reply], budget=7, arm="none")
    assert (row["output"], row["score"]) == ("7.0", 0.5)
