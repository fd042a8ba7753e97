"""Measures the cost per step of a long run, and the time of commands on large stores."""

import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks import simulated_run
from benchmarks.host import append_metrics, read_metrics
from benchmarks.schedules import write_initial_memory
from benchmarks.simulation import WORKLOADS, SimulatedServer
from tests.conftest import REAL_RUN
from tests.support.chat_formats import write_tokenizer
from tests.support.runner import build_run_argv, run_ttme
from tests.support.synthetic import PAPER_SIZE, write_run
from ttme import compare, load


def instrument_steps(metrics_path):
    from ttme.search.controller import SearchController

    simulated_run.install_simulation("overlap")
    begin_step, commit_step = SearchController.begin_step, SearchController.commit_step
    start_time = 0.0

    async def begin_timed_step(self, *arguments):
        nonlocal start_time
        start_time = time.process_time()
        return await begin_step(self, *arguments)

    async def commit_timed_step(self, *arguments):
        await commit_step(self, *arguments)
        append_metrics(metrics_path, cpu=time.process_time() - start_time, memory=psutil.Process().memory_info().rss)

    SearchController.begin_step, SearchController.commit_step = begin_timed_step, commit_timed_step


def measure_long_run(work_directory):
    model_directory, metrics_path = write_tokenizer(work_directory / "qwen3", "qwen3"), work_directory / "long.jsonl"
    with SimulatedServer(model_directory, WORKLOADS["tttdiscover"], 1e9, should_delay_evaluation=False) as server:
        memory_path = write_initial_memory(work_directory, 12)
        settings = {"steps": 500, "parents": 2, "candidates": 16, "memory_from": str(memory_path)}
        argv = build_run_argv("tttdiscover", "demo", work_directory / "long", model_directory, server.url, **settings)
        run_ttme(*argv, initializer=partial(instrument_steps, metrics_path))
    steps = read_metrics(metrics_path)
    for key, label, unit, scale in (("cpu", "CPU per step", "s", 1), ("memory", "Memory", "MB", 1e6)):
        early_mean, late_mean = (
            statistics.mean(step[key] for step in steps[end - 20 : end]) / scale for end in (50, 500)
        )
        yield f"{label} at step 500, against step 50", early_mean, late_mean, unit, late_mean / early_mean, "<= 1.5"


def time_commands(work_directory):
    run_directories = [work_directory / "large" / str(seed) for seed in range(6)]
    for seed, run_directory in enumerate(run_directories):
        write_run(run_directory, seed=seed, arm=("ttme", "none")[seed % 2], **PAPER_SIZE)
    json_path = work_directory / "heights.json"
    json_path.write_text(json.dumps([(n + 1) ** -0.5 for n in range(65_536)]))
    (python_path := work_directory / "heights.py").write_text(f"heights = {json_path.read_text()}")
    model_directory = write_tokenizer(work_directory / "qwen3", "qwen3")
    run_options = ["tttdiscover", "--task", "ac1", "--model", model_directory]
    for label, argv, target, repeat_count in (
        ("ttme --help", ["--help"], "< 0.3", 5),
        ("ttme show, 33,280 candidates", ["show", run_directories[0]], "< 1", 5),
        ("ttme show, one candidate", ["show", run_directories[0], "60-7"], "", 3),
        ("ttme export, 33,280 candidates", ["export", run_directories[0]], "", 1),
        ("ttme verify, 65,536 steps", ["verify", "ac2", json_path], "< 2", 3),
        ("ttme verify, 65,536 steps in a .py file", ["verify", "ac2", python_path], "", 1),
        ("ttme study one_gpu --dry-run", ["study", "one_gpu", "--dry-run", f"--set=model={model_directory}"], "", 1),
        (
            "ttme run --dry-run --like, a large run",
            ["run", *run_options, "--dry-run", "--like", run_directories[0]],
            "",
            1,
        ),
        ("ttme show, a real run of 48 candidates", ["show", REAL_RUN], "", 3),
        ("ttme rerun, the real run's best", ["rerun", REAL_RUN], "", 3),
        (
            "ttme probe --dry-run, the real run",
            ["probe", REAL_RUN, "--dry-run", "--out", work_directory / "probe"],
            "",
            1,
        ),
        ("ttme report, the real run", ["report", REAL_RUN, "--out", work_directory / "small.html"], "", 1),
        ("ttme audit", ["audit"], "", 3),
        ("ttme compare, 6 large runs", ["compare", *run_directories], "", 1),
        ("ttme report, 6 large runs", ["report", *run_directories, "--out", work_directory / "report.html"], "< 30", 1),
    ):
        times = []
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            subprocess.run([Path(sys.executable).with_name("ttme"), *argv], check=True, stdout=subprocess.DEVNULL)
            times.append(time.perf_counter() - start_time)
        yield label, None, statistics.median(times), "s", None, target
    yield "  report size", None, (work_directory / "report.html").stat().st_size / 1e6, "MB", None, "< 10"
    for label, call in (
        ("ttme.load(RUN).best", lambda: load(run_directories[0]).best),
        ("ttme.load(RUN).candidates", lambda: load(run_directories[0]).candidates),
        ("ttme.compare, 6 large runs", lambda: compare(*run_directories)),
    ):
        start_time = time.perf_counter()
        call()
        yield label, None, time.perf_counter() - start_time, "s", None, ""
