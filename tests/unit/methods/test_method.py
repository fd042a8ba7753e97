import asyncio
import random
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.barrier import BarrierTTME
from tests.support import fake_llm
from tests.unit.methods.fakes import PARENT, FakeMethodLLM, make_outcome, make_strategies
from ttme.methods import Guideline, Hop, Memory, Note, Outcome, Parent
from ttme.methods.settings import MemorySettings
from ttme.methods.ttme.direction_planner import split
from ttme.methods.ttme.release import ReleaseMethod
from ttme.methods.ttme.strategies import update_strategy_memory

NOTES = [Note("a", "0-0", "first"), Note("b", "0-1", "second")]


def plan_briefs(llm, parents=(PARENT,), **method_options):
    async def collect_briefs():
        return [await brief for row in await llm.create_method(**method_options).plan(0, parents) for brief in row]

    return asyncio.run(collect_briefs())


@given(st.integers(1, 200), st.integers(1, 8), st.integers(0, 100))
def test_split_gives_directions_equal_counts_and_the_rest_to_direct(candidates, directions, percent):
    counts = Counter(split(candidates, MemorySettings(directions=directions, direct_share=percent / 100)))
    assert counts.total() == candidates
    assert len({counts[n] for n in range(directions)}) == 1
    assert 0 <= counts[None] - Fraction(percent, 100) * candidates < directions


def test_empty_memory_skips_select_and_leaves_direct_prompts_unchanged():
    llm = FakeMethodLLM()
    briefs = plan_briefs(llm)
    assert [brief.text for brief in briefs[:2]] == ["", ""]
    assert [request.operation for request in llm.requests] == ["propose"]
    assert briefs[2].direction.strategy is None and briefs[2].text.endswith(briefs[2].direction.text)


def test_slot_without_a_selected_strategy_uses_propose():
    llm = FakeMethodLLM(settings={"directions": 2}, select='Here: {"method_ids": ["s9", "s2", "s2"]}')
    briefs = plan_briefs(llm, strategy_count=3)
    assert [brief.direction and brief.direction.strategy for brief in briefs] == [None, None, "s2", None]
    assert len(llm.get_requests("adapt")) == len(llm.get_requests("propose")) == 1


@pytest.mark.parametrize("reply", [None, "", " \n"])
def test_empty_direction_is_retried_once_then_falls_back_to_direct(reply):
    llm = FakeMethodLLM(adapt=reply)
    assert [brief.direction for brief in plan_briefs(llm, strategy_count=2)] == [None] * 4
    first, second = llm.get_requests("adapt")
    assert second.prompt.startswith(first.prompt) and ("tokens" if reply is None else "empty") in second.prompt[-80:]
    assert llm.events == [("fallback", "adapt 0.0")]


def test_failed_select_is_retried_then_falls_back_to_propose():
    llm = FakeMethodLLM(select='{"method_ids": ["11242"]}')
    direction = plan_briefs(llm, strategy_count=2)[3].direction
    assert direction.text.startswith("propose") and direction.strategy is None
    assert llm.get_requests("select")[1].prompt.endswith("only these ids: s1, s2. Answer again.")
    assert llm.events == [("fallback", "select 0")]


def test_operation_prompts_contain_the_task_and_the_parent():
    llm = FakeMethodLLM(settings={"directions": 2}, select='{"method_ids": ["s1"]}')
    plan_briefs(llm, strategy_count=2)
    asyncio.run(llm.operations.distill(1, [make_outcome(0)], [], 2.0))
    first, *concurrent, last = (request.operation for request in llm.requests)
    # The prompts of adapt and propose are rendered in separate threads, so their order is unspecified.
    assert (first, sorted(concurrent), last) == ("select", ["adapt", "propose"], "distill")
    for request in llm.requests:
        assert all(text in request.prompt for text in ("Make x large.", "higher score is better", "7 seconds"))
    assert all("x = 1" in request.prompt and "scores 1.0000000000" in request.prompt for request in llm.requests[:3])


def test_new_guideline_takes_priority_over_repeated_ones():
    stored = [Guideline(f"a{n} -> b{n} -> c{n}", 1, 0, 0) for n in range(3)]
    llm = FakeMethodLLM(distill="\n".join([*(guideline.text for guideline in stored), "new -> and -> fresh"]))
    proposals = asyncio.run(llm.operations.distill(1, [make_outcome(0)], stored, 2.0))
    assert proposals == ["new -> and -> fresh", stored[0].text, stored[1].text]


def test_directions_and_guidelines_are_truncated_to_their_limits():
    llm = FakeMethodLLM(propose="x" * 999)
    assert len(plan_briefs(llm)[3].direction.text) == 700
    assert [len(text) for text in llm.operations.shown([Guideline("y" * 999, 1, 0, 0)])] == [240]


