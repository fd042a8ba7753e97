"""The built-in arms. Any other arm is a file that defines a method."""

from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Arm:
    """The components that a run updates."""

    has_guidelines: bool = False
    has_strategies: bool = False
    has_training: bool = False


RELEASE_ARM = "ttme-release"
ADAPTIVE_ARM = "ttme-adaptive"
ARMS = {  # in the row order of comparison tables
    "none": Arm(),
    "ttt": Arm(has_training=True),
    "guidelines": Arm(has_guidelines=True),
    "strategies": Arm(has_strategies=True),
    "ttme": Arm(has_guidelines=True, has_strategies=True),
    RELEASE_ARM: Arm(has_guidelines=True, has_strategies=True),
    ADAPTIVE_ARM: Arm(has_guidelines=True, has_strategies=True),
    "ttt+ttme": Arm(has_guidelines=True, has_strategies=True, has_training=True),
}
_GUIDELINE_SETTINGS = ("guidelines_kept", "guidelines_proposed", "match_threshold", "expiry_steps", "guideline_chars")
_STRATEGY_SETTINGS = ("directions", "direct_share", "selection", "direction_chars", "summary_chars", "cases_per_step")
_SETTINGS_REPLACED_BY_EVIDENCE = ("directions", "direct_share", "selection", "expiry_steps")  # in ADAPTIVE_ARM


def is_method_file(arm: str) -> bool:
    return arm.endswith(".py")


def get_arm_name(arm: str) -> str:
    """Return the name of `arm`. For a method file, that is its stem with underscores for whitespace."""
    return "_".join(PurePath(arm).stem.split()) if is_method_file(arm) else arm


def get_arm(arm: str) -> Arm:
    """Return the components of `arm`. All are False for a method file, which is only known to train no weights."""
    return ARMS.get(arm, Arm())


def can_affect_arm(setting: str, arm: str) -> bool:
    """Return whether the dotted `setting` can affect `arm`. A method file may read any setting but `training.*`."""
    components = get_arm(arm)
    section, _, name = setting.rpartition(".")
    if section == "training":
        return components.has_training
    if section == "method":
        return arm not in ARMS
    if arm == ADAPTIVE_ARM and section == "memory" and name in _SETTINGS_REPLACED_BY_EVIDENCE:
        return False
    if arm not in ARMS or not (section == "memory" or setting in ("memory_from", "prompts")):
        return True
    if name in _GUIDELINE_SETTINGS:
        return components.has_guidelines
    if name in _STRATEGY_SETTINGS:
        return components.has_strategies
    return components.has_guidelines or components.has_strategies


def get_arm_sort_key(name: str) -> tuple[int, str]:
    return list(ARMS).index(name) if name in ARMS else len(ARMS), name
