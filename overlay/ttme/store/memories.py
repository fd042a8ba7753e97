"""A method's memory, after each step at which it changed."""

import json
from dataclasses import asdict, replace

from ttme.core.memory import PRE_RUN_STEP, Effect, Estimate, Guideline, Memory, Note, Strategy
from ttme.store.database import Table

LATEST_STEP = 2**31


class MemoryTable(Table):
    """Memory by step. Step -1 holds the memory that the run inherited."""

    def put_memory(self, step: int, memory: Memory, previous_memory: Memory) -> None:
        """Write what differs from `previous_memory`. A complete update gets its rows even if nothing changed."""
        is_complete = memory.complete_through == step
        if memory.guidelines is not None and (is_complete or memory.guidelines != (previous_memory.guidelines or ())):
            guidelines = json.dumps([asdict(guideline) for guideline in memory.guidelines])
            self.db.put_row("guideline_updates", step=step, guidelines=guidelines)
        is_changed = (memory.strategies, memory.waiting) != (previous_memory.strategies or (), previous_memory.waiting)
        if memory.strategies is not None and (is_complete or is_changed):
            self._put_strategies(step, memory, previous_memory)
        if is_complete or memory.text != previous_memory.text:
            self.db.put_row("method_states", step=step, text=memory.text, complete=is_complete)
        if memory.effects != previous_memory.effects:
            self.db.put_row("effects", step=step, effects=json.dumps([asdict(effect) for effect in memory.effects]))

    def get_memory_after(self, step: int = LATEST_STEP) -> Memory:
        guidelines = self._get_latest_value("guideline_updates", "guidelines", step)
        waiting = self._get_latest_value("strategy_updates", "waiting", step)
        strategies = tuple(strategy for strategy, _ in self.list_strategies_with_steps(step))
        notes = {row["id"]: Note(*row) for row in self.db.execute_sql("SELECT id, candidate, text FROM notes")}
        note_ids = [*(note_id for strategy in strategies for note_id in strategy.notes), *json.loads(waiting or "[]")]
        return Memory(
            guidelines=None if guidelines is None else _parse_guidelines(guidelines),
            strategies=None if waiting is None else strategies,
            notes=tuple(notes[note_id] for note_id in note_ids if note_id in notes),
            text=self._get_latest_value("method_states", "text", step) or "",
            effects=_parse_effects(self._get_latest_value("effects", "effects", step) or "[]"),
        )

    def get_last_complete_memory(self, end_step: int) -> Memory:
        """Return the latest memory before `end_step` from which a method can resume."""
        step = self.db.fetch_value("SELECT max(step) FROM method_states WHERE complete AND step < ?", end_step)
        step = PRE_RUN_STEP if step is None else step
        return replace(self.get_memory_after(step), complete_through=step)

    def list_strategies_with_steps(self, step: int = LATEST_STEP) -> list[tuple[Strategy, int]]:
        """Return each strategy as of `step`, with the step at which its entry was last rewritten."""
        # With max(), SQLite takes the other columns from the row that has the maximum.
        query = "SELECT id, label, summary, entry, notes, max(step) FROM strategies WHERE step <= ?"
        rows = self.db.execute_sql(f"{query} GROUP BY id ORDER BY length(id), id", step)
        return [
            (Strategy(strategy_id, label, summary, entry, tuple(json.loads(notes))), last_step)
            for strategy_id, label, summary, entry, notes, last_step in rows
            if entry
        ]

    def get_guideline_history(self) -> dict[int, tuple[Guideline, ...]]:
        """Return all guidelines after each update, by step."""
        rows = self.db.execute_sql("SELECT step, guidelines FROM guideline_updates ORDER BY step")
        return {step: _parse_guidelines(guidelines) for step, guidelines in rows}

    def get_state_text(self, step: int) -> str | None:
        return self.db.fetch_value("SELECT text FROM method_states WHERE step = ?", step)

    def count_strategy_updates(self) -> int:
        return self.db.fetch_value("SELECT count(*) FROM strategy_updates WHERE step >= 0")

    def _get_latest_value(self, table: str, column: str, step: int) -> str | None:
        return self.db.fetch_value(f"SELECT {column} FROM {table} WHERE step <= ? ORDER BY step DESC LIMIT 1", step)

    def _put_strategies(self, step: int, memory: Memory, previous_memory: Memory) -> None:
        for note in set(memory.notes) - set(previous_memory.notes):
            self.db.put_row("notes", id=note.id, candidate=note.case, text=note.text)
        current, previous = memory.strategies or (), previous_memory.strategies or ()
        current_ids = {strategy.id for strategy in current}
        removed = {replace(strategy, entry="", notes=()) for strategy in previous if strategy.id not in current_ids}
        for strategy in (set(current) - set(previous)) | removed:
            self.db.put_row("strategies", step=step, **asdict(strategy) | {"notes": json.dumps(strategy.notes)})
        self.db.put_row("strategy_updates", step=step, waiting=json.dumps([note.id for note in memory.waiting]))


def _parse_effects(json_text: str) -> tuple[Effect, ...]:
    return tuple(
        Effect(**fields | {measure: Estimate(**fields[measure]) for measure in ("valid", "improved")})
        for fields in json.loads(json_text)
    )


def _parse_guidelines(json_text: str) -> tuple[Guideline, ...]:
    return tuple(Guideline(**fields) for fields in json.loads(json_text))
