"""Plot the best score against each swept setting."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ttme.analysis.comparison.cells import to_plain_line
from ttme.analysis.comparison.controls import UNSET, find_swept_settings, get_base_arm, get_effective_settings
from ttme.analysis.comparison.experiments import Experiment
from ttme.analysis.comparison.results import ArmScores, ExperimentResult
from ttme.analysis.report.charts import AXIS_COLOR, FOREGROUND_COLOR, Chart, add_legend, create_figure
from ttme.core.arms import can_affect_arm
from ttme.utils.text import truncate_text


def build_sweep_charts(
    experiment: Experiment, result: ExperimentResult, y_label: str, colors: dict[str, str]
) -> Iterator[Chart]:
    keys = [key for key in find_swept_settings(experiment.arms) if not key.startswith(("prompt.", "inherited"))]
    settings_by_arm = {name: get_effective_settings(runs[0]) for name, runs in experiment.arms.items()}
    for key in keys:
        lines: dict[str, dict[Any, ArmScores]] = defaultdict(dict)
        for name, scores in result.equal_candidates.arms.items():
            settings = settings_by_arm[name]
            other_keys = [other for other in keys if other != key and other in settings]
            qualifiers = [f"{other}={settings[other]}" for other in other_keys]
            value = settings.get(key, UNSET) if can_affect_arm(key, get_base_arm(name)) else ...
            points = lines[" ".join([get_base_arm(name), *qualifiers])]
            value = str(value) if isinstance(value, list | bool) else value  # a list is unhashable, and True equals 1
            (lines[name] if value in points else points)[value] = scores  # variants may differ in their file or prompts
        yield _plot_sweep(key, lines, y_label, colors)


def _plot_sweep(key: str, lines: dict[str, dict[Any, ArmScores]], y_label: str, colors: dict[str, str]) -> Chart:
    """Plot each of `lines` against the setting `key`. The value `...` marks an arm that the setting cannot affect."""
    figure, axes = create_figure(key, y_label)
    values = {value for points in lines.values() for value in points} - {...}
    is_numeric = all(type(value) in (int, float) for value in values)
    ordered = sorted(values) if is_numeric else sorted(values, key=str)
    handles: dict[str, Artist] = {}
    for index, (name, points) in enumerate(lines.items()):
        color = colors.get(name, f"C{index}")
        arms = {value: points[value] for value in (*ordered, ...) if value in points and points[value].mean is not None}
        run_scores = {value: [run.score for run in arm.runs if run.score is not None] for value, arm in arms.items()}
        if ... in arms:
            handles[f"{name} (unaffected)"] = axes.axhline(arms[...].mean or 0, ls="--", lw=1, color=color)
            axes.axhspan(min(run_scores[...]), max(run_scores[...]), alpha=0.12, lw=0, color=color)
            continue
        positions = list(map(ordered.index, arms))
        (handles[name],) = axes.plot(positions, [arm.mean or 0 for arm in arms.values()], marker="o", color=color)
        for position, scores in zip(positions, run_scores.values(), strict=True):
            axes.plot([position] * len(scores), scores, ".", alpha=0.45, color=color)
    axes.set_xticks(range(len(ordered)), [truncate_text(to_plain_line(str(value))[-20:], 20) for value in ordered])
    handles["Mean of seeds"] = Line2D([], [], color=FOREGROUND_COLOR, marker="o")
    handles["One seed"] = Line2D([], [], color=AXIS_COLOR, ls="", marker=".")
    caption = "Means at equal candidates, with a dot for each seed."
    if any(... in points for points in lines.values()):
        handles["Band: worst to best seed"] = Patch(color=AXIS_COLOR, alpha=0.25, lw=0)
        caption += " A dashed line is the mean of an arm that this setting cannot affect, in the range of its seeds."
    add_legend(figure, handles)
    return Chart(f"sweep-{key}", f"Best score against {key}", caption, figure)
