"""Compares overlapped steps and concurrent studies with the barrier schedule, on a simulated server."""

import sys
from functools import partial
from itertools import product
from statistics import mean

from benchmarks import simulated_run
from benchmarks.simulation import FAMILY_COUNTS, TOKENS_PER_SECOND, WORKLOADS, SimulatedServer
from tests.support.runner import query_rows, run_ttme
from ttme.analysis.cost.estimate import estimate_concurrent_seconds, estimate_run_cost
from ttme.analysis.cost.throughput import ThroughputProfile
from ttme.config.defaults import SMALL_MODEL
from ttme.config.resolution import resolve_settings
from ttme.core.memory import Memory, Strategy
from ttme.core.memory_file import format_memory
from ttme.inference.hub import fetch_model

STEP_SPEEDUP = 20
STUDY_FAMILY_COUNT = 40
STEP_COUNT = 5  # the first step is not timed; the other four include two memory updates
STUDY_SPEEDUP = {"thetaevolve": 25, "tttdiscover": 60}
STUDY_STEP_COUNTS = {"thetaevolve": 2, "tttdiscover": 4}  # enough to amortize the last program's budget


def ensure_model_directory(work_directory):
    """Return a directory with SMALL_MODEL's tokenizer, so that prompts have realistic token counts."""
    if not (model_directory := work_directory / "model").exists():
        model_directory.mkdir()
        for path in fetch_model(SMALL_MODEL, None).glob("*token*"):
            (model_directory / path.name).write_bytes(path.read_bytes())
    return model_directory


def write_initial_memory(work_directory, family_count):
    """Write a memory file with `family_count` strategies, to simulate a run's steady state, and return its path."""
    strategies = tuple(Strategy(f"s{n}", f"idea {n}", "summary", "entry") for n in range(1, family_count + 1))
    memory_path = work_directory / "memory.toml"
    memory_path.write_text(format_memory(Memory(strategies=strategies)))
    return memory_path


def build_run_options(work_directory, workload, arm, step_count, family_count):
    memory_options = ["--memory-from", write_initial_memory(work_directory, family_count)] if arm == "ttme" else []
    size_options = ["--parents", workload.parent_count, "--candidates", workload.candidate_count, "--steps", step_count]
    return [
        "--task",
        workload.task,
        "--arm",
        arm,
        "--model",
        ensure_model_directory(work_directory),
        *size_options,
        *memory_options,
    ]


def time_steps(work_directory, framework, schedule, arm="ttme", family_count=0, selection="in_turn"):
    """Return the simulated seconds per step, and the generated tokens per step in millions."""
    workload = WORKLOADS[framework]
    run_directory = work_directory / f"{framework}-{schedule}-{family_count}-{selection}"
    model_directory = ensure_model_directory(work_directory)
    with SimulatedServer(model_directory, workload, STEP_SPEEDUP, should_delay_evaluation=False) as server:
        options = build_run_options(work_directory, workload, arm, STEP_COUNT, family_count)
        options += [f"--set=memory.selection={selection}", "--endpoint", server.url, "--out", run_directory]
        run_ttme("run", framework, *options, initializer=partial(simulated_run.install_simulation, schedule))
    end_times = read_end_times(run_directory, "generate")
    step_seconds = (end_times[-1] - end_times[0]) / (STEP_COUNT - 1) * STEP_SPEEDUP
    return step_seconds, server.generated_tokens / STEP_COUNT / 1e6


def read_end_times(run_directory, operation):
    """Return the time at which each step's last call of `operation` ended."""
    query = "SELECT max(ended) AS end_time FROM calls WHERE operation = ? GROUP BY step"
    return [row["end_time"] for row in query_rows(run_directory, query, operation)]


def get_direction_latency(run_directory):
    """Return the mean simulated seconds from a step's last candidate to the next step's last direction."""
    pairs = zip(read_end_times(run_directory, "generate"), read_end_times(run_directory, "adapt")[1:], strict=False)
    return mean(direction_time - candidate_time for candidate_time, direction_time in pairs) * STEP_SPEEDUP


def compare_step_times(work_directory, framework):
    time_schedule = partial(time_steps, work_directory, framework)
    none_seconds, _ = time_schedule("overlap", "none")
    for family_count in FAMILY_COUNTS:
        barrier_seconds, barrier_tokens = time_schedule("barrier", family_count=family_count)
        ttme_seconds, ttme_tokens = time_schedule("overlap", family_count=family_count)
        label = f"{framework} step, {family_count} families (simulated)"
        target = ">= 1.75" if (framework, family_count) == ("thetaevolve", 12) else ""
        yield label, barrier_seconds, ttme_seconds, "s", barrier_seconds / ttme_seconds, target
        token_ratio = ttme_tokens / barrier_tokens
        yield "  tokens generated, TTME / barrier", barrier_tokens, ttme_tokens, "M", token_ratio, "<= 1"
        target = "<= 1.05" if framework == "tttdiscover" else ""
        yield "  step time, ttme arm / none arm", none_seconds, ttme_seconds, "s", ttme_seconds / none_seconds, target
        latency = get_direction_latency(work_directory / f"{framework}-overlap-{family_count}-in_turn")
        yield "  latency of the last parent's direction", None, latency, "s", None, ""
        if framework == "thetaevolve":
            parallel_seconds, _ = time_schedule("overlap", family_count=family_count, selection="parallel")
            speedup = barrier_seconds / parallel_seconds
            yield "  with parallel selection", barrier_seconds, parallel_seconds, "s", speedup, ">= 2.3"


