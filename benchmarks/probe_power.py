"""Estimates a probe's false positive rate and power, on simulated parents that vary widely in difficulty."""

import numpy as np

from ttme.analysis.probe.findings import compute_contrasts

TRIAL_COUNT = 1000
BASE_RATE = 0.10
CONDITIONS = ("none", "guidelines", "strategy", "both", "placebo")


def simulate_trial(rng, improvement_rate, parent_count, candidate_count, conditions):
    """Draw each parent's improvement probability from Beta(0.5, 4.5): 25% are under 1.2%, and 10% over 27%."""
    base_probabilities = rng.beta(0.5, 4.5, parent_count)
    rates = {}
    for name in conditions:
        probabilities = (
            base_probabilities if name == "none" else np.minimum(base_probabilities * improvement_rate / BASE_RATE, 1)
        )
        improved = rng.binomial(candidate_count, probabilities)
        valid = improved + rng.binomial(candidate_count - improved, 0.5)
        rates[name] = {"improved": improved / candidate_count, "valid": valid / candidate_count}
    return compute_contrasts(rates, "both")


def estimate_detection_rate(improvement_rate, parent_count=128, candidate_count=8, trial_count=TRIAL_COUNT):
    """Return the fraction of trials in which the primary contrast is significant."""
    rng = np.random.default_rng(0)
    conditions = ("none", "both")
    trials = (
        simulate_trial(rng, improvement_rate, parent_count, candidate_count, conditions) for _ in range(trial_count)
    )
    return np.mean([contrasts[0].is_significant for contrasts in trials])


def estimate_secondary_error_rate(parent_count=128, candidate_count=8, trial_count=TRIAL_COUNT):
    """Return the fraction of trials with a significant secondary contrast, when no condition has an effect."""
    rng = np.random.default_rng(1)
    trials = (simulate_trial(rng, BASE_RATE, parent_count, candidate_count, CONDITIONS) for _ in range(trial_count))
    return np.mean([any(contrast.is_significant for contrast in contrasts[1:]) for contrasts in trials])


def measure_probe_power(work_directory):
    for parent_count in (8, 32, 128):
        percent = 100 * estimate_detection_rate(BASE_RATE, parent_count)
        yield f"Probe false positive rate, {parent_count} parents", None, percent, "%", None, "<= 5"
    percent = 100 * estimate_secondary_error_rate(trial_count=300)
    yield "  in any secondary contrast", None, percent, "%", None, "<= 5"
    for rate in (0.15, 0.145, 0.14, 0.13):
        percent = 100 * estimate_detection_rate(rate)
        target = ">= 90" if rate == 0.15 else ""
        yield f"Probe power, 2,048 candidates, 10% to {rate:.1%}", None, percent, "%", None, target
