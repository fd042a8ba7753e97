"""Upstream's checkpoints.jsonl, whose last line names the weights that a run resumes from."""

import os
from pathlib import Path

FILE_NAME = "checkpoints.jsonl"


def truncate_partial_line(path: Path) -> None:
    """Remove an incomplete last line from `path`. A full disk can leave one, and upstream cannot parse it."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
