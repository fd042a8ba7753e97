"""Format the estimated effects of memory entries, for `show` and the report."""

from dataclasses import dataclass

from ttme.core.memory import Effect, Estimate

EFFECT_COLUMNS = ("Entry", "On validity", "On improvement", "Shown", "Withheld", "Probability now")
EFFECTS_NOTE = (
    "An effect is the change in the log-odds that a candidate is valid, or better than its parent, with a 95% credible"
    " interval. It is helpful or harmful only if the interval excludes 0. Intervals are not corrected for the number of"
    " entries. A strategy is compared with direct candidates."
)


@dataclass(frozen=True, kw_only=True)
class EffectSummary(Effect):
    """An entry's effect."""

    prompt_text: str | None  # a guideline as the model received it. None if it is in no prompt, and for other kinds


def format_effect_cells(effect: EffectSummary) -> list[str]:
    """Return one cell for each of EFFECT_COLUMNS."""
    names = {
        "guideline": f"Guideline: {effect.prompt_text or effect.text}",
        "strategy": f"Strategy {effect.strategy}: {effect.text}",
        "direction": "Any direction",
    }
    is_tested = bool(effect.shown_count and effect.withheld_count)  # otherwise the estimate is the prior
    return [
        names[effect.kind],
        *(_format_estimate(estimate) if is_tested else "not tested" for estimate in (effect.valid, effect.improved)),
        f"{effect.shown_count:,}",
        f"{effect.withheld_count:,}",
        _format_probability(effect.probability),
    ]


def _format_probability(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.001 else "under 0.1%" if probability else "0, retired"


def _format_estimate(estimate: Estimate) -> str:
    verdict = "helpful" if estimate.lower > 0 else "harmful" if estimate.upper < 0 else "inconclusive"
    return f"{estimate.mean:+.2f} ({estimate.lower:+.2f} to {estimate.upper:+.2f}), {verdict}"
