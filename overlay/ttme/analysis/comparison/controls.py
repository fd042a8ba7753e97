"""Find what differs between runs besides the arm and the seed: variants, swept settings and confounders."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import starmap
from typing import Any

from ttme.analysis.comparison.results import Confounder
from ttme.analysis.comparison.run_statistics import RunStatistics
from ttme.core.arms import ARMS, can_affect_arm
from ttme.utils.text import flatten_dict, truncate_text

# Truncation to equal candidate counts equalizes the steps. Paths are compared by the hashes of their contents.
IGNORED_SETTINGS = ("arm", "seed", "steps", "stop", "task", "prompts", "start_from", "start_entry")
UNUSED_IF_ABSENT = ("prompt.", "memory.", "training.", "memory_from", "inherited")
UNSET = "unset"


def get_effective_settings(run: RunStatistics) -> dict[str, Any]:
    """Return the settings that can affect the arm of `run`. Runs that differ in them are different variants."""
    arm = run.settings["arm"]
    settings = flatten_dict({key: value for key, value in run.settings.items() if key not in IGNORED_SETTINGS})
    used = {key: value for key, value in settings.items() if can_affect_arm(key, arm)}
    inherited = {"inherited": run.metadata.inherited} if can_affect_arm("memory_from", arm) else {}
    has_prompts = arm not in ARMS or can_affect_arm("memory.interval", arm) or run.settings.get("history")
    prompts = {name: " and ".join(sha[:8] for sha in hashes) for name, hashes in run.metadata.prompt_versions.items()}
    return used | inherited | flatten_dict({"prompt": prompts if has_prompts else {}})


def find_swept_settings(arms: dict[str, list[RunStatistics]]) -> list[str]:
    """Return the keys of the settings that split any of `arms` into variants."""
    by_arm = defaultdict(list)
    for name, runs in arms.items():
        by_arm[get_base_arm(name)].append(get_effective_settings(runs[0]))
    return sorted({key for configs in by_arm.values() for key in find_differing_values(configs)})


def get_run_environment(run: RunStatistics) -> dict[str, Any]:
    """Return the hardware, software and model versions of `run`. A resumed run has a value for each start."""
    metadata = run.metadata
    reply_models = sorted(name for name, count in metadata.reply_counts_by_model.items() if count)
    values_by_key = defaultdict(set)
    for start in metadata.starts:
        for key, value in flatten_dict(start).items():
            if key not in ("time", "clean", "uncontrolled"):
                values_by_key[key].add(_format_value(value))
    return {key: " and ".join(sorted(values)) for key, values in values_by_key.items()} | {
        "model.revision": metadata.model.get("revision"),
        "model.answering": " and ".join(reply_models) or None,
        # Two modified checkouts may have different modifications.
        "checkout": f"modified, for {run.directory}" if run.is_modified else "clean",
        **{f"upstream.{key}": metadata.upstream.get(key) for key in ("commit", "kind", "patches")},
    }


def find_differing_values(
    configs: Sequence[dict[str, Any]], unused_prefixes: tuple[str, ...] = UNUSED_IF_ABSENT
) -> dict[str, list[str | None]]:
    """Return each config's value for every key that differs. It is None for an absent key with `unused_prefixes`."""
    differences = {}
    for key in sorted(set().union(*configs)):
        default = None if key.startswith(unused_prefixes) else UNSET
        values = [_format_value(config[key]) if key in config else default for config in configs]
        if len(set(values) - {None}) > 1:
            differences[key] = values
    return differences


