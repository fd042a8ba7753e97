"""Shared by both adapters: the job and return value of a paper task's program, and a user task's reward."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ttme.execution import harness
from ttme.execution.harness import JOB_CONFIG_FILE, RESULT_FILE, codec
from ttme.execution.types import Job, JobResult
from ttme.store import encode_text
from ttme.tasks.numbers import check_numbers

POOL_WORKERS = 2


def make_job(
    code: str,
    seed: int,
    timeout_seconds: float,
    *,
    entry_point: str | None = None,
    budget: float | None = None,
    pool_workers: int = POOL_WORKERS,
    files: Mapping[str, bytes] | None = None,
) -> Job:
    """Return a job that calls `entry_point` and saves its return value, or else runs `code` as a script."""
    config = {"seed": seed, "entry": entry_point, "budget": budget, "pool_workers": pool_workers}
    job_files = harness.read_scripts("paper", "seeding", "on_start", "codec")
    job_files |= {JOB_CONFIG_FILE: json.dumps(config).encode(), "program.py": encode_text(code), **(files or {})}
    return Job(job_files, timeout_seconds, output_patterns=(RESULT_FILE,), script=harness.get_script_name("paper"))


def read_return_value(job_result: JobResult) -> Any:
    if RESULT_FILE not in job_result.files:
        raise ValueError("the program exited before it returned")
    try:
        return codec.unpack_value(job_result.files[RESULT_FILE])
    except Exception:  # the program could have written any bytes there
        raise ValueError("it is not made of lists and numbers") from None


def to_numbers(value: Any) -> Any:
    """Audited as "Plain numbers" (score): a construction with anything but finite real numbers in it is invalid."""
    construction = _to_lists(value, depth=0)
    check_numbers(construction)
    return construction


def _to_lists(value: Any, depth: int) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if not isinstance(value, list | tuple) or depth > 64:
        return value
    return list(value) if set(map(type, value)) <= {float, int} else [_to_lists(item, depth + 1) for item in value]


def compute_fitness(score: float, seed_score: float, maximize: bool) -> float:
    """Convert a user task's `score` to a reward for both frameworks: higher is better, and any failure is lower.

    The reward is 5 at `seed_score` and follows the logarithm of the ratio to it. It therefore distinguishes scores of
    any magnitude, and stays between 0 and 10, the range to which ThetaEvolve clips rewards.
    """
    sign = 1 if maximize else -1
    return 5 + 0.55 * math.asinh(_compute_signed_log(sign * score) - _compute_signed_log(sign * seed_score or 1.0))


def _compute_signed_log(value: float) -> float:
    """Return a logarithm of `value` that is monotonic across 0: no positive float has a logarithm below -745."""
    return value and math.copysign(math.log(abs(value)) + 745, value)
