"""Format a probe's result as tables for the terminal and the report."""

from pathlib import Path

from ttme.analysis.comparison.cells import MISSING_CELL, Section, Table
from ttme.analysis.probe.findings import MEASURES, RATE_MEASURES, ConditionResult, Contrast, ProbeResult
from ttme.utils.text import format_count

_MEASURE_LABELS = {
    "valid": "Valid",
    "improved": "Beat the parent",
    "gain": "Best gain",
    "valid_per_mtok": "Valid a Mtok",
    "improved_per_mtok": "Beat it a Mtok",
    "gain_per_mtok": "Gain a Mtok",
}
_CONDITION_DESCRIPTIONS = {
    "strategy": "strategy is a direction made for the parent",
    "both": "both is that and the guidelines",
    "placebo": "placebo is another parent's direction",
}


def build_probe_section(result: ProbeResult) -> Section:
    parents = format_count(result.parents, "parent")
    title = f"Probe of {Path(result.run).name}: arm {result.arm}, {result.model}, {parents}"
    title += f", memory from {Path(result.memory_from).name}" if result.memory_from else ""
    return Section(title, [], [_build_condition_table(result), _build_contrast_table(result)] if result.pairs else [])


def _build_condition_table(result: ProbeResult) -> Table:
    def format_cell(condition: ConditionResult, measure: str) -> str:
        spec = ".0%" if measure in RATE_MEASURES else ".3g"
        interval = condition.intervals[measure] if measure in MEASURES[:3] else None
        suffix = f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else ""
        return format(getattr(condition, measure), spec) + suffix

    rows = [
        [name, f"{condition.candidates:,}", *(format_cell(condition, measure) for measure in MEASURES)]
        for name, condition in result.conditions.items()
    ]
    notes = ["Means over parents, with 95% intervals. A Mtok is a million tokens, the memory's own calls included."]
    if descriptions := [text for name, text in _CONDITION_DESCRIPTIONS.items() if name in result.conditions]:
        notes.append(f"The condition {'; '.join(descriptions)}.")
    return Table("Conditions", ["Condition", "Candidates", *_MEASURE_LABELS.values()], rows, notes)


def _build_contrast_table(result: ProbeResult) -> Table:
    def format_row(pair: Contrast) -> list[str]:
        spec = "+.1%" if pair.measure in RATE_MEASURES else "+.3g"
        outcome = f"{pair.a if pair.difference > 0 else pair.b} is higher" if pair.is_significant else "not shown"
        return [
            f"{pair.a} - {pair.b}",
            _MEASURE_LABELS[pair.measure],
            format(pair.difference, spec),
            f"{pair.interval[0]:{spec}} to {pair.interval[1]:{spec}}" if pair.interval else MISSING_CELL,
            f"{pair.p:.2g}",
            "primary" if pair.p_holm is None else f"{pair.p_holm:.2g}",
            outcome,
        ]

    note = (
        f"Paired by parent. The first is the primary comparison. Holm's p allows for the other {len(result.pairs) - 1},"
        " and the intervals do not. A gain or a figure by token is listed only where it differs."
    )
    rows = [format_row(pair) for pair in result.pairs if pair.measure in RATE_MEASURES or pair.is_significant]
    columns = ["Pair", "Measure", "Difference", "95% interval", "p", "Holm p", "Verdict"]
    return Table("Differences", columns, rows, [note], (0, 1, 6))