def find_confounders(arms: dict[str, list[RunStatistics]]) -> list[Confounder]:
    """Return a confounder for each uncontrolled variable that differs between the runs of `arms`."""
    runs = [run for arm_runs in arms.values() for run in arm_runs]
    configs = [get_effective_settings(run) | get_run_environment(run) for run in runs]
    # An option of a method file is unused in a built-in arm, but has its default in a method file that leaves it unset.
    options = dict.fromkeys(key for config in configs for key in config if key.startswith("method."))
    configs = [
        config if run.settings["arm"] in ARMS else options | config for run, config in zip(runs, configs, strict=True)
    ]
    differences = find_differing_values(configs, (*UNUSED_IF_ABSENT, "method."))
    for key in find_swept_settings(arms):  # a sweep is controlled if all arms cover the same values
        if key != "training.backend" and _is_balanced_setting(arms, key):
            differences.pop(key, None)
    confounders = [
        Confounder(key, _group_arms_by_value(arms, [[] if value is None else [value] for value in values]))
        for key, values in differences.items()
    ]
    shared_factors = list_shared_server_factors(runs)
    factors = [[name for name in _list_server_factors(run) if name not in shared_factors] for run in runs]
    if any(factors):
        confounders.append(Confounder("left to the chat server", _group_arms_by_value(arms, factors)))
    return confounders


def list_shared_server_factors(runs: Sequence[RunStatistics]) -> list[str]:
    """Return the factors that a chat server decided in all of `runs`. They are not confounders."""
    first, *others = map(_list_server_factors, runs)
    return [name for name in first if all(name in names for names in others)]


def _list_server_factors(run: RunStatistics) -> list[str]:
    return list(dict.fromkeys(name for start in run.metadata.starts for name in start.get("uncontrolled", [])))


def _is_balanced_setting(arms: dict[str, list[RunStatistics]], key: str) -> bool:
    values = defaultdict(set)
    for name, runs in arms.items():
        if key in (settings := get_effective_settings(runs[0])):
            values[get_base_arm(name)].add(_format_value(settings[key]))
    return len(set(map(frozenset, values.values()))) == 1


def _group_arms_by_value(arms: dict[str, list[RunStatistics]], values_by_run: list[list[str]]) -> dict[str, list[str]]:
    """Return the arms that have each value. An arm's label lists the seeds unless all of its runs have the value."""
    members = [(arm, run) for arm, runs in arms.items() for run in runs]
    seeds_by_value: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for (arm, run), values in zip(members, values_by_run, strict=True):
        for value in dict.fromkeys(values):
            seeds_by_value[value][arm].append(run.settings["seed"])

    def format_label(arm: str, seeds: list[int]) -> str:
        return arm if len(seeds) == len(arms[arm]) else f"{arm} seed {'/'.join(map(str, seeds))}"

    return {value: list(starmap(format_label, seeds.items())) for value, seeds in seeds_by_value.items()}


def find_variant_differences(runs: Sequence[RunStatistics]) -> dict[str, list[str | None]]:
    """Return each run's value of the settings that differ between `runs`, and of the method "file" if that does."""
    hashes = {run: "+".join(sha[:8] for sha in run.metadata.method.values() if sha) for run in runs}
    return find_differing_values([get_effective_settings(run) | {"file": hashes[run]} for run in runs])


def split_into_variants(
    arm: str, runs: Sequence[RunStatistics], keys: Collection[str] | None = None
) -> dict[str, list[RunStatistics]]:
    """Group `runs` by the settings that differ, or by those in `keys`. Name each group after `arm` and its values."""
    differences = {key: values for key, values in find_variant_differences(runs).items() if keys is None or key in keys}
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[tuple(values[index] or UNSET for values in differences.values())].append(run)
    variants: dict[str, list[RunStatistics]] = {}
    for values, members in sorted(groups.items(), key=lambda group: list(map(_get_value_sort_key, group[0]))):
        suffix = ", ".join(f"{key}={truncate_text(value, 24)}" for key, value in zip(differences, values, strict=True))
        name = f"{arm} ({suffix})" if suffix else arm
        variants[f"{name} #{len(variants) + 1}" if name in variants else name] = members  # truncation can collide
    return variants


def _get_value_sort_key(value: str) -> tuple[bool, float, str]:
    """Order numbers by value, and before any other text."""
    is_number = bool(re.fullmatch(r"-?\d+(\.\d+)?(e[+-]\d+)?", value))
    return not is_number, float(value) if is_number else 0, value


def get_base_arm(variant_name: str) -> str:
    return variant_name.partition(" ")[0]


def _format_value(value: Any) -> str:
    if value is None:
        return UNSET
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
