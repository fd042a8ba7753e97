"""Load the history of one run's guidelines and strategies, and the ancestry of its best program."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ttme.analysis.candidate import CandidateDetails, compute_parent_diff, load_candidate_details
from ttme.analysis.prompted_guidelines import find_prompt_texts
from ttme.core.arms import ADAPTIVE_ARM, ARMS
from ttme.core.memory import Strategy
from ttme.store import CandidateRecord, Store


@dataclass
class GuidelineHistory:
    """The steps at which a guideline was created, proposed again and removed."""

    text: str
    created_step: int
    count: int = 0
    proposal_steps: list[int] = field(default_factory=list)
    removed_step: int | None = None
    status: str = "kept"
    prompt_text: str | None = None  # as the model received it. None if it is in no prompt

    def get_active_steps(self, step_count: int) -> range:
        """Return the steps that began with the guideline in memory. An update takes effect in the next step."""
        return range(self.created_step + 1, step_count if self.removed_step is None else self.removed_step + 1)


@dataclass
class ImprovementCounts:
    """How often guided candidates improved on their parent, and how often direct ones of the same parents did."""

    guided: int = 0
    guided_improved: int = 0
    direct: int = 0
    direct_improved: int = 0


@dataclass
class CandidateChange:
    """A candidate as a change to its parent. Texts load lazily, because the report may omit them."""

    store: Store
    candidate: CandidateRecord

    @classmethod
    def from_id(cls, store: Store, candidate_id: str | None) -> "CandidateChange | None":
        candidate = store.candidates.find_candidate(candidate_id)
        return cls(store, candidate) if candidate else None

    @property
    def gain(self) -> float:
        return abs(self.candidate.score_change or 0)

    @property
    def direction(self) -> str:
        return self.store.blobs.get_text(self.candidate.direction)

    @cached_property
    def diff(self) -> str:
        return compute_parent_diff(self.store, self.candidate)

    @cached_property
    def details(self) -> CandidateDetails:
        return load_candidate_details(self.store, self.candidate.id)


@dataclass(frozen=True)
class StrategyHistory:
    """A strategy, the improvements that it guided, and its source notes. Both lists are in descending order of gain."""

    strategy: Strategy
    updated_step: int
    improvements: list[CandidateChange]  # guided by it, and better than their parents
    cases: list[tuple[str, CandidateChange | None]]  # an inherited note has no case

    @property
    def gain(self) -> float:
        """The sum of the best gain of each parent, since siblings compete with each other for selection."""
        changes = reversed(self.improvements)
        return sum({(change.candidate.step, change.candidate.parent_slot): change.gain for change in changes}.values())


def load_guideline_histories(store: Store) -> list[GuidelineHistory]:
    settings = store.metadata.settings
    histories = []
    active: dict[tuple[str, int], GuidelineHistory] = {}
    for step, guidelines in store.memories.get_guideline_history().items():
        current = {(guideline.text, guideline.created): guideline for guideline in guidelines}
        for key in active.keys() - current.keys():
            history = active.pop(key)
            history.removed_step = step
            history.status = _get_removal_status(settings, step - history.proposal_steps[-1])
        for key, guideline in current.items():
            if key not in active:
                active[key] = GuidelineHistory(guideline.text, min(guideline.created, step))
                histories.append(active[key])
            active[key].count = guideline.count
            if guideline.affirmed not in active[key].proposal_steps:
                active[key].proposal_steps.append(guideline.affirmed)
    prompt_texts = find_prompt_texts(store, {history.text: history.created_step for history in reversed(histories)})
    for history in histories:
        history.prompt_text = prompt_texts.get(history.text)
    return histories


def _get_removal_status(settings: dict[str, Any], steps_since_proposal: int) -> str:
    if settings["arm"] == ADAPTIVE_ARM:
        return "retired"
    if settings["arm"] not in ARMS:
        return "removed"
    return "expired" if steps_since_proposal > settings["memory"]["expiry_steps"] else "displaced"


def count_improvements(store: Store) -> dict[str | None, ImprovementCounts]:
    """Return counts by strategy id, or None for Propose. Skip unfinished steps, where fast failures predominate."""
    groups = store.candidates.list_sibling_groups(store.steps.finished_count)
    direct = {(group.step, group.parent_index): group for group in groups if group.branch == "direct"}
    counts_by_strategy: dict[str | None, ImprovementCounts] = defaultdict(ImprovementCounts)
    counted = set()
    for group in (group for group in groups if group.branch == "guided"):
        counts = counts_by_strategy[group.strategy]
        counts.guided += group.candidate_count
        counts.guided_improved += group.improved_count
        parent = (group.step, group.parent_index)
        if parent in direct and (parent, group.strategy) not in counted:
            counted.add((parent, group.strategy))
            counts.direct += direct[parent].candidate_count
            counts.direct_improved += direct[parent].improved_count
    return dict(counts_by_strategy)


def load_strategy_histories(store: Store) -> list[StrategyHistory]:
    """Return the history of each strategy, in descending order of gain."""
    improvements = defaultdict(list)
    for candidate in store.candidates.list_guided_improvements(store.steps.finished_count):
        improvements[candidate.strategy].append(CandidateChange(store, candidate))
    notes_by_id = {note.id: note for note in store.memories.get_memory_after().notes}
    histories = []
    for strategy, updated_step in store.memories.list_strategies_with_steps():
        notes = [notes_by_id[note_id] for note_id in strategy.notes if note_id in notes_by_id]
        cases = [(note.text, CandidateChange.from_id(store, note.case)) for note in notes]
        cases.sort(key=lambda case: -case[1].gain if case[1] else 0)
        changes = sorted(improvements[strategy.id], key=lambda change: -change.gain)
        histories.append(StrategyHistory(strategy, updated_step, changes, cases))
    return sorted(histories, key=lambda history: -history.gain)


def load_seed_program(store: Store, ancestry: list[CandidateChange]) -> str:
    """Return the code of the seed that `ancestry` starts from, or of the best seed if `ancestry` is empty."""
    if ancestry:
        return store.blobs.get_text(store.parents.get_code_digest(ancestry[0].candidate))
    return store.blobs.get_text(store.metadata.seed.get("code"))


def load_ancestry(store: Store) -> list[CandidateChange]:
    """Return the chain of candidates from the child of an initial state to the verified best."""
    ancestry: list[CandidateChange] = []
    candidate_id = store.steps.get_best_after(store.steps.finished_count - 1).id
    while change := CandidateChange.from_id(store, candidate_id):
        ancestry.insert(0, change)
        candidate_id = change.candidate.parent
    return ancestry
