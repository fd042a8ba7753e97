"""Compute a probe's measures, significance tests and conclusion: the output of `ttme probe --json`."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ttme.analysis.cost.flops import FloatArray
from ttme.analysis.statistics.significance import (
    SIGNIFICANCE_LEVEL,
    apply_holm_correction,
    compute_sign_flip_p,
    estimate_mean,
    estimate_sample_size,
)
from ttme.store import Store
from ttme.store.probe import ProbeDesign
from ttme.utils.text import format_count

PRIMARY_MEASURE = "improved"
MIN_EFFECT_SIZE = 0.05
RATE_MEASURES = ("valid", "improved")
MEASURES = (*RATE_MEASURES, "gain", "valid_per_mtok", "improved_per_mtok", "gain_per_mtok")
SCOPE_NOTE = "This is one step's effect, on the parents of one run. It does not measure the final score."
_MEMORY_CALL_CONDITIONS = ("strategy", "both", "placebo", "method")

Measurements = dict[str, dict[str, FloatArray]]  # by condition and then by measure: a value for each parent


@dataclass(frozen=True, kw_only=True)
class ConditionResult:
    """Means over parents. `gain` is the best candidate's improvement on its parent, or 0. An mtok is 10^6 tokens."""

    candidates: int
    tokens: float  # including memory calls
    valid: float
    improved: float
    gain: float
    valid_per_mtok: float
    improved_per_mtok: float
    gain_per_mtok: float
    intervals: dict[str, list[float] | None]