def test_history_is_included_only_when_enabled():
    parent = Parent("p", "x = 2", 2.0, lineage=(Hop("x = 1", "x = 2", 1.0, 2.0, "Double it."),))
    assert plan_briefs(FakeMethodLLM(), [parent])[0].text == ""
    text = plan_briefs(FakeMethodLLM(), [parent], history=True)[0].text
    assert "1.0000000000 to 2.0000000000: Double it." in text and "-x = 1\n+x = 2" in text


@pytest.mark.parametrize(
    ("selection", "strategy_count", "max_concurrency"), [("in_turn", 40, 1), ("in_turn", 5, 11), ("parallel", 40, 16)]
)
def test_selections_are_sequential_only_while_strategies_remain(selection, strategy_count, max_concurrency):
    class ConcurrencyTrackingLLM(FakeMethodLLM):
        in_flight = peak_in_flight = 0

        async def send_request(self, request):
            self.in_flight += request.operation == "select"
            self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
            await asyncio.sleep(0.02)
            self.in_flight -= request.operation == "select"
            return await super().send_request(request)

    def select_first_unused(request):
        return f'{{"method_ids": ["s{min(request.subject.count("+") + 1, strategy_count)}"]}}'

    llm = ConcurrencyTrackingLLM(settings={"selection": selection}, select=select_first_unused)
    briefs = plan_briefs(llm, [PARENT] * 16, strategy_count=strategy_count)
    expected = [min(n, strategy_count) if selection == "in_turn" else 1 for n in range(1, 17)]
    assert [brief.direction.strategy for brief in briefs[3::4]] == [f"s{n}" for n in expected]
    assert len(llm.get_requests("select")) == 16 and 1 + (max_concurrency > 1) <= llm.peak_in_flight <= max_concurrency


def test_select_prompt_lists_earlier_parents_selections():
    llm = FakeMethodLLM(select='{"method_ids": ["s2"]}')
    plan_briefs(llm, [PARENT, PARENT], strategy_count=3)
    first, second = (request.prompt for request in llm.get_requests("select"))
    assert "# Taken" not in first and "in this round\ns2\n" in second


def run_search(llm, steps=6, **method_options):
    async def run_steps():
        method = llm.create_method(steps=steps, **method_options)
        briefs = []
        states = []
        for step in range(steps):
            briefs += [await brief for row in await method.plan(step, [PARENT] * 5) for brief in row]
            crash = Outcome(f"{step}-9", PARENT, "", None, "KeyError: 3")
            await method.observe(step, [crash, *(make_outcome(10 * step + n) for n in range(3))], 2.0)
            states.append(method.state())
        return briefs, [await state for state in states]

    return asyncio.run(run_steps())


def test_overlapped_and_barrier_schedules_give_equal_results():
    overlapped = run_search(FakeMethodLLM(jitter_rng=random.Random(0)))
    with_barriers = run_search(FakeMethodLLM(), method_class=BarrierTTME)
    assert overlapped == with_barriers
    assert len(overlapped[1][-1].guidelines) == 3 and overlapped[1][-1].strategies


@pytest.mark.parametrize(
    ("disabled_memory", "operations"),
    [
        ("strategies", {"distill"}),
        ("guidelines", {"extract", "group", "consolidate", "select", "adapt", "propose"}),
    ],
)
def test_ablation_makes_no_calls_for_the_disabled_memory(disabled_memory, operations):
    llm = FakeMethodLLM(settings={"interval": 3})
    _, states = run_search(llm, steps=7, disabled_memory=disabled_memory)
    assert {request.operation for request in llm.requests} == operations
    assert [state.complete_through for state in states] == [-1, -1, 2, 2, 2, 5, 5]
    assert getattr(states[-1], disabled_memory) is None


def test_release_method_follows_its_schedule_and_never_proposes():
    llm = FakeMethodLLM()
    briefs, states = run_search(llm, steps=4, method_class=ReleaseMethod)
    steps = {
        name: sorted({request.step for request in llm.get_requests(name)})
        for name in ("distill", "diagnose", "group", "propose")
    }
    assert steps == {"distill": [0, 1, 2, 3], "diagnose": [0, 1, 2, 3], "group": [0, 2], "propose": []}
    assert all("diagnose w" in request.prompt for request in llm.get_requests("distill"))
    assert not any(brief.direction for brief in briefs[:20])
    assert [bool(brief.direction) for brief in briefs[20:24]] == [False, False, True, True]
    assert briefs[20].text != briefs[0].text and states[0].strategies


def test_merging_duplicate_strategies_loses_no_note():
    llm = FakeMethodLLM(merge='{"duplicates": [["s2", "s1"]]}')
    _, states = run_search(llm, steps=4, strategy_count=2, method_class=ReleaseMethod)
    assert "s2" not in [strategy.id for strategy in states[0].strategies]
    assert states[-1].notes and not states[-1].waiting


