"""Records how an evaluator's last subprocess ended, since many evaluators discard a compiler's errors and return 0."""

from __future__ import annotations

import functools
import os
import subprocess
from typing import Any

MAX_OUTPUT_CHARS = 100_000


class CommandRecorder:
    """Wraps `Popen.communicate`, which `subprocess.run` and `check_output` call."""

    def __init__(self) -> None:
        self.failure: dict[str, Any] | None = None  # None if the last subprocess succeeded
        communicate = subprocess.Popen.communicate

        @functools.wraps(communicate)
        def record_outcome(process: Any, *arguments: Any, **options: Any) -> Any:
            streams = communicate(process, *arguments, **options)
            self.failure = _describe_failure(process, streams) if process.returncode else None
            return streams

        subprocess.Popen.communicate = record_outcome  # type: ignore[method-assign, assignment]


def _describe_failure(process: Any, streams: Any) -> dict[str, Any]:
    texts = [text.decode(errors="replace") if isinstance(text, bytes) else text or "" for text in streams]
    command = process.args[0] if isinstance(process.args, (list, tuple)) else process.args
    name = os.fsdecode(command).strip().partition(" ")[0].rpartition("/")[2]
    # Only stderr is shown to the model. Some compilers report errors on stdout, which may also contain test data.
    stdout, stderr = (text[:MAX_OUTPUT_CHARS] for text in texts)
    return {"name": name, "exit_code": process.returncode, "stdout": stdout, "stderr": stderr}
