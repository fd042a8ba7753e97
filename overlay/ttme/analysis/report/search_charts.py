"""Plot scores, validity and idea combination for an experiment, as in the paper's Figures 1, 3, 4 and 5."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ttme.analysis.comparison.cells import get_paper_metric
from ttme.analysis.comparison.experiments import Experiment
from ttme.analysis.comparison.results import ArmCombinationRates, ExperimentResult
from ttme.analysis.comparison.run_statistics import RunStatistics
from ttme.analysis.cost.flops import FloatArray
from ttme.analysis.report.charts import AXIS_COLOR, FOREGROUND_COLOR, Chart, add_legend, create_figure, format_label
from ttme.analysis.report.sweep_charts import build_sweep_charts
from ttme.utils import units

# The Okabe-Ito palette, which is distinguishable with colour blindness. Other arms and variants use FALLBACK_COLORS.
ARM_COLORS = {
    "none": "#7b8794",
    "ttt": "#0072b2",
    "guidelines": "#009e73",
    "strategies": "#cc79a7",
    "ttme": "#d55e00",
    "ttt+ttme": "#e69f00",
}
FALLBACK_COLORS = ("#332288", "#882255", "#44aa99", "#999933", "#56b4e9", "#663300", "#aa4499", "#117733", "#000000")
MIN_ZOOM_STEPS = 12
TOKEN_SCALES = ("", "thousand ", "million ", "billion ", "trillion ")


def build_search_charts(experiment: Experiment, result: ExperimentResult) -> Iterator[Chart]:
    fallback_colors = cycle(FALLBACK_COLORS)
    colors = {arm: ARM_COLORS.get(arm) or next(fallback_colors) for arm in experiment.arms}
    if any(run.get_best_score(run.step_count) is not None for run in experiment.runs):
        yield _plot_score_by_step(experiment, result, colors)
        if experiment.compute_unit:
            yield _plot_score_by_compute(experiment, experiment.compute_unit, colors)
        yield from build_sweep_charts(experiment, result, _get_score_label(experiment), ARM_COLORS)
    yield _plot_validity(experiment, result, colors)
    if result.idea_combination:
        yield _plot_combination_rates(result.idea_combination, colors)


def _get_score_label(experiment: Experiment) -> str:
    return f"Best score ({'higher' if experiment.task.maximize else 'lower'} is better)"


def _build_arm_handles(colors: dict[str, str]) -> dict[str, Artist]:
    return {arm: Line2D([], [], color=color) for arm, color in colors.items()}


def _plot_score_by_step(experiment: Experiment, result: ExperimentResult, colors: dict[str, str]) -> Chart:
    figure, axes = create_figure("Step", _get_score_label(experiment))
    has_dots = [_draw_score_band(axes, runs, colors[arm]) for arm, runs in experiment.arms.items()]
    handles = _build_arm_handles(colors)
    caption = "One seed for each arm."
    if len(experiment.runs) > len(experiment.arms):
        caption = "Each arm's mean over seeds, in a band from its worst seed to its best."
        handles["Line: mean of seeds"] = Line2D([], [], color=FOREGROUND_COLOR)
        handles["Band: worst to best seed"] = Patch(color=AXIS_COLOR, alpha=0.25, lw=0)
    if any(has_dots):
        caption += " Dots are single seeds, at steps where another has no score."
        handles["Dot: one seed"] = Line2D([], [], color=AXIS_COLOR, ls="", marker=".")
    if result.unfinished:
        caption += " Some runs are unfinished."
    caption += _zoom_y_axis(axes, [run.best_scores for run in experiment.runs])
    low, high = axes.get_ylim()
    baseline = result.baseline
    baseline_mean = result.equal_candidates.arms[baseline].mean if len(experiment.arms) > 1 else None
    if baseline_mean is not None and low <= baseline_mean <= high:
        label = f"{baseline}'s {'mean so far' if result.unfinished else 'final mean'}"
        handles[label] = axes.axhline(baseline_mean, color=colors[baseline], ls="--", lw=1)
        caption += f" The dashed line is {label}."
    paper_score = get_paper_metric(result, "ttt", "score")
    if result.paper and paper_score is not None and low <= paper_score <= high:
        label = "Paper's ttt, full-size run"
        handles[label] = axes.axhline(paper_score, color=FOREGROUND_COLOR, ls="-.", lw=1)
        caption += f" The dash-dot line is the paper's score for ttt, after {result.paper.candidates:,} candidates."
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(figure, handles)
    return Chart("score-by-step", "Best score by step", caption, figure)


def _draw_score_band(axes: Axes, runs: list[RunStatistics], color: str) -> bool:
    """Draw the mean and range of `runs`, or dots at steps where one has no score. Return whether there are dots."""
    steps = np.arange(max(run.step_count for run in runs))
    scores = np.array([np.r_[run.best_scores, np.full(len(steps) - run.step_count, np.nan)] for run in runs])
    mean = scores.mean(axis=0)
    marker = "o" if len(steps) < MIN_ZOOM_STEPS else ""
    axes.plot(steps, mean, color=color, marker=marker, ms=4)
    axes.fill_between(steps, scores.min(axis=0), scores.max(axis=0), color=color, alpha=0.15, lw=0)
    unaveraged = np.where(np.isnan(mean), scores, np.nan)
    axes.plot(steps, unaveraged.T, ".", color=color, ms=3)
    return not np.isnan(unaveraged).all()


def _plot_score_by_compute(experiment: Experiment, unit: str, colors: dict[str, str]) -> Chart:
    max_cost = max(1, *(run.get_cumulative_cost(unit)[-1] for run in experiment.runs))
    power = 3 * min(int(np.log10(max_cost) / 3), 7 if unit == "FLOPs" else 4)
    name = units.format_flops(10.0**power)[2:] if unit == "FLOPs" else f"{TOKEN_SCALES[power // 3]}uncached tokens"
    figure, axes = create_figure(f"Compute ({name})", _get_score_label(experiment))
    for arm, runs in experiment.arms.items():
        for run in runs:
            costs = run.get_cumulative_cost(unit) / 10.0**power
            (line,) = axes.step(costs, run.best_scores, where="post", lw=1.1, color=colors[arm])
            line.set(marker="o", markevery=[run.step_count - 1], markersize=5)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    end_handle = Line2D([], [], color=FOREGROUND_COLOR, lw=1.1, marker="o", ms=5)
    add_legend(figure, _build_arm_handles(colors) | {"One run, to its last step": end_handle})
    caption = "One line for each run, to its last finished step. Compute covers generation, memory calls and training."
    caption += _zoom_y_axis(axes, [run.best_scores for run in experiment.runs])
    return Chart("score-by-compute", "Best score against compute", caption, figure)


def _zoom_y_axis(axes: Axes, curves: list[FloatArray]) -> str:
    """Fit the y axis to the late steps, as early gains far exceed the gaps between arms. Return a caption suffix."""
    late_scores = np.concatenate([curve[len(curve) // 4 :] for curve in curves])
    low, high = np.nanmin(late_scores), np.nanmax(late_scores)
    if min(map(len, curves)) < MIN_ZOOM_STEPS or low == high:
        return ""
    axes.set_ylim(low - (high - low) * 0.06, high + (high - low) * 0.06)
    return " The axis is fitted to the last three quarters of the steps."


def _create_bar_figure(y_label: str, colors: dict[str, str]) -> tuple[Figure, Axes]:
    figure, axes = create_figure("", y_label)
    rotation, alignment = (25, "right") if sum(map(len, colors)) > 30 else (0, "center")
    axes.set_xticks(range(len(colors)), [format_label(arm, 30) for arm in colors], rotation=rotation, ha=alignment)
    axes.set_xlim(-0.7, len(colors) - 0.3)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=False, axis="x")
    return figure, axes


def _plot_validity(experiment: Experiment, result: ExperimentResult, colors: dict[str, str]) -> Chart:
    figure, axes = _create_bar_figure("Valid candidates", colors)
    score_axes = axes.twinx()
    for index, (name, arm) in enumerate(result.equal_candidates.arms.items()):
        axes.bar(index, arm.validity or 0, 0.6, color=colors[name], alpha=0.55)
        scores = np.array([run.score for run in arm.runs], float)
        score_axes.plot(np.full(len(scores), index), scores, "D", color=FOREGROUND_COLOR, ms=5, mec="white", mew=0.6)
    axes.set_ylim(0, 1)
    score_axes.set_ylabel(_get_score_label(experiment))
    score_axes.grid(visible=False)
    score_axes.spines["right"].set_visible(True)
    score_axes.yaxis.set_inverted(not experiment.task.maximize)
    seed_handle = Line2D([], [], color=FOREGROUND_COLOR, ls="", marker="D", ms=5)
    add_legend(
        figure, {"Valid candidates (left)": Patch(color=AXIS_COLOR, alpha=0.55), "A seed's best (right)": seed_handle}
    )
    caption = "Bars: the share of valid candidates. Diamonds: each seed's best score, with better ones higher."
    return Chart("validity", "Validity and best score", caption, figure)


def _plot_combination_rates(arms: dict[str, ArmCombinationRates], colors: dict[str, str]) -> Chart:
    figure, axes = _create_bar_figure("Parent selections (model-labelled)", {arm: colors[arm] for arm in arms})
    for index, (name, arm) in enumerate(arms.items()):
        for share, offset, alpha in ((arm.share, -0.18, 0.45), (arm.share_with_gain, 0.18, 1)):
            if share is not None:
                bar = axes.bar(index + offset, share, 0.34, color=colors[name], alpha=alpha)
                axes.bar_label(bar, fmt="{:.1%}", fontsize=8)
    axes.set_ylim(0, max(axes.get_ylim()[1] * 1.05, 0.05))
    add_legend(figure, {"Combination": Patch(color=AXIS_COLOR, alpha=0.45), "With gain": Patch(color=AXIS_COLOR)})
    caption = "Light: selections of a combination. Dark: those that also beat their own parent by over 1e-5."
    return Chart("idea-combination", "Idea combination (model-labelled)", caption, figure)
