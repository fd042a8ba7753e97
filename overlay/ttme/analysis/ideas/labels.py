"""Model-generated labels for the ideas in a program: the prompt, the reply parser and the cache file."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template

from ttme.exceptions import TtmeError

LABELS_FILE_NAME = "ideas.jsonl"
TEMPLATE_PATH = Path(__file__).with_name("ideas.txt.jinja")
MAX_IDEAS = 6
MAX_LABEL_WORDS = 6  # a longer phrase is prose, not a label
_LABEL_PATTERN = r"[a-z][a-z0-9-]{1,19}( [a-z0-9][a-z0-9-]{0,19}){0,3}"
REPLY_PATTERN = rf"{_LABEL_PATTERN}(; {_LABEL_PATTERN}){{0,{MAX_IDEAS - 1}}}"

Labels = dict[str, list[str] | None]  # by code digest; None if the model returned no labels


@cache
def _load_template() -> Template:
    return Template(TEMPLATE_PATH.read_text(encoding="utf-8"), trim_blocks=True, undefined=StrictUndefined)


def build_prompt(
    code: str, vocabulary: list[str], fits_context: Callable[[str], bool], language: str = "python"
) -> str | None:
    """Return the prompt, dropping the end of `vocabulary` until it fits, or None if `code` alone is too long.

    `code` is never truncated, because an idea in the removed part would later be counted as new.
    """
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    render_prompt = partial(_load_template().render, code=code, fence=fence, most=MAX_IDEAS)
    while not fits_context(prompt := render_prompt(vocabulary=vocabulary)):
        if not vocabulary:
            return None
        vocabulary = vocabulary[: len(vocabulary) // 2]
    # The language is not a template input, because stored labels are reused only for the same template.
    return prompt.replace(f"{fence}python", fence + language, 1)


def parse_reply(reply: str | None) -> list[str] | None:
    """Return the labels in `reply`, or None if it has none. `L-BFGS` and `l bfgs` normalize to the same label."""
    names = []
    for part in re.split(r"[;,\n]", re.sub(r"```\w*", "", reply or "")):
        words = re.findall(r"[^\W_]+", re.sub(r"^\s*\d+[.)]", "", part.rpartition(":")[2]).lower())
        if 0 < len(words) <= MAX_LABEL_WORDS and len(name := " ".join(words)) <= 90:
            names.append(name)
    return list(dict.fromkeys(names))[:MAX_IDEAS] or None


def compute_signature(labeller: str) -> str:
    """Return the cache key for `labeller`. Labels are reused only for the same model and prompt template."""
    return f"{labeller} (prompt {hashlib.sha256(TEMPLATE_PATH.read_bytes()).hexdigest()[:8]})"


def append_entry(run_directory: Path, entry: dict[str, Any]) -> None:
    """Append `entry` after a newline, so that a partial line left by a crash cannot corrupt it."""
    try:
        with (run_directory / LABELS_FILE_NAME).open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))
    except OSError as error:
        raise TtmeError(f"{run_directory / LABELS_FILE_NAME} cannot be written: {error.strerror}.") from None


def read_labels(run_directory: Path) -> tuple[str, Labels] | None:
    """Return the latest labeller's signature and all of its labels, or None if the run has not been labelled."""
    try:
        lines = (run_directory / LABELS_FILE_NAME).read_bytes().splitlines()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise TtmeError(f"{run_directory / LABELS_FILE_NAME} cannot be read: {error.strerror}.") from None
    labels: dict[str, Labels] = {}
    latest = None
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            labeller_labels = labels.setdefault(entry["labeller"], {})
            latest = entry["labeller"]
            if "program" in entry:
                labeller_labels[entry["program"]] = entry["ideas"]
    return None if latest is None else (latest, labels[latest])
