"""Loads a run's initial memory from the run or the file that `memory_from` names."""

from dataclasses import replace
from pathlib import Path

from ttme.config.settings import Settings
from ttme.core.arms import is_method_file
from ttme.core.memory import PRE_RUN_STEP, Memory, Note
from ttme.core.memory_file import read_memory
from ttme.store import STORE_FILE, open_store

_ID_PREFIX = "inherited:"


def load_initial_memory(settings: Settings) -> Memory | None:
    """Return the memory types in `memory_from` that the arm uses. Guidelines keep their counts; expiry restarts."""
    if not settings.memory_from:
        return None
    path = Path(settings.memory_from)
    if path.is_dir() or path.name == STORE_FILE:
        with open_store(path if path.is_dir() else path.parent) as store:
            source = store.memories.get_memory_after()
    else:
        source = read_memory(path)
    guidelines = tuple(replace(guideline, created=PRE_RUN_STEP, affirmed=0) for guideline in source.guidelines or ())
    strategies = tuple(
        replace(strategy, notes=tuple(_ID_PREFIX + note_id for note_id in strategy.notes))
        for strategy in source.strategies or ()
    )
    notes = tuple(Note(_ID_PREFIX + note.id, _ID_PREFIX + note.case, note.text) for note in source.notes)
    memory = Memory(guidelines, strategies, notes, text=source.text, complete_through=PRE_RUN_STEP)
    if is_method_file(settings.arm):
        return memory
    if not settings.arm_spec.has_guidelines:
        memory = replace(memory, guidelines=None)
    if not settings.arm_spec.has_strategies:
        memory = replace(memory, strategies=None, notes=())
    return replace(memory, text="")
