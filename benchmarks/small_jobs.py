"""Compares TTME with OpenEvolve on a trivial task: the time to the first request, and candidates per second."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import orjson
from aiohttp import web

from benchmarks.schedules import ensure_model_directory
from tests.support import fake_llm
from tests.support.runner import build_run_argv, query_rows
from tests.support.server import ScriptedServer
from ttme.exceptions import TtmeError
from ttme.execution.sandbox.selection import select_sandbox

OPENEVOLVE_REQUIREMENT = "openevolve==0.4.1"
CANDIDATE_COUNT = 512
LAUNCH_COUNT = 5  # the median is reported
ROUND_COUNT = 3  # of the rates under the default sandbox
SEED_PROGRAM = "def solve(previous):\n    return [1.0] * 50"
SCORE_EXPRESSION = "float(np.abs(np.convolve(h, h)).max() / np.sum(h) ** 2)"
TASK = f"""
import numpy as np
DESCRIPTION = "Find 50 heights whose autoconvolution has a low peak."
MAXIMIZE = False
SEED_PROGRAM = {SEED_PROGRAM!r}
def score(h):
    return {SCORE_EXPRESSION}
"""
# Runs each program in a subprocess that imports IMPORTED: numpy, as in OpenEvolve's examples and TTME, or math.
EVALUATOR = f"""
import json, subprocess, sys
import numpy as np
RUN = "import json, runpy, sys, IMPORTED; print(json.dumps(runpy.run_path(sys.argv[1])['solve'](None)))"
def evaluate(path):
    h = json.loads(subprocess.run([sys.executable, "-c", RUN, path], capture_output=True, check=True).stdout)
    return {{"combined_score": -{SCORE_EXPRESSION}}}
"""
CONFIG = """
max_iterations: {count}
checkpoint_interval: 100000
log_level: ERROR
llm: {{api_base: "{url}/v1", api_key: none, models: [{{name: served, weight: 1.0}}]}}
evaluator: {{parallel_evaluations: {cores}, cascade_evaluation: false}}
"""


class InstantServer(ScriptedServer):
    """Serves the token and chat APIs with no latency, and records the time of each candidate's request."""

    def __init__(self, model_directory):
        super().__init__(model_directory)
        self.request_times = []
        self.generate_answer = self._generate_candidate
        self._candidate_counter = itertools.count(2)

    def get_routes(self):
        return [*super().get_routes(), web.post("/v1/chat/completions", self._handle_chat)]

    def _generate_candidate(self, prompt, rng):
        if "def solve" not in prompt:  # the chat client's health check
            return "51"
        self.request_times.append(time.time())
        line = f"    return [1.0] * 49 + [{1 + 1 / next(self._candidate_counter)}]"
        if "SEARCH/REPLACE" in prompt:
            return fake_llm.format_diff("def solve(previous):", f"def solve(previous):\n{line}")
        return fake_llm.format_code_block(f"def solve(previous):\n{line}")

    async def _handle_chat(self, request):
        prompt = "\n".join(message["content"] for message in orjson.loads(await request.read())["messages"])
        message = {"role": "assistant", "content": self.generate_answer(prompt, 0)}
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        return web.json_response({"id": "0", "object": "chat.completion", "model": "served", "choices": [choice]})


def install_openevolve(work_directory):
    """Install OpenEvolve on Python 3.11, where it starts fastest. On 3.14, each of its workers imports it again."""
    for arguments in (
        ["venv", "--python", "3.11", "venv"],
        ["pip", "install", "-p", "venv", "--compile-bytecode", OPENEVOLVE_REQUIREMENT],
    ):
        subprocess.run([sys.executable, "-m", "uv", *arguments], cwd=work_directory, check=True, capture_output=True)
    (work_directory / "seed.py").write_text(SEED_PROGRAM)


def time_command(server, argv, work_directory):
    """Run `argv`. Return the seconds until its first request, and from that request until it exits."""
    server.request_times.clear()
    start_time = time.time()
    subprocess.run(argv, cwd=work_directory, check=True, capture_output=True)
    return server.request_times[0] - start_time, time.time() - server.request_times[0]


def find_available_sandboxes():
    for name in ("bubblewrap", "landlock"):
        try:
            yield select_sandbox(name)
        except TtmeError:
            continue


def compare_with_openevolve(work_directory, *, should_measure_rate=True):
    install_openevolve(work_directory)
    (work_directory / "task.py").write_text(TASK)
    model_directory = ensure_model_directory(work_directory)
    run_directories = (work_directory / f"run{index}" for index in itertools.count())

    def time_openevolve(count, module_name="numpy"):
        (work_directory / "evaluator.py").write_text(EVALUATOR.replace("IMPORTED", module_name))
        (work_directory / "config.yaml").write_text(
            CONFIG.format(count=count, url=server.url, cores=len(os.sched_getaffinity(0)))
        )
        argv = ["venv/bin/openevolve-run", "seed.py", "evaluator.py", "-c", "config.yaml", "-o", next(run_directories)]
        times = time_command(server, argv, work_directory)
        assert len(server.request_times) == count
        return times

    def time_ttme(framework, api, count, sandbox="auto"):
        run_directory = next(run_directories)
        sizes = {"steps": max(count // 128, 1), "parents": min(count, 8), "candidates": min(count, 16)}
        model_name = "served" if api == "chat" else model_directory
        argv = build_run_argv(
            framework, "task.py", run_directory, model_name, server.url, arm="none", api=api, sandbox=sandbox, **sizes
        )
        times = time_command(server, [Path(sys.executable).with_name("ttme"), *argv], work_directory)
        assert query_rows(run_directory, "SELECT count(score) AS valid FROM candidates") == [{"valid": count}]
        return times

    with InstantServer(model_directory) as server:
        for framework, api in itertools.product(("tttdiscover", "thetaevolve"), ("tokens", "chat")):
            pairs = [(time_openevolve(1)[0], time_ttme(framework, api, 1)[0]) for _ in range(LAUNCH_COUNT)]
            baseline_seconds, ttme_seconds = map(statistics.median, zip(*pairs, strict=True))
            label = f"Time to first request, {framework}, {api}"
            target = "<= 2" if api == "chat" else "<= 5"
            yield label, baseline_seconds, ttme_seconds, "s", ttme_seconds / baseline_seconds, target
        if not should_measure_rate:
            return
        # A shared machine's speed drifts, so each rate is compared with a baseline that ran just before or after it.
        rounds = [(name, "numpy") for name in find_available_sandboxes()]
        for sandbox, module_name in [rounds[0]] * (ROUND_COUNT - 1) + rounds + [(rounds[0][0], "math")]:
            seconds = {"tttdiscover": time_ttme("tttdiscover", "tokens", CANDIDATE_COUNT, sandbox)[1]}
            baseline_rate = CANDIDATE_COUNT / time_openevolve(CANDIDATE_COUNT, module_name)[1]
            seconds["thetaevolve"] = time_ttme("thetaevolve", "tokens", CANDIDATE_COUNT, sandbox)[1]
            for framework, duration in seconds.items():
                label = f"Candidates per second, {framework}, {sandbox}; OpenEvolve imports {module_name}"
                rate = CANDIDATE_COUNT / duration
                yield label, baseline_rate, rate, "", rate / baseline_rate, ">= 3"
