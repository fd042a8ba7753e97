"""The data types of a comparison. `ttme compare --json` prints them, and the other formats are derived from them."""

from dataclasses import dataclass

from ttme.analysis.cost.resource_usage import Cost
from ttme.analysis.statistics.pairs import PairComparison


@dataclass(frozen=True, kw_only=True)
class RunScore:
    """One run's result within a budget. `passes_*_at` is the first step, from 0, that improves on that score."""

    folder: str
    seed: int
    steps: int
    score: float | None
    holdout_score: float | None  # of the program that has `score`
    holdout_error: str | None  # why `holdout_score` is None, if the task has a holdout
    validity: float | None
    passes_baseline_at: int | None
    passes_papers_ttt_at: int | None


@dataclass(frozen=True, kw_only=True)
class ScoreStatistics:
    """The statistics of one arm's scores over its seeds."""

    seeds: int
    seeds_with_score: int
    best: float | None
    mean: float | None
    sd: float | None


@dataclass(frozen=True, kw_only=True)
class ArmScores(ScoreStatistics):
    """The results of one arm, with the statistics of its search scores."""

    holdout: ScoreStatistics | None  # its `best` is from the run with the best search score. None without a holdout
    validity: float | None
    runs: list[RunScore]


@dataclass(frozen=True, kw_only=True)
class EqualBudgetResult:
    """The comparison of all runs, each truncated to the cost of the cheapest one."""

    unit: str
    budget: float
    arms: dict[str, ArmScores]
    pairs: list[PairComparison]
    holdout_pairs: list[PairComparison]

    @property
    def holdout_arms(self) -> dict[str, ScoreStatistics]:
        """The held-out statistics of each arm. Empty if the task has no holdout."""
        return {name: arm.holdout for name, arm in self.arms.items() if arm.holdout}


@dataclass(frozen=True, kw_only=True)
class ArmCombinationRates:
    """How often an arm's parents combined ideas."""

    model_labelled_by: list[str]
    seeds: int
    share: float | None
    share_with_gain: float | None
    selections: int
    undecided: int
    programs: int
    unlabelled: int


@dataclass(frozen=True)
class PaperResults:
    """The paper's results, by arm and then by metric."""

    candidates: int
    arms: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Confounder:
    """A variable other than the arm that differs between runs, with the runs that have each value."""

    what: str
    values: dict[str, list[str]]


@dataclass(frozen=True, kw_only=True)
class ExperimentResult:
    """The comparison of the arms of one task, framework and model."""

    framework: str
    model: str
    task: str
    maximize: bool
    baseline: str
    equal_candidates: EqualBudgetResult
    equal_compute: EqualBudgetResult | None
    cost: dict[str, dict[str, Cost]]  # the mean over runs, by arm and then by operation or "total"
    seconds: dict[str, float]  # the mean elapsed time by arm, measured as in `ttme show`
    unfinished: bool  # whether any run is unfinished
    cache_assumed: bool
    idea_combination: dict[str, ArmCombinationRates]
    paper: PaperResults | None
    uncontrolled: list[Confounder]
    left_to_server: list[str]  # the factors that a chat server decided in every run
    warnings: list[str]


@dataclass(frozen=True)
class Comparison:
    """The results of all experiments, and a message for each excluded run."""

    experiments: list[ExperimentResult]
    left_out: list[str]
