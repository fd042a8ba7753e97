"""Write the report as one self-contained HTML file, and optionally its charts as image files."""

import hashlib
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ttme.analysis.comparison.arm_comparison import compare_experiments
from ttme.analysis.comparison.cells import Table, choose_score_format, format_number, list_table_arms
from ttme.analysis.comparison.conclusions import format_conclusion
from ttme.analysis.comparison.experiments import Experiment, load_experiments
from ttme.analysis.comparison.run_statistics import RunStatistics
from ttme.analysis.comparison.tables import build_experiment_section, build_main_tables, build_overview
from ttme.analysis.discovery import find_probes
from ttme.analysis.effects import EFFECT_COLUMNS, EFFECTS_NOTE, format_effect_cells
from ttme.analysis.holdouts import format_holdout, load_holdout
from ttme.analysis.probe.findings import ProbeResult, analyze_probe
from ttme.analysis.probe.tables import build_probe_section
from ttme.analysis.report import histories
from ttme.analysis.report.charts import MAX_PLOTTED_VALUE, Chart, use_chart_style
from ttme.analysis.report.construction_charts import plot_construction
from ttme.analysis.report.markdown import render_markdown
from ttme.analysis.report.search_charts import build_search_charts
from ttme.analysis.report.terms import build_definitions
from ttme.analysis.summary import TrainingSummary, summarize_run
from ttme.analysis.summary_text import UPDATE_COLUMNS, format_training_summary, format_update_cells
from ttme.core.arms import ADAPTIVE_ARM, ARMS
from ttme.exceptions import TtmeError, UsageError
from ttme.store import open_store
from ttme.store.events import format_event_counts
from ttme.utils.files import write_atomically
from ttme.utils.text import escape_control_chars, format_count
from ttme.utils.units import format_duration, format_quantity

MAX_UPDATE_ROWS = 100
MAX_DETAIL_BYTES = 7_500_000  # the total for the detail sections of all runs
MAX_FAILURE_GROUPS = 8


class DetailLevel(NamedTuple):
    """The limits on the content of a run's detail section."""

    max_changes: int  # improvements and notes, divided among the strategies
    max_details: int  # candidates of each kind that are shown with their prompt and reply
    max_chars: int  # for each text or diff
    max_items: int  # guidelines, strategies or ancestors


MAX_TEXT_CHARS = 200_000
DETAIL_LEVELS = (  # in descending order of size: changes are omitted before any text is truncated
    *(DetailLevel(changes, 100, MAX_TEXT_CHARS, 1000) for changes in (4000, 1000)),
    *(DetailLevel(changes, 8, MAX_TEXT_CHARS, 1000) for changes in (1000, 700, 500, 350, 250, 180, 120, 80)),
    *(DetailLevel(changes, 3, MAX_TEXT_CHARS, 300) for changes in (80, 50, 30, 15)),
    *(DetailLevel(10, 1, chars, 100) for chars in (MAX_TEXT_CHARS, 8000, 4000, 2000)),
    DetailLevel(10, 1, 1000, 60),
    DetailLevel(5, 1, 400, 30),
    DetailLevel(5, 0, 200, 10),
)


def write_report(paths: Sequence[Path], output_path: Path, figure_directory: Path | None, baseline: str | None) -> None:
    if output_path.is_dir() or output_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {output_path}: name a file that ends in .html.")
    experiments, exclusions = load_experiments(paths)
    for run in (run for experiment in experiments for run in experiment.runs):
        if (abs(run.best_scores) > MAX_PLOTTED_VALUE).any():
            raise TtmeError(
                f"{run.directory} has a best score beyond {MAX_PLOTTED_VALUE:g} in magnitude, which cannot be plotted. "
                "Exclude that run, or use `ttme show` and `ttme compare`."
            )
    comparison = compare_experiments(experiments, exclusions, baseline)
    environment = _create_environment()
    html_by_run = _render_runs(environment, experiments)
    contexts = []
    for index, (experiment, result) in enumerate(zip(experiments, comparison.experiments, strict=True), 1):
        with use_chart_style():
            charts = [*build_search_charts(experiment, result), *_plot_best_construction(experiment)]
            images = [(chart, b64encode(chart.render_image("svg")).decode()) for chart in charts]
            if figure_directory:
                _save_charts(charts, figure_directory, f"{index}-{experiment.framework}-{experiment.task.name}")
        runs = [html_by_run[run] for run in experiment.runs]
        contexts.append((result, format_conclusion(result), build_experiment_section(result), images, runs))
    probes = [(probe, build_probe_section(probe)) for probe in map(_load_probe_result, find_probes(paths))]
    script = Path(__file__).with_name("templates").joinpath("report.js").read_text()
    page = environment.get_template("report.html.jinja").render(
        overview=build_overview(comparison),
        experiments=contexts,
        probes=probes,
        definitions=build_definitions(list_table_arms(comparison.experiments)),
        build_main_tables=build_main_tables,
        script=Markup(script),
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),  # no other script may run
    )
    _write_file(output_path, page.encode())


def _load_probe_result(probe_directory: Path) -> ProbeResult:
    with open_store(probe_directory) as store:
        return analyze_probe(store)


def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ttme.analysis.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_sanitize_value,
    )
    environment.filters["format_number"] = format_number
    environment.filters["format_duration"] = format_duration
    environment.filters["format_quantity"] = format_quantity
    environment.filters["format_event_counts"] = format_event_counts
    environment.filters["format_holdout"] = format_holdout
    environment.filters["format_count"] = format_count
    environment.filters["render_markdown"] = render_markdown
    return environment