@dataclass
class Contrast:
    """Condition `a` minus condition `b`. `p_holm` is the Holm-adjusted p-value, or None for the primary contrast."""

    a: str
    b: str
    measure: str
    difference: float
    interval: list[float] | None
    p: float
    primary: bool
    p_holm: float | None = None

    @property
    def is_significant(self) -> bool:
        return (self.p if self.p_holm is None else self.p_holm) < SIGNIFICANCE_LEVEL


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The result of a probe, over the parents whose candidates have all been evaluated."""

    folder: str
    run: str
    arm: str
    model: str
    memory_from: str | None
    finished: bool
    parents: int
    conditions: dict[str, ConditionResult]
    pairs: list[Contrast]
    conclusion: str
    notes: list[str]


def analyze_probe(store: Store) -> ProbeResult:
    design = ProbeDesign.from_store(store)
    assert design
    measurements = _measure_conditions(store, design)
    parent_count = len(measurements["none"][PRIMARY_MEASURE])
    contrasts = compute_contrasts(measurements, design.full) if parent_count else []
    conclusion = "No parent has all of its candidates yet."
    if contrasts:
        conclusion = _format_conclusion(contrasts[0], measurements, design)
    return ProbeResult(
        folder=str(store.directory),
        run=str((store.directory.resolve() / design.run).resolve()),
        arm=design.arm,
        model=store.metadata.settings["model"],
        memory_from=design.asked["memory_from"],
        finished=bool(store.steps.finished_count),
        parents=parent_count,
        conditions=_summarize_conditions(measurements, design.candidates) if parent_count else {},
        pairs=contrasts,
        conclusion=conclusion,
        notes=_collect_notes(store, design, parent_count),
    )


def compute_contrasts(measurements: Measurements, primary_condition: str) -> list[Contrast]:
    """Return a contrast for each pair of conditions and each measure, the primary contrast first."""
    pairs = [(name, "none") for name in dict.fromkeys([primary_condition, *measurements]) if name != "none"]
    if "placebo" in measurements:
        pairs.append(("strategy", "placebo"))
    contrasts: list[Contrast] = []
    for a, b in pairs:
        for measure in sorted(measurements[a].keys() & set(MEASURES), key=(PRIMARY_MEASURE, *MEASURES).index):
            differences = measurements[a][measure] - measurements[b][measure]
            estimate = estimate_mean(differences, -1, 1) if measure in RATE_MEASURES else estimate_mean(differences)
            p = compute_sign_flip_p(differences)
            contrasts.append(Contrast(a, b, measure, estimate.mean, estimate.interval, p, primary=not contrasts))
    secondary = contrasts[1:]
    for contrast, p_holm in zip(secondary, apply_holm_correction([contrast.p for contrast in secondary]), strict=True):
        contrast.p_holm = p_holm
    return contrasts


def _measure_conditions(store: Store, design: ProbeDesign) -> Measurements:
    """Measure only the parents that have all of their candidates, because fast failures are recorded first."""
    shape = (len(design.picks), len(design.conditions), design.candidates)
    valid, improved, gain, tokens = (np.full(shape, np.nan) for _ in range(4))
    tokens_by_candidate: Counter[str | None] = Counter()
    for call in store.calls.iterate_calls():
        tokens_by_candidate[call.candidate] += call.prompt_tokens + call.reply_tokens
    for candidate in store.candidates.list_candidates(0):
        position = np.unravel_index(candidate.position, shape)
        valid[position] = candidate.score is not None
        improved[position] = candidate.improved
        gain[position] = abs(candidate.score_change or 0) * candidate.improved
        tokens[position] = tokens_by_candidate[candidate.id]
    is_complete = ~np.isnan(valid).any(axis=(1, 2))
    memory_call_tokens = max(tokens_by_candidate[None] - design.copied_tokens, 0) / design.served
    measurements = {}
    for index, name in enumerate(design.conditions):
        overhead = design.learning_tokens.get(name, 0) + memory_call_tokens * (name in _MEMORY_CALL_CONDITIONS)
        cost = np.maximum((tokens[is_complete, index] + overhead).sum(axis=1), 1)
        best_gain = gain[is_complete, index].max(axis=1)
        measurements[name] = {
            "tokens": cost,
            "valid": valid[is_complete, index].mean(axis=1),
            "improved": improved[is_complete, index].mean(axis=1),
            "gain": best_gain,
            "valid_per_mtok": valid[is_complete, index].sum(axis=1) / cost * 1e6,
            "improved_per_mtok": improved[is_complete, index].sum(axis=1) / cost * 1e6,
            "gain_per_mtok": best_gain / cost * 1e6,
        }
    return measurements


def _summarize_conditions(measurements: Measurements, candidate_count: int) -> dict[str, ConditionResult]:
    results = {}
    for condition, values in measurements.items():
        estimates = {name: estimate_mean(values[name], 0, 1 if name in RATE_MEASURES else np.inf) for name in MEASURES}
        results[condition] = ConditionResult(
            candidates=len(values["tokens"]) * candidate_count,
            tokens=float(values["tokens"].sum()),
            intervals={name: estimate.interval for name, estimate in estimates.items()},
            **{name: estimate.mean for name, estimate in estimates.items()},
        )
    return results


def _format_conclusion(primary: Contrast, measurements: Measurements, design: ProbeDesign) -> str:
    with_memory, baseline = (measurements[name][PRIMARY_MEASURE] for name in (primary.a, primary.b))
    bounds = primary.interval
    interval = f"95% interval {100 * bounds[0]:+.1f} to {100 * bounds[1]:+.1f}, " if bounds else ""
    subject = "method" if primary.a == "method" else "memory"
    evidence = (
        f"{with_memory.mean():.1%} of candidates beat their parent with it, and {baseline.mean():.1%} without "
        f"({100 * primary.difference:+.1f} points; {interval}p = {primary.p:.2g})"
    )
    if primary.is_significant:
        return f"The {subject} {'helps' if primary.difference > 0 else 'hurts'}: {evidence}."
    required_count = estimate_sample_size(with_memory - baseline, design.candidates, MIN_EFFECT_SIZE)
    if (missing_count := required_count - len(baseline)) <= 0:
        return f"No effect of the {subject} was found, and one of 5 points would very likely have been: {evidence}."
    limit = f", and this run has only {design.eligible:,}" if required_count > design.eligible else ""
    return (
        f"It cannot be told whether the {subject} helps: {evidence}. Finding a difference of 5 points would take about "
        f"{format_count(missing_count, 'more parent')} with {format_count(design.candidates, 'candidate')} each{limit}."
    )


def _collect_notes(store: Store, design: ProbeDesign, parent_count: int) -> list[str]:
    notes = [SCOPE_NOTE]
    if not store.steps.finished_count:
        notes.append(f"It is unfinished: {parent_count} of {len(design.picks)} parents have all of their candidates.")
    if design.asked["memory_from"]:
        notes.append("The memory came from elsewhere, so the tokens that made it are not counted.")
    if design.arm.startswith("ttt"):
        notes.append("The run trained its model. These candidates are from the model that it began with.")
    if fallbacks := store.events.list_events("fallback"):
        failed_calls = format_count(len(fallbacks), "memory call")
        notes.append(f"{failed_calls} gave nothing usable. The candidates count, as in a run.")
    return notes
