"""The `ttme export` command."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ttme.exceptions import TtmeError, UsageError

if TYPE_CHECKING:
    from ttme.api.results import Run


def handle_export(
    run: Annotated[Path, Argument(metavar="RUN_OR_STUDY", help="A run directory, or a directory of runs.")],
    calls: Annotated[bool, Option("--calls", help="Export the model calls (prompts and replies) instead.")] = False,
    memory: Annotated[bool, Option("--memory", help="Export one run's memory, as TOML, instead.")] = False,
) -> None:
    """Print one JSON line for each candidate."""
    from ttme.analysis.discovery import find_runs
    from ttme.api.results import load

    if calls and memory:
        raise UsageError("--calls and --memory ask for different outputs. Give one of them.")
    directories = find_runs([run])
    if memory and len(directories) > 1:
        raise UsageError(f"{run} contains {len(directories)} runs, and --memory takes one, such as {directories[0]}.")
    try:
        if memory:
            sys.stdout.buffer.write(_encode_memory(load(directories[0])))
        else:
            for loaded_run in map(load, directories):
                for record in loaded_run.iter_calls() if calls else loaded_run.iter_candidates():
                    print(json.dumps(record))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader closed the pipe, so the flush at exit would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _encode_memory(run: "Run") -> bytes:
    """Return the memory of `run` as TOML, which is UTF-8 regardless of the terminal's encoding."""
    from ttme.core.memory_file import format_memory

    if run.memory.is_empty:
        raise TtmeError(f"{run.folder} has nothing in its memory.")
    return format_memory(run.memory).encode(errors="replace")
