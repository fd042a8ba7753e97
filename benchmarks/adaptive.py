"""Simulates `none`, `ttme` and `ttme-adaptive` with guidelines of known effect."""

from statistics import fmean

from tests.support.guideline_simulation import METHODS, PAPER_SHAPE, SCENARIOS, simulate_search

SMALL_SHAPE = (2, 8, 10)
SEEDS_BY_SHAPE = {PAPER_SHAPE: range(5), SMALL_SHAPE: range(100)}


def compare_improved_shares(work_directory):
    for shape, seeds in SEEDS_BY_SHAPE.items():
        for scenario, effects in SCENARIOS.items():
            none, ttme, adaptive = (
                100 * fmean(simulate_search(method, effects, shape, seed).improved_share for seed in seeds)
                for method in METHODS
            )
            label = f"{' x '.join(map(str, shape))}, {scenario}"
            targets = {"harmful": (">= 0.85", "", ""), "helpful": ("", "", ">= 0.85"), "mixed": (">= 2", ">= 3", "")}
            none_target, ttme_target, gain_target = targets[scenario] if shape == PAPER_SHAPE else ("", "", "")
            yield f"{label}: against none", none, adaptive, "%", adaptive / none, none_target
            yield f"{label}: against ttme", ttme, adaptive, "%", adaptive / ttme, ttme_target
            if scenario == "helpful":
                gains = (ttme - none, adaptive - none)
                yield f"{label}: gain over none, against ttme's", *gains, "%", gains[1] / gains[0], gain_target
