"""Reads and writes a memory as TOML that users can edit and share."""

from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StringConstraints, ValidationError

from ttme.core.memory import Guideline, Memory, Note, Strategy
from ttme.exceptions import UsageError
from ttme.utils.files import MEBIBYTE, read_toml
from ttme.utils.text import collapse_whitespace

MAX_FILE_BYTES = 32 * MEBIBYTE
_HEADER = """\
# A TTME memory. Edit it freely, and start a run from it with --memory-from.
# A [[guidelines]] table needs only `text`, and a [[strategies]] table only `label` and `entry`.

"""

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _GuidelineTable(_Table):
    text: _Text
    count: StrictInt = Field(default=1, ge=1)


class _StrategyTable(_Table):
    label: _Text
    summary: str = ""
    entry: _Text
    notes: list[_Text] = []


class _MemoryFile(_Table):
    text: str = ""
    waiting_notes: list[_Text] = []
    guidelines: list[_GuidelineTable] = Field(default=[], max_length=1000)
    strategies: list[_StrategyTable] = Field(default=[], max_length=1000)


def format_memory(memory: Memory) -> str:
    texts_by_id = {note.id: note.text for note in memory.notes}
    root_table: dict[str, Any] = {"text": memory.text, "waiting_notes": [note.text for note in memory.waiting]}
    parts = [_format_toml({key: value for key, value in root_table.items() if value})]
    for guideline in memory.guidelines or ():
        parts.append("[[guidelines]]\n" + _format_toml({"text": guideline.text, "count": guideline.count}))
    for strategy in memory.strategies or ():
        notes = [texts_by_id[note_id] for note_id in strategy.notes if note_id in texts_by_id]
        table = {"label": strategy.label, "summary": strategy.summary, "entry": strategy.entry, "notes": notes}
        parts.append("[[strategies]]\n" + _format_toml(table))
    return _HEADER + "\n".join(filter(None, parts))


def read_memory(path: Path) -> Memory:
    try:
        file = _MemoryFile.model_validate(read_toml(path, MAX_FILE_BYTES))
    except ValidationError as error:
        messages = [f"{path}: {_format_validation_error(details)}." for details in error.errors()[:10]]
        raise UsageError("\n".join(messages)) from None
    notes = [Note(f"waiting.{index}", "file", text) for index, text in enumerate(file.waiting_notes)]
    strategies = []
    for number, table in enumerate(file.strategies, 1):
        new_notes = [Note(f"s{number}.{index}", "file", text) for index, text in enumerate(table.notes)]
        summary = table.summary.strip() or collapse_whitespace(f"{table.label}: {table.entry}")[:400]
        note_ids = tuple(note.id for note in new_notes)
        strategies.append(Strategy(f"s{number}", table.label, summary, table.entry, note_ids))
        notes += new_notes
    guidelines = tuple(Guideline(collapse_whitespace(table.text), table.count) for table in file.guidelines)
    return Memory(guidelines, tuple(strategies), tuple(notes), file.text)


def _format_toml(table: dict[str, Any]) -> str:
    return tomli_w.dumps(table, multiline_strings=True)


def _format_validation_error(error: Any) -> str:
    location = " ".join(f"number {part + 1}," if isinstance(part, int) else part for part in error["loc"])
    if error["type"] == "extra_forbidden":
        return f"{location} is not a valid key in a memory file. `ttme export RUN --memory` shows the format"
    return f"{location.rstrip(',')}: {error['msg']}"
