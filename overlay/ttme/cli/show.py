"""The `ttme show` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ttme.cli.output import print_json, print_text
from ttme.cli.probe import print_probe_results
from ttme.exceptions import UsageError


def handle_show(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory, finished or not.")],
    candidate: Annotated[str | None, Argument(help="The id of one candidate, such as 3-14, or best.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
) -> None:
    """Show a run's progress, best result, failures and memories, or the details of one candidate."""
    from ttme.analysis.candidate import format_candidate_details, load_candidate_details
    from ttme.analysis.summary import summarize_run
    from ttme.analysis.summary_text import format_summary
    from ttme.store import open_store

    with open_store(run.expanduser()) as store:
        if candidate:
            best_id = store.steps.get_best_after(store.steps.finished_count - 1).id
            if candidate == "best" and (not best_id or best_id.startswith("seed")):
                raise UsageError(f"No candidate of {run} has beaten the seed.")
            details = load_candidate_details(store, best_id if best_id and candidate == "best" else candidate)
            print_json(details) if as_json else print_text(format_candidate_details(details))
        elif store.metadata.probe:
            print_probe_results(store.directory, as_json)
        else:
            summary = summarize_run(store)
            print_json(summary) if as_json else print_text(format_summary(summary))
