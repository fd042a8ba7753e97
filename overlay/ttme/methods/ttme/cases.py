"""Ranking a step's outcomes, and selecting those that Extract reads: the cases of Eq. 4."""

import ast
from collections import Counter
from collections.abc import Iterable

from ttme.methods.types import Outcome, is_better_score
from ttme.utils.text import compute_diff


def rank_outcomes(outcomes: Iterable[Outcome], maximize: bool) -> list[Outcome]:
    valid = [outcome for outcome in outcomes if outcome.score is not None]
    return sorted(valid, key=lambda outcome: outcome.score or 0.0, reverse=maximize)


def interleave_by_parent(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Return each parent's first outcome, then each parent's second, and so on."""
    counts: Counter[str] = Counter()

    def assign_rank(outcome: Outcome) -> int:
        counts[outcome.parent.id] += 1
        return counts[outcome.parent.id]

    return sorted(outcomes, key=assign_rank)


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _normalize_code(code: str) -> str:
    """Return `code` without comments or docstrings, in canonical formatting."""
    try:
        return ast.unparse(_DocstringRemover().visit(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return code


def select_cases(outcomes: Iterable[Outcome], maximize: bool, limit: int) -> list[Outcome]:
    by_change: dict[tuple[str, ...], Outcome] = {}
    improved = [case for case in outcomes if is_better_score(case.score, case.parent.score, maximize)]
    cases = rank_outcomes((case for case in improved if case.parent.code.strip()), maximize)
    for outcome in interleave_by_parent(cases):
        lines = compute_diff(_normalize_code(outcome.parent.code), _normalize_code(outcome.code)).splitlines()
        if change := tuple(line for line in lines if line[0] in "+-"):
            by_change.setdefault(change, outcome)
        if len(by_change) == limit:
            break
    return list(by_change.values())