def _sanitize_value(value: Any) -> Any:
    return escape_control_chars(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _plot_best_construction(experiment: Experiment) -> Iterator[Chart]:
    scored = [(run.best_scores[-1], run) for run in experiment.runs if run.get_best_score(run.step_count) is not None]
    if not scored:
        return
    score, run = (max if experiment.task.maximize else min)(scored, key=lambda pair: pair[0])
    with open_store(run.directory) as store:
        digests = store.steps.get_best_digests(store.steps.get_best_after(run.step_count - 1))
        construction = store.blobs.get_data(digests.construction) if digests and digests.construction else []
    source = f"From {run.settings['arm']}, seed {run.settings['seed']}, with the score {score:.10g}."
    yield from plot_construction(experiment.task, construction, source)


def _render_runs(environment: Environment, experiments: list[Experiment]) -> dict[RunStatistics, Markup]:
    """Render each run's detail section, the smallest first, so that larger runs get the unused bytes."""
    entries = []
    for experiment in experiments:
        score_format = choose_score_format([run.get_best_score(run.step_count) for run in experiment.runs])
        entries += [(arm, run, score_format) for arm, runs in experiment.arms.items() for run in runs]
    entries.sort(key=lambda entry: (len(entry[1].usage.rows_by_operation), entry[1].candidate_counts.sum()))
    remaining_bytes = MAX_DETAIL_BYTES
    html_by_run = {}
    anchors = _build_run_anchors(experiments)
    for index, (arm, run, score_format) in enumerate(entries):
        labels = {"arm": arm, "score_format": score_format, "anchor": anchors[run]}
        html_by_run[run] = _render_run(environment, run, labels, remaining_bytes // (len(entries) - index))
        remaining_bytes -= len(html_by_run[run].encode())
    return html_by_run


def _build_run_anchors(experiments: list[Experiment]) -> dict[RunStatistics, str]:
    """Return a unique element id for each run, made of its task, arm and seed so that it outlasts added runs."""
    anchors = {}
    counts: Counter[str] = Counter()
    for experiment in experiments:
        for arm, run in ((arm, run) for arm, runs in experiment.arms.items() for run in runs):
            name = re.sub(r"[^A-Za-z0-9.]+", "-", f"run {experiment.task.name} {arm} {run.settings['seed']}")
            counts[name] += 1
            anchors[run] = name if counts[name] == 1 else f"{name}_{counts[name]}"
    return anchors


def _render_run(environment: Environment, run: RunStatistics, labels: dict[str, str], max_bytes: int) -> Markup:
    """Render `run` at the first detail level that fits `max_bytes`, else the last. The template marks omissions."""
    template = environment.get_template("run.html.jinja")
    with open_store(run.directory) as store:
        ancestry = histories.load_ancestry(store)
        summary = summarize_run(store)
        failures = summary.failures[:MAX_FAILURE_GROUPS]
        context: dict[str, Any] = {
            **labels,
            "is_randomized": summary.arm == ADAPTIVE_ARM,
            "is_method_file": summary.arm not in ARMS,
            "effect_table": Table(
                "Effects", list(EFFECT_COLUMNS), list(map(format_effect_cells, summary.effects)), [EFFECTS_NOTE]
            ),
            "summary": summary,
            "update_table": _build_update_table(summary.training) if summary.training else None,
            "is_unfinished": run.is_unfinished,
            "failure_examples": [histories.CandidateChange.from_id(store, group.candidate) for group in failures],
            "seed_program": histories.load_seed_program(store, ancestry),
            "guidelines": histories.load_guideline_histories(store),
            "strategies": histories.load_strategy_histories(store),
            "improvement_counts": histories.count_improvements(store),
            "ancestry": ancestry,
            "best_holdout": summary.seed_holdout and load_holdout(store, summary.best.candidate),
            "holdouts": {name: load_holdout(store, name) for name in store.holdouts.list_holdouts()},
            "best_program": store.blobs.get_text(ancestry[-1].candidate.code) if ancestry else "",
        }
        for level in DETAIL_LEVELS:
            if _is_within_limit(template.generate(context, level=level), max_bytes):
                break
        return Markup(template.render(context, level=level))


def _build_update_table(training: TrainingSummary) -> Table:
    stride = len(training.updates) // MAX_UPDATE_ROWS + 1
    notes = [
        "The loss is summed over tokens. KL is against the base model, and the gap is between the sampler's and the"
        " trainer's log-probabilities; both are in nats per token."
        + f" One update in {stride} is shown."
        * (stride > 1)
    ]
    rows = [format_update_cells(update) for update in training.updates[::stride]]
    return Table(format_training_summary(training), list(UPDATE_COLUMNS), rows, notes)


def _is_within_limit(chunks: Iterator[str], max_bytes: int) -> bool:
    """Return whether `chunks` fit in `max_bytes`. Stop at the first excess, so that later diffs are not computed."""
    return all(size <= max_bytes for size in accumulate(len(chunk.encode()) for chunk in chunks))


def _save_charts(charts: list[Chart], directory: Path, prefix: str) -> None:
    stem = re.sub(r"[^\w-]+", "_", prefix)[:60]
    for chart in charts:
        for file_format in ("pdf", "png"):
            _write_file(directory / f"{stem}-{chart.name}.{file_format}", chart.render_image(file_format))


def _write_file(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
