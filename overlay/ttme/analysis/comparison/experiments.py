"""Group runs into experiments, arms and seeds, so that only comparable runs are pooled."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ttme.analysis.comparison.controls import split_into_variants
from ttme.analysis.comparison.run_statistics import RunStatistics
from ttme.analysis.discovery import find_runs
from ttme.analysis.holdouts import NOT_EVALUATED
from ttme.core.arms import get_arm_sort_key
from ttme.store import HoldoutRecord
from ttme.store.metadata import TaskRecord


@dataclass(frozen=True)
class Experiment:
    """The runs of one task, initial solution, framework and model. An arm has one run for each seed."""

    framework: str
    model: str
    task: TaskRecord
    arms: dict[str, list[RunStatistics]]

    @property
    def runs(self) -> list[RunStatistics]:
        return [run for runs in self.arms.values() for run in runs]

    @property
    def task_name(self) -> str:
        kind = "folder" if self.task.is_folder else "file"
        qualifiers = [f"{kind} {self.task.hash}"] if self.task.hash else []
        if self.initial_solution_digest:
            qualifiers.append(f"started from {self.initial_solution_digest}")
        return self.task.name + (f" ({', '.join(qualifiers)})" if qualifiers else "")

    @property
    def initial_solution_digest(self) -> str:
        return self.runs[0].initial_solution_digest

    @property
    def compute_unit(self) -> str | None:
        """FLOPs if known, else tokens. None if FLOPs are unknown and a run trains, since training tokens cost more."""
        if all(run.usage.has_flops for run in self.runs):
            return "FLOPs"
        return None if any("train" in run.usage.rows_by_operation for run in self.runs) else "tokens"

    @property
    def has_holdout(self) -> bool:
        return any(run.holdouts for run in self.runs)

    def get_holdout(self, run: RunStatistics, step_count: int) -> HoldoutRecord:
        """Return the held-out evaluation of the best by search score in the first `step_count` steps of `run`."""
        if len({other.metadata.holdout for other in self.runs if other.holdouts}) > 1:
            return HoldoutRecord(None, "not comparable, because the runs were scored on different holdouts")
        return run.holdouts[step_count - 1] if run.holdouts and step_count else NOT_EVALUATED


def load_experiments(paths: Sequence[Path]) -> tuple[list[Experiment], list[str]]:
    """Return the experiments of the runs at `paths`, and a message for each excluded run."""
    groups: dict[tuple[str, ...], dict[str, list[RunStatistics]]] = defaultdict(lambda: defaultdict(list))
    exclusions: list[str] = []
    for run in map(RunStatistics.from_directory, find_runs(paths)):
        settings, task = run.settings, run.task
        if run.metadata.probe:
            continue
        if run.step_count:
            key = (settings["framework"], settings["model"], task.name, task.hash, run.initial_solution_digest)
            groups[key][settings["arm"]].append(run)
        else:
            exclusions.append(f"{run.directory} is excluded: it has not finished a step.")
    experiments = []
    for (framework, model, *_), by_arm in sorted(groups.items()):
        arms = {
            name: _deduplicate_seeds(runs, exclusions)
            for arm in sorted(by_arm, key=get_arm_sort_key)
            for name, runs in split_into_variants(arm, by_arm[arm]).items()
        }
        experiments.append(Experiment(framework, model, next(iter(arms.values()))[0].task, arms))
    return experiments, exclusions


def _deduplicate_seeds(runs: list[RunStatistics], exclusions: list[str]) -> list[RunStatistics]:
    """Return the longest run of each seed, and add the others to `exclusions`. Choosing by score would bias the arm."""
    run_by_seed: dict[int, RunStatistics] = {}
    for run in sorted(runs, key=lambda run: (-run.step_count, run.directory)):
        if (longest := run_by_seed.setdefault(run.settings["seed"], run)) is not run:
            exclusions.append(f"{run.directory} is excluded: it repeats the arm and seed of {longest.directory}.")
    return [run_by_seed[seed] for seed in sorted(run_by_seed)]
