"""The arguments and options that several commands share, and their conversion to settings."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ttme.exceptions import UsageError

Framework = Annotated[str | None, Argument(help="tttdiscover or thetaevolve. Default: both.")]
Run = Annotated[Path, Argument(help="A run directory.")]
Runs = Annotated[list[Path], Argument(metavar="RUN_OR_STUDY...", help="Run directories, or directories of runs.")]

Api = Annotated[str | None, Option(metavar="tokens|chat", help="tokens is for vLLM; chat is for any other server.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting.")]
Baseline = Annotated[str | None, Option(metavar="ARM", help="The baseline arm. Default: ttt if it was run, else none.")]
Endpoint = Annotated[list[str] | None, Option(metavar="URL", help="A running server. Repeat it for replicas.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
NoSandbox = Annotated[bool, Option("--no-sandbox", help="Run model-written code with your user's privileges.")]
Python = Annotated[str | None, Option(metavar="PATH", help="The Python that has your task's packages.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run the programs on this Ray cluster.")]

DryRun = Annotated[bool, Option("--dry-run", help="Run every check and estimate the cost, but start nothing.")]
Gpus = Annotated[int | None, Option(min=1, max=1024, help="With --dry-run: the GPU count of the target machine.")]
Like = Annotated[Path | None, Option(metavar="RUN", help="With --dry-run: use the throughput of this earlier run.")]
TokenRate = Annotated[float | None, Option(min=0.01, help="With --dry-run: your server's rate over all replies.")]


def build_cli_layer(**options: Any) -> tuple[str, dict[str, Any]]:
    """Return the `options` that are not None as a settings layer."""
    options["endpoint"] = ",".join(options.get("endpoint") or []) or None
    options["sandbox"] = "none" if options.pop("no_sandbox", False) else None
    return "command line", {key: value for key, value in options.items() if value is not None}


def check_dry_run_options(is_dry_run: bool, **options: Any) -> None:
    for name, value in options.items():
        if value and not is_dry_run:
            raise UsageError(f"--{name.replace('_', '-')} is for --dry-run.")
