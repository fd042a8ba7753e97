"""Reading and writing a memory as TOML."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttme import UsageError
from ttme.core.memory import Guideline, Memory, Note, Strategy
from ttme.core.memory_file import format_memory, read_memory

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r")).map(lambda text: f"<{text}>")


@given(TEXTS)
def test_arbitrary_text_round_trips(tmp_path, text):
    notes = (Note("a", "0-0", text), Note("b", "0-1", text))
    memory = Memory((Guideline("g", 3),), (Strategy("s7", text, text, text, ("a",)),), notes, text)
    (tmp_path / "memory.toml").write_text(format_memory(memory), newline="")
    loaded = read_memory(tmp_path / "memory.toml")
    assert format_memory(loaded) == format_memory(memory)
    assert (loaded.strategies[0].entry, len(loaded.waiting), loaded.guidelines[0].count) == (text, 1, 3)


def test_file_with_bom_crlf_and_only_required_keys_is_read(tmp_path):
    text = '[[guidelines]]\ntext = "Größe"\n[[strategies]]\nlabel = "Restarts"\nentry = """\nOne.\nTwo."""\n'
    (tmp_path / "memory.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    memory = read_memory(tmp_path / "memory.toml")
    assert memory.guidelines == (Guideline("Größe"),)
    assert memory.strategies == (Strategy("s1", "Restarts", "Restarts: One. Two.", "One.\nTwo."),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets nothing"),
        ("[[guidelines]]\ntext = oops", "line 2"),
        ('[[guideline]]\ntext = "a"', "guideline is not a valid key in a memory file"),
        ('[[guidelines]]\ntext = "a"\n[[guidelines]]\ntext = " "', "guidelines number 2, text"),
        ('[[guidelines]]\ntext = "a"\ncount = true', "count"),
        ('[[strategies]]\nlabel = "a"', "strategies number 1, entry: Field required"),
    ],
)
def test_invalid_file_error_includes_location(text, message, tmp_path):
    (tmp_path / "memory.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_memory(tmp_path / "memory.toml")