def install_study_simulation(memory_path):
    from ttme.runner import launch

    build_run_command = launch.build_run_command

    def build_simulated_command(settings, run_directory):
        argv = build_run_command(settings, run_directory)
        memory_options = [f"--memory-from={memory_path}"] if settings.arm == "ttme" else []
        return [
            sys.executable,
            "-m",
            "benchmarks.simulated_run",
            "overlap",
            *argv[argv.index("run") + 1 :],
            *memory_options,
        ]

    launch.build_run_command = build_simulated_command


def get_search_seconds(run_directories):
    """Return the seconds from the first model call to the last write. The speedup would magnify import time."""
    query = "SELECT min(started) AS start_time FROM calls"
    start_time = min(query_rows(run_directory, query)[0]["start_time"] for run_directory in run_directories)
    return max((run_directory / "run.sqlite").stat().st_mtime for run_directory in run_directories) - start_time


def compare_study_times(work_directory, framework):
    workload, speedup, step_count = WORKLOADS[framework], STUDY_SPEEDUP[framework], STUDY_STEP_COUNTS[framework]
    model_directory = ensure_model_directory(work_directory)
    arms, seeds = ["ttme", "none"], [0, 1, 2]
    sequential_seconds = {"barrier": 0.0, "overlap": 0.0}
    with SimulatedServer(model_directory, workload, speedup, should_delay_evaluation=True) as server:
        for schedule, arm, seed in product(sequential_seconds, arms, seeds):
            run_directory = work_directory / f"{framework}-{schedule}-{arm}-{seed}"
            options = build_run_options(work_directory, workload, arm, step_count, STUDY_FAMILY_COUNT)
            options += ["--seed", seed, "--endpoint", server.url, "--out", run_directory]
            run_ttme("run", framework, *options, initializer=partial(simulated_run.install_simulation, schedule))
            sequential_seconds[schedule] += get_search_seconds([run_directory]) * speedup
        study_path, study_directory = work_directory / "study.toml", work_directory / f"{framework}-study"
        study_path.write_text(
            f"framework = {framework!r}\ntasks = [{workload.task!r}]\narms = {arms}\nseeds = {seeds}\n[settings]\n"
            f"model = {str(model_directory)!r}\nsteps = {step_count}\n"
        )
        initializer = partial(install_study_simulation, write_initial_memory(work_directory, STUDY_FAMILY_COUNT))
        run_ttme("study", study_path, "--out", study_directory, "--endpoint", server.url, initializer=initializer)
    concurrent_seconds = get_search_seconds([path.parent for path in study_directory.glob("*/run.sqlite")]) * speedup
    for label, baseline_seconds, target in (
        (f"{framework} study, 2 arms x 3 seeds (simulated)", sequential_seconds["barrier"], ">= 2.3"),
        ("  against sequential, overlapped runs", sequential_seconds["overlap"], ""),
    ):
        yield label, baseline_seconds, concurrent_seconds, "s", baseline_seconds / concurrent_seconds, target
    simulated_seconds = {"sequential": sequential_seconds["overlap"], "concurrent": concurrent_seconds}
    for (mode, seconds), estimate in zip(simulated_seconds.items(), estimate_study_seconds(workload), strict=True):
        error_factor = max(estimate / seconds, seconds / estimate)
        yield f"  --dry-run estimate, {mode}", seconds, estimate, "s", error_factor, "<= 2"


def estimate_study_seconds(workload):
    """Return --dry-run's estimates of the study's sequential and concurrent seconds."""
    step_count = STUDY_STEP_COUNTS[workload.framework]
    costs = []
    for arm, overrides in (("ttme", {"memory_from": "memory.toml"}), ("none", {})):
        values = {"framework": workload.framework, "task": workload.task, "arm": arm, "steps": step_count}
        settings = resolve_settings([("", values | overrides)]).to_record()
        profile = ThroughputProfile.from_settings(settings, TOKENS_PER_SECOND, "")
        costs += 3 * [estimate_run_cost(settings, None, profile, workload.evaluation_slots)]
    concurrent_seconds = estimate_concurrent_seconds(costs, len(costs), workload.evaluation_slots)
    return sum(cost.seconds for cost in costs), concurrent_seconds
