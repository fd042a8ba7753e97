"""A method file's options, and the evaluator's metrics and feedback in its outcomes."""

import pytest

from tests.support.runner import query_rows, run_ttme
from ttme.store import open_store

METHOD = """
from ttme.methods import Brief, Memory, Method

class Hinted(Method):
    seen = ""

    async def plan(self, step, parents):
        hint = f"{self.context.options['hint']} x{self.context.options.get('count', 1)}"
        return [[Brief(hint)] * self.context.candidates for _ in parents]

    async def observe(self, step, outcomes, best):
        self.seen += repr({(tuple(o.metrics.items()), o.feedback) for o in outcomes if o.score is not None})

    def state(self):
        return Memory(text=self.seen)
"""
TASK = """
DESCRIPTION = "Find 50 heights."
MAXIMIZE = True
SEED_PROGRAM = "def solve(previous):\\n    return [1.0] * 50"
def score(heights):
    return {"score": sum(heights), "length": len(heights), "feedback": "flat", "private": {"hidden": 1}}
"""


@pytest.fixture
def run_method(build_short_run, tmp_path):
    (method_path := tmp_path / "hinted.py").write_text(METHOD)
    (task_path := tmp_path / "task.py").write_text(TASK)

    def run_method(expected_code=0, **settings):
        settings = {"arm": str(method_path), "steps": 1, "parents": 1} | settings
        argv, run_method.directory = build_short_run("tttdiscover", task_path, **settings)
        return run_ttme(*argv, expected_code=expected_code)

    return run_method


def test_options_reach_the_method_and_identify_the_run(run_method):
    options = {"method__hint": "Be bold", "method__cuont": 2}
    assert "did not read method.cuont" in run_method(**options).err
    for changes, message in [
        ({"method__hint": "Be calm"}, "method.hint was Be bold, and is now Be calm"),
        ({"method__count": 3}, "method.count was unset, and is now 3"),
    ]:
        assert message in run_method(2, **options | changes).err
    assert "method.cuont was 2, and is now unset" in run_method(2, method__hint="Be bold").err
    run_method(steps=2, **options)
    assert all("Be bold x1" in row["prompt"] for row in query_rows(run_method.directory, "SELECT prompt FROM calls"))
    with open_store(run_method.directory) as store:  # the first step's outcomes were loaded from the store
        assert store.memories.get_memory_after().text == "{((('length', 50),), 'flat')}" * 2


def test_missing_option_is_named(run_method):
    assert "Pass --set method.hint=VALUE" in run_method(1).err


def test_option_for_built_in_arm_is_rejected(run_method):
    assert "method.hint is for a method file" in run_method(2, arm="ttme", method__hint="x").err
