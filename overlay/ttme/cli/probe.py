"""The `ttme probe` command."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ttme.cli import options
from ttme.cli.output import print_json, print_text


def handle_probe(
    run: Annotated[Path, Argument(help="A run directory, finished or not.")],
    parents: Annotated[int, Option(min=1, max=1000, help="Parents to sample, at most.")] = 128,
    candidates: Annotated[int, Option(min=1, max=200, help="Candidates for each parent in each condition.")] = 8,
    primary_only: Annotated[bool, Option("--primary-only", help="Sample only the full method and none.")] = False,
    memory_from: Annotated[str | None, Option(metavar="RUN_OR_FILE", help="Use this memory, not the run's.")] = None,
    arm: Annotated[str | None, Option(metavar="FILE.py", help="Use this method, not the run's.")] = None,
    model: Annotated[str | None, Option(metavar="ID", help="The model. Default: the run's.")] = None,
    endpoint: options.Endpoint = None,
    api: options.Api = None,
    seed: Annotated[int, Option(min=0, help="Seeds the choice of parents, and the sampling.")] = 0,
    out: Annotated[Path | None, Option(metavar="DIR", help="The probe's directory. Default: beside the run.")] = None,
    assignment: options.Assignments = None,
    python: options.Python = None,
    ray: options.Ray = None,
    no_sandbox: options.NoSandbox = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Measure whether the memory helps: sample new candidates for a run's parents, with and without it."""
    from ttme.cli.interrupts import exit_process, handle_interrupts

    store_paths: list[Path] = []
    with handle_interrupts(lambda: any(path.exists() for path in store_paths)):
        from ttme.config.resolution import parse_assignments
        from ttme.runner.probe.design import ProbeOptions
        from ttme.runner.probe.launch import prepare_probe, run_probe
        from ttme.store import STORE_FILE, Store

        probe_options = ProbeOptions(
            parents=parents,
            candidates=candidates,
            primary_only=primary_only,
            seed=seed,
            arm=arm and str(Path(arm).expanduser().resolve()),
            memory_from=memory_from and str(Path(memory_from).expanduser().resolve()),
        )
        cli_layer = options.build_cli_layer(
            model=model, endpoint=endpoint, api=api, python=python, ray=ray, no_sandbox=no_sandbox
        )
        with closing(Store.from_directory(run)) as store:
            probe = prepare_probe(store, probe_options, [parse_assignments(assignment or []), cli_layer], out)
            if dry_run:
                from ttme.cli.dry_run_output import print_dry_run_report
                from ttme.runner.dry_run import plan_probe

                print_dry_run_report(plan_probe(probe), as_json)
                return
            store_paths.append(probe.directory / STORE_FILE)
            if not probe.is_finished:
                run_probe(probe)
        print_probe_results(probe.directory, as_json)
    exit_process(0)


def print_probe_results(probe_directory: Path, as_json: bool) -> None:
    from ttme.analysis.comparison.formats import render_sections
    from ttme.analysis.probe.findings import analyze_probe
    from ttme.analysis.probe.tables import build_probe_section
    from ttme.store import open_store

    with open_store(probe_directory) as store:
        findings = analyze_probe(store)
    if as_json:
        print_json(findings)
    else:
        table = render_sections([build_probe_section(findings)])
        print_text("\n".join([table, "", findings.conclusion, *findings.notes]))
