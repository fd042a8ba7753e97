"""Serializes jobs and their outcomes for transfer between TTME processes."""

import msgpack

from ttme.exceptions import TtmeError
from ttme.execution.types import Bundle, Job, JobResult

START_SCORING_WORKER = b"scoring"  # a request to the launcher. Any other is the id of a job's core


class JobInterruptedError(TtmeError):
    """An external event stopped the job. A retry, later or on another node, may succeed."""


def pack_job(job: Job) -> bytes:
    bundle = job.bundle and [dict(job.bundle.files), job.bundle.digest, job.bundle.directory]
    return msgpack.packb(vars(job) | {"files": dict(job.files), "env": dict(job.env), "bundle": bundle})


def unpack_job(data: bytes) -> Job:
    fields = msgpack.unpackb(data, use_list=False)
    return Job(**fields | {"bundle": fields["bundle"] and Bundle(*fields["bundle"])})


def pack_outcome(outcome: JobResult | TtmeError) -> bytes:
    if isinstance(outcome, JobResult):
        return msgpack.packb(vars(outcome))
    message = str(outcome).encode(errors="replace").decode()
    return msgpack.packb({"error": message, "interrupted": isinstance(outcome, JobInterruptedError)})


def unpack_outcome(data: bytes | bytearray) -> JobResult:
    """Return the JobResult in `data`, or raise the error in it. Raise JobInterruptedError if `data` is truncated."""
    try:
        fields = msgpack.unpackb(data)
    except ValueError:
        raise JobInterruptedError("A program's supervisor process was killed before it sent a result.") from None
    if "error" in fields:
        raise (JobInterruptedError if fields["interrupted"] else TtmeError)(fields["error"])
    return JobResult(**fields)
