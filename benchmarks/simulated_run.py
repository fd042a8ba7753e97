"""`ttme run` with its programs simulated: python -m benchmarks.simulated_run SCHEDULE FRAMEWORK OPTIONS..."""

import itertools
import json
import sys
from contextlib import contextmanager

import aiohttp
import numpy as np

from benchmarks import barrier
from ttme.execution import harness
from ttme.execution.harness import JOB_CONFIG_FILE, RESULT_FILE, codec
from ttme.execution.types import JobResult
from ttme.search import session


def make_job_result(files):
    return JobResult("exited", 0, 0.0, "", "", files)


def install_executor(executor_factory):
    """Make every run in this process use the executor that `executor_factory(settings)` returns."""
    session.open_executor = contextmanager(lambda settings, event_loop: (yield executor_factory(settings)))


class SimulatedExecutor:
    """Waits for the server's simulated cores. Each result improves on all earlier ones, so every step has cases."""

    def __init__(self, settings):
        self._settings, self._result_counter, self._session = settings, itertools.count(), None

    async def run_job(self, job, *, is_urgent=False):
        if job.script == harness.get_script_name("score"):
            output = {"score": 1 / (1 + next(self._result_counter)), "metrics": {}, "feedback": ""}
            return make_job_result({RESULT_FILE: json.dumps(output).encode()})
        perturbation = 0.04 / (1 + next(self._result_counter) / 1000)
        self._session = self._session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        seed = json.loads(job.files[JOB_CONFIG_FILE])["seed"]
        async with self._session.get(f"{self._settings.endpoint[0]}/evaluate/{seed}"):
            pass
        heights = 0.5 + perturbation * np.array([1.0] * 10 + [-1.0] * 20 + [1.0] * 10)
        if self._settings.task == "ac3":
            search_info = json.dumps({"current_solution": {"data": heights.tolist()}}).encode()
            return make_job_result({"third_autocorrelation_inequality_search_data/search_info.json": search_info})
        if self._settings.task == "erdos":
            bound = max(np.correlate(heights, 1 - heights, "full")) / 20
            return make_job_result({RESULT_FILE: codec.pack_value((heights, bound, 40))})
        output = {"construction": np.pad(heights, 5, "edge").tolist()}
        return make_job_result({RESULT_FILE: json.dumps(output).encode()})


def install_simulation(schedule):
    install_executor(SimulatedExecutor)
    if schedule == "barrier":
        barrier.install_barrier_schedule()


if __name__ == "__main__":
    from ttme.cli.main import main

    install_simulation(sys.argv[1])
    sys.argv[1] = "run"
    main()
