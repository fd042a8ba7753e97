"""The definitions of the arms, terms and units that a report uses."""

from collections.abc import Iterable

from ttme.analysis.comparison.controls import get_base_arm
from ttme.core.arms import ADAPTIVE_ARM, RELEASE_ARM, get_arm_sort_key

ARM_DEFINITIONS = {
    "none": "The framework's search alone, with a frozen model and no memory.",
    "ttt": "The framework's test-time training: reinforcement learning (RL) updates the model's weights. No memory.",
    "guidelines": "A frozen model that learns only guidelines.",
    "strategies": "A frozen model that learns only strategies.",
    "ttme": "Test-Time Memory Evolution: a frozen model that learns guidelines and strategies.",
    RELEASE_ARM: "Guidelines and strategies, as in the code that the paper's authors released.",
    ADAPTIVE_ARM: "Guidelines and strategies, each given to a random subset of a parent's candidates, to test it.",
    "ttt+ttme": "Test-time training, together with guidelines and strategies.",
}
TERM_DEFINITIONS = {
    "Seed": "A run's random seed. Each seed gives one sample of an arm's best score. The seed program is where a"
    " search starts.",
    "Step": "One iteration of the search, from 0: select parent programs, have the model rewrite them, and score the"
    " results.",
    "Candidate": "One rewrite of a parent. It is valid if it has a score. Candidate 3-14 is position 14 of step 3.",
    "Guideline": "A one-line lesson that the model wrote from earlier results, for later prompts.",
    "Strategy": "An idea that the model drew from changes that improved a program.",
    "Guided": "A candidate whose prompt has a direction: a strategy or a new idea to try.",
    "Direct": "A candidate whose prompt has no direction. It may still have guidelines.",
    "Held-out": "A score on a task's test data, if it has any. The search never sees it, and never selects by it.",
    "Equal candidates": "Every run is cut to the candidate count of the shortest.",
    "Equal compute": "Every run is cut to the whole steps that fit in the compute of the cheapest.",
    "Compute": "Floating-point operations (FLOP), estimated from token counts and the model's size. A TFLOP is 10^12,"
    " a PFLOP 10^15 and an EFLOP 10^18. If the size is unknown, uncached tokens stand in.",
    "Tokens": "The prompts and replies of all model calls, and any tokens trained on. Uncached tokens exclude the parts"
    " of prompts that the server reused.",
    "SD, p": "The standard deviation over seeds, and the probability of so large a difference if two arms are equal.",
}


def build_definitions(variant_names: Iterable[str]) -> dict[str, str]:
    """Return the definition of each arm in `variant_names`, and of each term."""
    arms = sorted(set(map(get_base_arm, variant_names)), key=get_arm_sort_key)
    return {
        "Arm": "What learns during a search. Settings in parentheses distinguish variants of one arm.",
        **{f"Arm {arm}": ARM_DEFINITIONS.get(arm, "A method file of the user's, with a frozen model.") for arm in arms},
        **TERM_DEFINITIONS,
    }
