"""The method of ttme-adaptive: its assignments, its estimates, and the calls that it skips."""

import asyncio
import math
import random
from dataclasses import replace

import pytest

from tests.unit.methods.fakes import PARENT, FakeMethodLLM
from ttme.methods import Guideline, Memory, Outcome, Strategy, UnusableReplyError
from ttme.methods.adaptive.method import AdaptiveMethod
from ttme.methods.adaptive.regression import ENTRY_PRIOR_SD, KIND_PRIOR_SD, Observation, SiblingRegression
from ttme.methods.ttme.replies import parse_techniques
from ttme.methods.types import REQUEST_FAILED_PREFIX

HARMFUL = "When stuck -> it is faster -> call the missing library"
NEUTRAL = "If slow -> loops cost time -> vectorize them"
MEMORY = Memory(guidelines=(Guideline(HARMFUL), Guideline(NEUTRAL)))


def run_steps(llm, step_count, score_brief, error="NameError", **context_fields):
    """Return the method and each step's briefs. `score_brief` gives a candidate's score from its brief."""

    async def run():
        method = AdaptiveMethod(replace(llm.context, **{"candidates": 16} | context_fields))
        briefs_by_step = []
        for step in range(step_count):
            briefs = [brief for row in await method.plan(step, [PARENT] * 2) for brief in row]
            scores = map(score_brief, briefs)
            outcomes = [Outcome(f"{step}-{i}", PARENT, "x = 2", s, "" if s else error) for i, s in enumerate(scores)]
            await method.observe(step, outcomes, 1.0)
            briefs_by_step.append(briefs)
        return method, briefs_by_step

    return asyncio.run(run())


def find_effect(method, text):
    return next(effect for effect in method.state().effects if effect.text == text)


def test_new_entries_go_to_half_of_each_parents_children():
    _, (briefs,) = run_steps(FakeMethodLLM(), 1, lambda brief: 1.0, memory=MEMORY)
    for siblings in (briefs[:16], briefs[16:]):
        assert [sum(text in brief.text for brief in siblings) for text in (HARMFUL, NEUTRAL)] == [8, 8]
        assert [brief.direction is not None for brief in siblings] == [False] * 8 + [True] * 8
    assert len({brief.text for brief in briefs}) > 4


def test_assignments_depend_only_on_seed():
    first, second, other = (
        run_steps(FakeMethodLLM(), 3, lambda brief: 1.0, memory=MEMORY, seed=seed)[1] for seed in (1, 1, 2)
    )
    assert first == second != other


def test_guideline_that_breaks_programs_is_withheld_without_any_improvement():
    method, _ = run_steps(FakeMethodLLM(), 6, lambda brief: None if HARMFUL in brief.text else 1.0, memory=MEMORY)
    effect = find_effect(method, HARMFUL)
    assert effect.probability < 0.1 and effect.valid.upper < 0 < effect.improved.upper


def test_retired_guideline_does_not_return_when_proposed_again():
    llm = FakeMethodLLM(distill=f"Guideline 1: {HARMFUL}")
    method, steps = run_steps(llm, 6, lambda brief: 1 + (HARMFUL not in brief.text), memory=MEMORY)
    effect = find_effect(method, HARMFUL)
    assert effect.probability == 0 and effect.improved.upper < 0
    assert [guideline.text for guideline in method.state().guidelines] == [NEUTRAL]
    assert len(llm.get_requests("distill")) == 2
    assert not any(HARMFUL in brief.text for brief in steps[-1])


@pytest.mark.parametrize(("guided_score", "direct_score", "guided_counts"), [(2, 1, range(26, 31)), (1, 2, range(9))])
def test_guided_share_follows_evidence(guided_score, direct_score, guided_counts):
    _, steps = run_steps(FakeMethodLLM(), 10, lambda brief: guided_score if brief.direction else direct_score)
    assert sum(bool(brief.direction) for brief in steps[-1]) in guided_counts


def test_helpful_strategy_gets_most_guided_candidates_and_stops_proposals():
    memory = Memory(strategies=tuple(Strategy(f"s{n}", f"label {n}", "summary", f"entry {n}") for n in (1, 2)))
    llm = FakeMethodLLM(reflect="<techniques></techniques>")
    _, steps = run_steps(llm, 10, lambda brief: 1 + ("entry 2" in brief.text), memory=memory)
    assert sum("entry 2" in brief.text for brief in steps[-1]) > 24
    assert [request.step for request in llm.get_requests("propose")] == [0]


def test_failed_requests_are_not_evidence():
    method, _ = run_steps(
        FakeMethodLLM(), 2, lambda b: None if HARMFUL in b.text else 1, f"{REQUEST_FAILED_PREFIX}503", memory=MEMORY
    )
    effect = find_effect(method, HARMFUL)
    assert (effect.shown_count, effect.valid.mean) == (0, 0)


def test_distill_is_skipped_after_last_step_and_without_new_evidence():
    llm = FakeMethodLLM()
    run_steps(llm, 8, lambda brief: None)
    assert [request.step for request in llm.get_requests("distill")] == [2]
    assert {request.operation for request in llm.requests} == {"distill", "propose"}


def test_full_memory_retires_the_entry_least_likely_to_help():
    llm = FakeMethodLLM(settings={"guidelines_kept": 2})
    method, _ = run_steps(llm, 3, lambda brief: 1 + (NEUTRAL in brief.text), memory=MEMORY)
    texts = [guideline.text for guideline in method.state().guidelines]
    assert len(texts) == 2 and NEUTRAL in texts and HARMFUL not in texts


def test_differences_between_parents_are_not_attributed_to_entries():
    """The entry is commoner under the better parent, and has no effect under either."""
    regression = SiblingRegression()
    regression.add_entry("entry", "kind")
    rng = random.Random(0)
    for _ in range(40):
        rows = [(i, rng.random() < rate, rng.random() < rate) for i, rate in enumerate((0.1, 0.9)) for _ in range(64)]
        regression.update_posterior([Observation(index, ["entry"] * has, success) for index, has, success in rows])
    mean, variance = regression.get_moments({"entry": 1})
    assert abs(mean) < 2 * math.sqrt(variance) < 0.4


def test_posterior_is_the_prior_without_variation():
    regression = SiblingRegression()
    regression.add_entry("entry", "kind")
    regression.update_posterior([Observation(0, ["entry"] * (index % 2), False) for index in range(8)])
    regression.update_posterior([])
    assert regression.get_moments({"entry": 1}) == (0, ENTRY_PRIOR_SD**2 + KIND_PRIOR_SD**2)


@pytest.mark.parametrize(
    "reply",
    [
        "<techniques>\nLabel: Local search | Order: Flip nodes.\n</techniques>",
        "1. **Label:** Local search\n   **Order:** Flip nodes.",
        "\n<techniques>\nLocal search: Flip nodes.\n</techniques>",  # as SmolLM3-3B writes it
        "Note: see below.\n<techniques>\n- **Local search**: Flip nodes.\n</techniques>",
        "Label: <Local search> | Order: <Flip nodes.></techniques>",
    ],
)
def test_techniques_are_parsed(reply):
    assert parse_techniques(reply, 700) == [("Local search", "Flip nodes.")]


@pytest.mark.parametrize("reply", ["", "It got better.", "Label: <2-5 words> | Order: <what to do>"])
def test_reply_without_technique_is_rejected(reply):
    with pytest.raises(UnusableReplyError):
        parse_techniques(reply, 700)
