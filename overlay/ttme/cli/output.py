"""Sets up the standard streams, and prints results to standard output."""

import io
import json
import os
import sys
from dataclasses import asdict
from typing import Any

from ttme.utils.text import escape_control_chars


def prepare_streams() -> None:
    """Redirect closed standard streams to the null device, and escape characters that stdout cannot encode."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # reopen it, so that no other file gets its descriptor
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_text(text: str) -> None:
    print(escape_control_chars(text), flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False, default=asdict), flush=True)
