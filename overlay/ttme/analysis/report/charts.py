"""The style that all charts share, and their rendering to image files."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ttme.analysis.comparison.cells import to_plain_line

MAX_LABEL_CHARS = 52  # for each line of a legend
LEGEND_WIDTH_CHARS = 70
HANDLE_WIDTH_CHARS = 7
MAX_PLOTTED_VALUE = 1e300  # Matplotlib overflows on values near the largest float
FOREGROUND_COLOR = "#1f2933"
AXIS_COLOR = "#7b8794"
STYLE = {
    "text.parse_math": False,  # a name may contain dollar signs
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": AXIS_COLOR,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf0",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "svg.hashsalt": "ttme",
}


@dataclass(frozen=True)
class Chart:
    """A figure with its title and caption. `name` is used in file names."""

    name: str
    title: str
    caption: str
    figure: Figure

    def render_image(self, file_format: str) -> bytes:
        file = io.BytesIO()
        # The creator tag excludes the file from task data, if it is saved in a task directory.
        metadata = {"Date": None} if file_format == "svg" else {"Creator": "TTME report"}
        self.figure.savefig(file, format=file_format, dpi=200, metadata=metadata)
        return file.getvalue()


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply STYLE in place of the user's matplotlibrc. Charts must be both drawn and rendered in this context."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_figure(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5, 3.3), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def format_label(name: str, width: int = MAX_LABEL_CHARS) -> str:
    """Wrap `name` at `width`. It is not truncated, because variants of an arm differ only at the end of their names."""
    return textwrap.fill(to_plain_line(name).replace("memory.", "").replace("method.", ""), width, max_lines=8)


def add_legend(figure: Figure, handles_by_label: Mapping[str, Artist]) -> None:
    """Add a legend above the axes, and make `figure` taller by its height. An exported figure has no caption."""
    labels = list(map(format_label, handles_by_label))
    column_count = max(LEGEND_WIDTH_CHARS // (max(map(len, labels)) + HANDLE_WIDTH_CHARS), 1)
    legend = figure.legend(
        handles_by_label.values(), labels, loc="outside upper center", ncols=column_count, columnspacing=1.2
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
