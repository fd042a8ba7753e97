"""The `ttme rerun` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ttme.cli import options
from ttme.cli.output import print_json, print_text
from ttme.exceptions import UsageError


def handle_rerun(
    run: options.Run,
    candidate: Annotated[str | None, Argument(help="Its id, such as 3-14. Default: the best.")] = None,
    holdout: Annotated[
        bool, Option("--holdout", help="Score the seed and each best on the task's holdout, and store the scores.")
    ] = False,
    as_json: options.Json = False,
    python: options.Python = None,
    assignment: options.Assignments = None,
    no_sandbox: options.NoSandbox = False,
) -> None:
    """Run a candidate again with its original inputs, and compare its score with the recorded one."""
    from ttme.config.resolution import parse_assignments
    from ttme.runner.rerun import rerun_candidate

    cli_layer = options.build_cli_layer(python=python, no_sandbox=no_sandbox)
    layers = [parse_assignments(assignment or []), cli_layer]
    if holdout and candidate:
        raise UsageError(f"--holdout scores the seed and each best, so leave out the candidate {candidate}.")
    if holdout:
        raise Exit(_print_holdout_scores(run, layers, as_json))
    result = rerun_candidate(run, candidate, layers)
    if as_json:
        print_json(result)
    else:
        print_text(f"Candidate {result.candidate}")
        print_text(f"Recorded  {result.recorded_error or repr(result.recorded)}")
        print_text(f"Now       {result.error or repr(result.score)}, in {result.seconds:.3g} s")
        print_text("They agree." if result.agrees else "They differ. The program or its score may depend on the clock.")
        if result.is_noisy:
            print_text("This task's score is noisy, so each of these is a single sample.")
        if (error := result.standard_error) is not None:
            print_text(f"Its mean on fresh seeds is {result.best_score:.10g}, standard error {error:.2g}.")
    raise Exit(int(not result.valid and not result.agrees))


def _print_holdout_scores(run_directory: Path, layers: list[Any], as_json: bool) -> int:
    """Return the exit code, which is 1 if the best candidate has no held-out score."""
    from ttme.runner.holdout import score_on_holdout
    from ttme.search.holdouts import format_holdout

    records = score_on_holdout(run_directory, layers)
    best_id = next(reversed(records))
    if as_json:
        fields = ("score", "standard_error", "metrics")
        holdouts = {
            key: {name: getattr(record, name) for name in fields} | {"error": record.error or None}
            for key, record in records.items()
        }
        print_json({"best": best_id, "holdout_score": records[best_id].score, "holdouts": holdouts})
    else:
        print_text("Held-out scores, from the seed to the best")
        for candidate_id, record in records.items():
            print_text(f"{candidate_id:<9} {format_holdout(record)}")
    return int(records[best_id].score is None)
