"""Distill returns only guidelines that a prompt can show whole."""

import asyncio

import pytest

from tests.unit.methods.fakes import FakeMethodLLM, make_outcome

TRIGGER, ACTION = "When the search stalls", "restart from the best solution"
LONG_GUIDELINE = f"{TRIGGER} -> {'it is stuck and ' * 20}stays so -> {ACTION}"
SHORT_GUIDELINE = f"{TRIGGER} -> it is stuck -> {ACTION}"
LONG_ACTION = f"{TRIGGER} -> it is stuck -> {'restart and ' * 30}stop"


@pytest.mark.parametrize(
    ("proposal", "rewrite", "expected", "call_count"),
    [
        (SHORT_GUIDELINE, None, [SHORT_GUIDELINE], 1),
        (LONG_GUIDELINE, SHORT_GUIDELINE, [SHORT_GUIDELINE], 2),
        (LONG_GUIDELINE, LONG_GUIDELINE, [f"{TRIGGER} -> {ACTION}"], 3),
        (LONG_ACTION, LONG_ACTION, [], 3),
    ],
    ids=["fits", "rewritten", "mechanism omitted", "dropped"],
)
def test_guideline_is_never_cut(proposal, rewrite, expected, call_count):
    llm = FakeMethodLLM(distill=lambda request: proposal if request.subject == "all" else rewrite)
    assert asyncio.run(llm.operations.distill(1, [make_outcome(0)], (), 2.0)) == expected
    assert len(llm.get_requests("distill")) == call_count
    assert llm.events == ([] if expected else [("fallback", "distill shorten.0")])
