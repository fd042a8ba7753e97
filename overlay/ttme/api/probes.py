"""Starting a probe from Python: `ttme.probe`."""

import json
from os import PathLike
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from ttme.analysis.probe.findings import ProbeResult, analyze_probe
from ttme.api.subprocesses import TTME_COMMAND, build_assignments, convert_settings, run_command
from ttme.store import open_store


def probe(
    run: str | PathLike[str],
    *,
    parents: int | None = None,
    candidates: int | None = None,
    primary_only: bool = False,
    memory_from: str | PathLike[str] | None = None,
    arm: str | PathLike[str] | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    **settings: Any,
) -> ProbeResult:
    """Probe the memory of `run` to completion, or resume that probe, as `ttme probe` does.

    The named arguments are the command's options, and None selects the default. The others are settings, as in
    `ttme.run`. Raise `UsageError` for an invalid argument, and `TtmeError` if the probe stops early.
    """
    options = {"parents": parents, "candidates": candidates, "memory-from": memory_from, "arm": arm, "seed": seed}
    options["out"] = out and Path(out).expanduser()
    command = [*TTME_COMMAND, "probe", "--json", *["--primary-only"] * bool(primary_only), *build_assignments(settings)]
    command += [f"--{name}={value}" for name, value in convert_settings(options).items()]
    command += ["--", str(Path(run).expanduser())]
    with NamedTemporaryFile("r", encoding="utf-8") as result_file:
        redirection = ["sh", "-c", 'exec "$@" > "$0"', result_file.name]  # separates the JSON from the progress
        run_command([*redirection, *command], f"The probe of {Path(run)}", {"--set: ": "ttme.probe: "})
        probe_directory = Path(json.load(result_file)["folder"])
    with open_store(probe_directory) as store:
        return analyze_probe(store)
