"""The input of Distill: representative successes, and failures grouped by cause."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ttme.methods.ttme.cases import interleave_by_parent, rank_outcomes
from ttme.methods.types import REQUEST_FAILED_PREFIX, Outcome
from ttme.utils.text import compute_diff, truncate_start, truncate_text

MAX_SUCCESSES = 6
MAX_ALGORITHM_CHARS = 2000
MAX_OUTPUT_CHARS = 300
CONTEXT_LINES_BEFORE = 5  # relative to the failing line
CONTEXT_LINES_AFTER = 2

_ERROR_LINE_PATTERN = re.compile(r"^line (\d+): ", re.MULTILINE)


@dataclass(frozen=True)
class FailureGroup:
    """The candidates that failed with the same cause."""

    cause: str
    count: int
    example: str
    diagnosis: str = ""  # written by the model, in the arm ttme-release


@dataclass(frozen=True)
class SuccessExample:
    """A valid candidate. `diff` is its diff from its parent if `is_diff`, and otherwise an excerpt of its code."""

    score: float | None
    parent_score: float | None
    diff: str
    is_diff: bool


def group_failures(outcomes: Iterable[Outcome]) -> list[FailureGroup]:
    """Group the failed `outcomes` by error, most frequent first. Errors that differ only in numbers share a group."""
    groups: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.score is None and not outcome.error.startswith(REQUEST_FAILED_PREFIX):
            groups[normalize_cause(outcome.error)].append(outcome)
    ranked = sorted(groups.values(), key=len, reverse=True)
    return [FailureGroup(group[0].error, len(group), _format_failure_example(group[0])) for group in ranked]


def normalize_cause(error: str) -> str:
    return re.sub(r"-?\b\d[\d.e+-]*", "#", error)


def select_successes(outcomes: Iterable[Outcome], maximize: bool) -> list[SuccessExample]:
    """Return each parent's best outcome, then each parent's second best, and so on, skipping repeated scores."""
    by_score: dict[float | None, Outcome] = {}
    for outcome in interleave_by_parent(rank_outcomes(outcomes, maximize)):
        by_score.setdefault(outcome.score, outcome)
    selected = list(by_score.values())[:MAX_SUCCESSES]
    return [SuccessExample(outcome.score, outcome.parent.score, *_summarize_algorithm(outcome)) for outcome in selected]


def _summarize_algorithm(outcome: Outcome) -> tuple[str, bool]:
    """Return a diff or an excerpt that shows the algorithm of `outcome`, and whether it is a diff."""
    before = _list_statements(outcome.parent.code)
    after = _list_statements(outcome.code)
    change = compute_diff("\n".join(before), "\n".join(after))
    rewritten = [statement for statement in after if statement not in before]
    if len(change) <= min(len("\n".join(after)), MAX_ALGORITHM_CHARS):
        return change, True
    if len("\n".join(rewritten)) > MAX_ALGORITHM_CHARS:
        # The search itself is nearly always the longest function, and its helpers come before it.
        rewritten.sort(key=len, reverse=True)
    return truncate_text("\n".join(rewritten or after), MAX_ALGORITHM_CHARS), False


def _list_statements(code: str) -> list[str]:
    """Return the top-level statements of `code`, without imports, comments or blank lines."""
    try:
        nodes = [node for node in ast.parse(code).body if not isinstance(node, ast.Import | ast.ImportFrom)]
        return [re.sub(r"\n\s*\n", "\n", ast.unparse(node)) for node in nodes]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [code]


def _format_failure_example(outcome: Outcome) -> str:
    """Return the failing code of `outcome`, followed by the end of its output."""
    if line_numbers := _ERROR_LINE_PATTERN.findall(outcome.detail):
        example = _format_error_context(outcome.code, int(line_numbers[-1]))
    else:
        detail = outcome.detail or (outcome.code and _summarize_algorithm(outcome)[0])
        example = truncate_text(detail, MAX_ALGORITHM_CHARS // 2)
    if outcome.output:
        example += f"\n# The end of its output:\n{truncate_start(outcome.output, MAX_OUTPUT_CHARS)}"
    return example.strip("\n")


def _format_error_context(code: str, line_number: int) -> str:
    return "\n".join(
        truncate_text(line, 200) + ("  # <-- fails here" if number == line_number else "")
        for number, line in enumerate(code.split("\n"), 1)
        if -CONTEXT_LINES_BEFORE <= number - line_number <= CONTEXT_LINES_AFTER and line.strip()
    )