def test_unassigned_note_stays_pending_until_the_next_update():
    before = Memory(strategies=make_strategies(2))
    llm = FakeMethodLLM(group='{"assignments": [{"note": 2, "family": "s2"}, {"note": 1, "family": "s7"}]}')
    after = asyncio.run(update_strategy_memory(llm.operations, 1, before, NOTES))
    assert after.waiting == (NOTES[0],) and after.strategies[0] == before.strategies[0]
    assert after.strategies[1].notes == ("b",) and "entry 2" in llm.get_requests("consolidate")[0].prompt

    llm = FakeMethodLLM(group='{"assignments": [{"note": 1, "label": "Restarts"}]}')
    last = asyncio.run(update_strategy_memory(llm.operations, 3, after, []))
    assert (last.waiting, last.strategies[2].id, last.strategies[2].notes) == ((), "s3", ("a",))


@pytest.mark.parametrize(("max_note_count", "batch_sizes"), [(45, [24, 24, 2]), (7, [24, 24, 12, 12, *[6] * 8, 2])])
def test_grouping_batch_is_halved_after_a_truncated_reply(max_note_count, batch_sizes):
    def reply_to_group(request):
        if request.prompt.count("# Note") > max_note_count:
            return None
        return fake_llm.generate_answer(request.prompt, random.Random(0))

    llm, notes = FakeMethodLLM(group=reply_to_group), [Note(str(n), "0-0", "text") for n in range(50)]
    after = asyncio.run(update_strategy_memory(llm.operations, 1, Memory(notes=tuple(notes[:20])), notes[20:]))
    assert [request.prompt.count("# Note") for request in llm.get_requests("group")] == batch_sizes
    assert sorted(int(note) for strategy in after.strategies for note in strategy.notes) == list(range(50))
    assert len(after.strategies) == len(llm.get_requests("consolidate")) <= 3 and not after.waiting
    assert "- s1: idea" in llm.get_requests("group")[-1].prompt


def test_oversized_notes_are_all_assigned_and_keep_their_memos():
    llm, notes = FakeMethodLLM(3000), [Note(str(n), "0-0", "word " * 900 + f"Memo: idea {n}.") for n in range(9)]
    after = asyncio.run(update_strategy_memory(llm.operations, 1, Memory(), notes))
    assert not after.waiting and sum(len(strategy.notes) for strategy in after.strategies) == 9
    for operation in ("group", "consolidate"):
        assert all(
            f"Memo: idea {n}." in "".join(request.prompt for request in llm.get_requests(operation)) for n in range(9)
        )


@pytest.mark.parametrize("failing_operation", ["group", "consolidate"])
def test_failed_update_changes_no_entry_and_loses_no_note(failing_operation):
    llm = FakeMethodLLM(**{failing_operation: None})
    after = asyncio.run(update_strategy_memory(llm.operations, 1, Memory(strategies=make_strategies(2)), NOTES))
    assert after == Memory(strategies=make_strategies(2), notes=tuple(NOTES))


@pytest.mark.parametrize("max_prompt_tokens", [3000, 20_000])
def test_every_operation_truncates_its_prompt_and_records_an_event(max_prompt_tokens):
    llm, strategies = FakeMethodLLM(max_prompt_tokens), make_strategies(300)
    parent = Parent("p", "x = 1\n" * 8400, 1.0, report="noise " * 400)
    crashes = [Outcome(f"0-{n}", parent, "", None, f"Error{n}: bad", "frame\n" * 900) for n in range(500)]
    notes = [Note(str(n), "0-0", "word " * 900) for n in range(70)]
    operations = llm.operations

    async def run_operations():
        return [
            await operations.distill(
                1, [*crashes, make_outcome(0, parent)], [Guideline("g " * 200, 1, 0, 0)] * 24, 1.0
            ),
            await operations.extract(1, make_outcome(0, parent, code="y = 2\n" * 8400)),
            await operations.group(1, "0", notes, strategies),
            await operations.consolidate(1, "0", strategies[0], notes),
            await operations.select(1, 0, parent, [], strategies, frozenset()),
            await operations.adapt(1, "0", parent, strategies[0]),
            await operations.propose(1, "0", parent, strategies),
        ]

    assert all(asyncio.run(run_operations()))
    assert all(max_prompt_tokens * 0.5 < len(request.prompt) <= max_prompt_tokens for request in llm.requests)
    assert [kind for kind, _ in llm.events] == ["cut"] * 7


@pytest.mark.parametrize(
    ("valid_count", "should_mention_best", "should_mention_error"),
    [(0, False, True), (1, True, True), (3, True, False)],
)
def test_distill_names_the_most_frequent_error_when_most_attempts_fail(
    valid_count, should_mention_best, should_mention_error
):
    failed = [
        Outcome(f"1-{n}", PARENT, "x = y", None, error=error) for n, error in enumerate(["rare", "usual", "usual"])
    ]
    llm = FakeMethodLLM()
    asyncio.run(llm.operations.distill(1, [*failed, *map(make_outcome, range(valid_count))], [], 2.0))
    instructions = llm.get_requests("distill")[0].prompt.partition("# Your job")[2]
    assert ("the best program" in instructions) == should_mention_best
    assert ('"usual"' in instructions) == should_mention_error
