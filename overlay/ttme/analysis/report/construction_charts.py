"""Plot a construction with its autoconvolution or overlap, or as a matrix, as in the paper's Figure 6."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.patches import Patch
from scipy.fft import irfft, rfft

from ttme.analysis.cost.flops import FloatArray
from ttme.analysis.report.charts import MAX_PLOTTED_VALUE, Chart, add_legend, create_figure
from ttme.store.metadata import TaskRecord

BIN_COUNT = 600  # a curve with over 3 times as many points is drawn as the range of values in each bin
PLOT_COLOR = "#0072b2"


def plot_construction(task: TaskRecord, construction: Any, caption_prefix: str) -> Iterator[Chart]:
    """Yield the charts of `construction`, or none unless it is a vector or matrix of plottable numbers."""
    try:
        values = np.array(construction, float)
    except (TypeError, ValueError, OverflowError):
        return
    if not values.size or not (np.abs(values) <= MAX_PLOTTED_VALUE).all() or values.ndim not in (1, 2):
        return
    name = None if task.sha256 else task.name
    count = len(values)
    if values.ndim == 2:
        yield _plot_matrix(values, name == "hadamard", caption_prefix)
    elif name in ("ac1", "ac2", "ac3") and values.any():
        values /= np.abs(values).max()
        density = values / (values.sum() or 1) * 2 * count
        caption = f"{caption_prefix} {count:,} steps, scaled so that the integral is 1."
        yield _plot_curve("construction", "Best construction", caption, ("x", "f(x)"), (-0.25, 0.25), density)
        convolution = _compute_convolution(density, density) / (2 * count)
        caption = f"Its largest absolute value is {np.abs(convolution).max():.7g}."
        yield _plot_curve("convolution", "Its autoconvolution", caption, ("t", "(f * f)(t)"), (-0.5, 0.5), convolution)
    elif name == "erdos":
        caption = f"{caption_prefix} {count:,} steps."
        yield _plot_curve("construction", "Best construction", caption, ("x", "h(x)"), (-1, 1), values)
        overlap = _compute_convolution(values[::-1], 1 - values) * 2 / count  # Eq. 15
        caption = f"Of h with 1 - h, shifted by t. Its largest value is {overlap.max():.7g}."
        yield _plot_curve("overlap", "Its overlap", caption, ("t", "Overlap"), (-2, 2), overlap)
    else:
        caption = f"{caption_prefix} {count:,} numbers."
        yield _plot_curve("construction", "Best construction", caption, ("Position", "Value"), (0, count), values)


def _compute_convolution(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the linear convolution of `first` and `second`, padded with a zero at each end."""
    size = 2 * len(first)
    return np.r_[0, irfft(rfft(first, size) * rfft(second, size))[:-1], 0]


def _plot_curve(
    name: str, title: str, caption: str, axis_labels: tuple[str, str], x_range: tuple[float, float], values: FloatArray
) -> Chart:
    figure, axes = create_figure(*axis_labels)
    if len(values) > 3 * BIN_COUNT:
        starts = np.linspace(0, len(values), BIN_COUNT, endpoint=False).astype(int)
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        band = axes.fill_between(np.linspace(*x_range, BIN_COUNT), low, high, color=PLOT_COLOR, lw=0.8)
        add_legend(figure, {f"Range within each of {BIN_COUNT} columns": band})
        caption += f" Drawn as the range within each of {BIN_COUNT} columns."
    elif name == "construction":
        axes.stairs(values, np.linspace(*x_range, len(values) + 1), color=PLOT_COLOR)
    else:
        axes.plot(np.linspace(*x_range, len(values)), values, color=PLOT_COLOR, lw=1.1)
    axes.locator_params(axis="x", nbins=5)
    return Chart(name, title, caption, figure)


def _plot_matrix(values: FloatArray, is_sign_matrix: bool, caption_prefix: str) -> Chart:
    rows, columns = values.shape
    if columns == 2 and rows <= 3 * BIN_COUNT:
        figure, axes = create_figure("First column", "Second column")
        axes.plot(*values.T, "o", color=PLOT_COLOR, ms=4)
        axes.set_aspect("equal", "datalim")
    else:
        figure, axes = create_figure("Column", "Row")
        image = axes.imshow(values, cmap="Blues", aspect="equal" if rows == columns else "auto")
        axes.grid(visible=False)
        if is_sign_matrix:
            colors = {"+1": colormaps["Blues"](1.0), "-1": colormaps["Blues"](0.0)}
            add_legend(figure, {sign: Patch(facecolor=color, edgecolor=PLOT_COLOR) for sign, color in colors.items()})
        else:
            figure.colorbar(image)
    caption = f"{caption_prefix} {rows:,} by {columns:,}."
    if is_sign_matrix:
        caption += " Dark is +1, and light is -1."
    return Chart("construction", "Best construction", caption, figure)
