"""Jobs, their limits and results as plain data, and the protocol of the executors that run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

ExitReason = Literal["exited", "timeout", "memory", "processes", "output", "disk"]
# These cause a retry and are never a result. An InterruptReason is detected during the run, the others after it.
InterruptReason = Literal["suspended", "low_memory"]
RetryReason = InterruptReason | Literal["directory_removed", "files_removed", "killed"]

SCORE_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Limits:
    """Audited as "Limits" (score): upstream has none. These configurable limits stop excessive resource use.

    By default a program may use {memory_mb:,} MiB of resident memory, start {processes} processes, print
    {output_mb} MiB and write {disk_mb:,} MiB.
    """

    memory_mb: int = 16384
    processes: int = 512
    output_mb: int = 512
    disk_mb: int = 1024


@dataclass(frozen=True)
class Bundle:
    """Read-only files that many jobs share."""

    files: Mapping[str, bytes]  # by relative path
    digest: str
    directory: str = ""  # set when an executor has written the files to disk


@dataclass(frozen=True)
class Job:
    """A script to run in a new directory that contains `files` and symlinks to the files of `bundle`."""

    files: Mapping[str, bytes]  # by relative path
    timeout_seconds: float  # measured from the start of the program
    output_patterns: tuple[str, ...] = ()  # glob patterns of the files to return
    env: Mapping[str, str] = field(default_factory=dict)
    script: str = "main.py"
    bundle: Bundle | None = None
    is_trusted: bool = False  # no code from the model runs in it, so its sandbox may serve other trusted jobs


@dataclass(frozen=True)
class JobResult:
    """A job's exit status, its output, and the files that match its `output_patterns`."""

    ending: ExitReason  # "exited", or the limit that was exceeded
    exit_code: int  # negative for a signal
    seconds: float
    stdout: str
    stderr: str
    files: Mapping[str, bytes]
    reruns: Sequence[str] = ()  # the reason for each retry

    @property
    def is_successful(self) -> bool:
        return self.ending == "exited" and self.exit_code == 0


class Executor(Protocol):
    """Runs jobs, on this machine or on a cluster."""

    async def run_job(self, job: Job, *, is_urgent: bool = False) -> JobResult:
        """Wait for a core and run `job`. Raise TtmeError if the executor fails, but not if the program fails."""

    async def close(self) -> None: ...
