"""Strategy Memory (Eq. 4): extracting notes, assigning them to strategies, and rewriting or merging the entries."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from ttme.core.memory import Memory, Note, Strategy
from ttme.methods.ttme import replies
from ttme.methods.ttme.cases import select_cases
from ttme.methods.ttme.operations import Operations
from ttme.methods.types import Outcome, TruncatedReplyError, UnusableReplyError

MAX_BATCH_SIZE = 24  # notes per Group request


async def extract_notes(operations: Operations, step: int, outcomes: Sequence[Outcome]) -> list[Note]:
    limit = operations.settings.cases_per_step
    cases = await asyncio.to_thread(select_cases, outcomes, operations.context.problem.maximize, limit)
    extracted = await asyncio.gather(*(operations.extract(step, case) for case in cases))
    return [note for notes in extracted for note in notes]


async def update_strategy_memory(operations: Operations, step: int, memory: Memory, new_notes: list[Note]) -> Memory:
    """Return `memory` with `new_notes` added. A note that is consolidated into no entry waits for the next update."""
    by_id = {strategy.id: strategy for strategy in memory.strategies or ()}
    assignments = _NoteAssignments(strategies=dict(by_id), assigned_notes={})
    await _group_notes(operations, step, [*memory.waiting, *new_notes], assignments)
    updates = (
        _consolidate_entry(operations, step, assignments.strategies[strategy_id], notes)
        for strategy_id, notes in assignments.assigned_notes.items()
    )
    by_id |= {strategy.id: strategy for strategy in await asyncio.gather(*updates) if strategy}
    strategies = tuple(sorted(by_id.values(), key=_parse_strategy_number))
    return Memory(strategies=strategies, notes=(*memory.notes, *new_notes))


async def merge_strategies(operations: Operations, step: int, strategies: Sequence[Strategy]) -> tuple[Strategy, ...]:
    """Merge each set of duplicate `strategies` into its oldest member. Leave a set unchanged if Consolidate fails."""

    async def merge_duplicates(duplicates: list[Strategy]) -> dict[str, Strategy | None]:
        oldest, *others = sorted(duplicates, key=_parse_strategy_number)
        as_notes = [Note(other.id, "", other.entry) for other in others]
        if not (result := await operations.consolidate(step, f"{oldest.id}.merged", oldest, as_notes)):
            return {}
        entry, merged_count = result
        note_ids = [note_id for other in others[:merged_count] for note_id in other.notes]
        merged = _replace_entry(operations, oldest, entry, note_ids)
        return {other.id: None for other in others[:merged_count]} | {oldest.id: merged}

    by_id: dict[str, Strategy | None] = {strategy.id: strategy for strategy in strategies}
    for changes in await asyncio.gather(*map(merge_duplicates, await operations.merge(step, strategies))):
        by_id |= changes
    return tuple(strategy for strategy in by_id.values() if strategy)


@dataclass
class _NoteAssignments:
    """An update's strategies, including new ones, and the notes assigned to each. Both are keyed by strategy id."""

    strategies: dict[str, Strategy]
    assigned_notes: dict[str, list[Note]]

    def assign_note(self, note: Note, target: Strategy | str) -> None:
        """Assign `note` to `target`, a strategy or a label. An unknown label creates a strategy."""
        if isinstance(target, str):
            target = replies.find_strategy(target, list(self.strategies.values())) or self._create_strategy(target)
        self.assigned_notes.setdefault(target.id, []).append(note)

    def _create_strategy(self, label: str) -> Strategy:
        strategy_id = f"s{max(map(_parse_strategy_number, self.strategies.values()), default=0) + 1}"
        self.strategies[strategy_id] = Strategy(strategy_id, label, summary=label, entry="", notes=())
        return self.strategies[strategy_id]


async def _group_notes(operations: Operations, step: int, notes: list[Note], assignments: _NoteAssignments) -> None:
    """Assign `notes` in sequential batches, so that each batch sees the strategies that earlier batches created."""
    batch_size = MAX_BATCH_SIZE
    for batch_index in count():
        if not (batch := notes[:batch_size]):
            return
        try:
            targets = await operations.group(step, str(batch_index), batch, list(assignments.strategies.values()))
        except TruncatedReplyError:
            if len(batch) == 1:
                return
            batch_size = len(batch) // 2
        except UnusableReplyError:
            notes = notes[batch_size:]
        else:
            for index, target in sorted(targets.items()):
                assignments.assign_note(batch[index], target)
            notes = [note for index, note in enumerate(notes) if index not in targets]


async def _consolidate_entry(
    operations: Operations, step: int, strategy: Strategy, notes: list[Note]
) -> Strategy | None:
    """Return `strategy` rewritten from `notes`, in several calls if they do not fit one, or None if it is unchanged."""
    rewritten = None
    for call_index in count():
        result = await operations.consolidate(step, f"{strategy.id}.{call_index}", rewritten or strategy, notes)
        if result is None:
            break
        entry, note_count = result
        rewritten = _replace_entry(operations, rewritten or strategy, entry, [note.id for note in notes[:note_count]])
        if not (notes := notes[note_count:]):
            break
    return rewritten


def _replace_entry(operations: Operations, strategy: Strategy, entry: str, new_note_ids: list[str]) -> Strategy:
    summary = replies.build_summary(strategy.label, entry, operations.settings.summary_chars)
    return replace(strategy, entry=entry, summary=summary, notes=(*strategy.notes, *new_note_ids))


def _parse_strategy_number(strategy: Strategy) -> int:
    return int(strategy.id.removeprefix("s"))
