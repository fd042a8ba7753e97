"""Compares TTME with stock upstream: the host's cost of a step with long constructions, and a program's start-up."""

import asyncio
import json
import os
import pickle
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.simulated_run import install_executor, make_job_result
from tests.support import fake_llm
from tests.support.chat_formats import write_tokenizer
from tests.support.runner import ForkedProcess, build_run_argv, run_ttme
from tests.support.server import ScriptedServer
from tests.support.stock import install_in_process_evaluator
from ttme.core.packed import PackedData
from ttme.execution.harness import RESULT_FILE, codec
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.types import Limits
from ttme.frameworks.imports import use_checkout
from ttme.upstream.checkout import find_checkout

STATE_COUNT, CANDIDATE_COUNT, STEP_COUNT = 400, 512, 50
SAMPLED_CANDIDATE_COUNT = 6  # upstream's candidates and TTME's verifier runs are timed on this many, then scaled
SAMPLED_STATE_COUNT = 20  # upstream's snapshot is timed on this many states, then scaled


def make_construction(size, seed):
    return np.random.default_rng(seed).random(size)


def fill_archive(sampler, construction_size, state_count=STATE_COUNT, store=None):
    """Fill the archive to `state_count`, with two children per parent. Constructions are flushed to `store`, if any."""
    from ttt_discover import State

    for index in range(state_count - len(sampler._states)):
        state = State(
            0,
            make_construction(construction_size, index),
            "```python\npass\n```",
            1 + index / 1e6,
            id=f"filler-{index}",
        )
        state.parents, state.parent_values = [{"id": f"root-{index // 2}", "timestep": 0}], [1.0]
        if store:
            from ttme.frameworks.tttdiscover.constructions import CompactConstruction

            state.construction = CompactConstruction.from_list(
                state.construction, PackedData.from_value(state.construction)
            )
            state.construction.flush_to_store(store)
        sampler._states.append(state)


def measure_stock_step(task, size, model_directory, log_directory):
    use_checkout(find_checkout("tttdiscover").path)
    from examples.ac_inequalities.env import AutoCorrInequalityEnv
    from ttt_discover import SandboxRewardEvaluator
    from ttt_discover.tinker_utils.dataset_builder import DatasetConfig, get_single_problem_dataset_builder

    install_in_process_evaluator()
    results = [pickle.dumps(make_construction(size, 1000 + index).tolist()) for index in range(SAMPLED_CANDIDATE_COUNT)]
    SandboxRewardEvaluator.run_eval_code = lambda self, code: pickle.loads(results.pop())

    async def measure_step():
        config = DatasetConfig(
            task,
            AutoCorrInequalityEnv,
            1,
            str(model_directory),
            "qwen3",
            SAMPLED_CANDIDATE_COUNT,
            log_path=str(log_directory),
        )
        dataset = await get_single_problem_dataset_builder(config)()
        fill_archive(dataset.sampler, size)
        environments = await dataset._make_env_group_builder(
            dataset.sampler._states[-1], SAMPLED_CANDIDATE_COUNT
        ).make_envs()
        start_time = time.process_time()
        for environment in environments:
            await environment.step(dataset.renderer.tokenizer.encode(fake_llm.format_code_block("pass")), 1)
        step_end_time = time.process_time()
        dataset.sampler._states = dataset.sampler._states[1 : SAMPLED_STATE_COUNT + 1]
        dataset.flush(1)
        flush_seconds = (time.process_time() - step_end_time) * STATE_COUNT / SAMPLED_STATE_COUNT
        state_bytes = (log_directory / "puct_sampler_step_000001.json").stat().st_size / SAMPLED_STATE_COUNT
        # 8 parents admit 2 children each per step.
        disk_bytes = sum(16 * step * state_bytes for step in range(1, STEP_COUNT + 1))
        return (step_end_time - start_time) * CANDIDATE_COUNT / SAMPLED_CANDIDATE_COUNT + flush_seconds, disk_bytes

    log_directory.mkdir()
    with redirect_stdout(sys.stderr):
        measurements = asyncio.run(measure_step())
    print(json.dumps(measurements), flush=True)


class LongResultExecutor:
    """Returns `size` random floats for each program. Only the first SAMPLED_CANDIDATE_COUNT verifier jobs run."""

    def __init__(self, size, metrics_path, settings):
        self._size, self._metrics_path, self._seed = size, metrics_path, 1000
        self._local_executor = LocalExecutor(Limits(), "auto", 1)
        self._remaining_verifier_runs = SAMPLED_CANDIDATE_COUNT

    async def run_job(self, job, *, is_urgent=False):
        self._seed += 1
        if not is_urgent:
            return make_job_result({RESULT_FILE: codec.pack_value(make_construction(self._size, self._seed).tolist())})
        self._remaining_verifier_runs -= 1
        if self._remaining_verifier_runs < 0:  # return a poor score, because a new best would be verified again
            return make_job_result({RESULT_FILE: codec.pack_value(9.0 if b"max_b" in job.files["program.py"] else 0.1)})
        result = await self._local_executor.run_job(job)
        append_metrics(self._metrics_path, verifier=result.seconds)
        return result


def read_peak_rss_bytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def append_metrics(path, **metrics):
    with path.open("a") as file:
        print(json.dumps(metrics), file=file)


def read_metrics(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def instrument_ttme_steps(size, metrics_path, state_count=STATE_COUNT):
    """Patch this process to fill the archive after step 0, and to append each step's costs to `metrics_path`."""
    from ttme.frameworks.tttdiscover import launch

    install_executor(partial(LongResultExecutor, size, metrics_path))

    def use_checkout_and_patch_hook(*roots, **options):
        use_checkout(*roots, **options)
        from ttme.frameworks.tttdiscover.hook import Hook

        original_after_step = Hook.after_step

        async def after_step(self):
            if self._controller.step.index == 0:
                await self._controller.async_store.run_transaction(
                    partial(fill_archive, self._sampler, size, state_count)
                )
            await original_after_step(self)
            run_directory = self._controller.spec.run_directory
            blob_bytes = await self._controller.async_store.run_transaction(
                lambda store: store.db.fetch_value("SELECT sum(length(data)) FROM blobs")
            )
            append_metrics(
                metrics_path,
                cpu=time.process_time(),
                file_bytes=(run_directory / "run.sqlite").stat().st_size,
                blob_bytes=blob_bytes,
                peak_bytes=read_peak_rss_bytes(),
            )

        Hook.after_step = after_step

    launch.use_checkout = use_checkout_and_patch_hook


def compare_host_costs(work_directory):
    model_directory = write_tokenizer(work_directory / "qwen3", "qwen3")
    for task in ("ac1", "ac2"):
        for size in (30_000, 65_000):
            name = f"{task}-{size}"
            metrics_path = work_directory / f"{name}.jsonl"
            process = ForkedProcess(measure_stock_step, task, size, model_directory, work_directory / name)
            stock_cpu, stock_disk = json.loads(process.wait_for_exit().out)
            with ScriptedServer(model_directory) as server:
                server.generate_answer = lambda prompt, rng: fake_llm.format_code_block(f"x = {rng.random()}")
                settings = {"steps": 2, "parents": 8, "candidates": 64, "arm": "none"}
                run_directory = work_directory / f"{name}-ttme"
                argv = build_run_argv("tttdiscover", task, run_directory, model_directory, server.url, **settings)
                run_ttme(*argv, initializer=partial(instrument_ttme_steps, size, metrics_path))
            records = read_metrics(metrics_path)
            first, second = (record for record in records if "cpu" in record)
            cpu = second["cpu"] - first["cpu"]
            verifier_seconds = statistics.median(record["verifier"] for record in records if "verifier" in record)
            total_cpu = cpu + CANDIDATE_COUNT * verifier_seconds
            step_bytes = second["blob_bytes"] - first["blob_bytes"]
            disk = second["file_bytes"] - first["blob_bytes"] + (STEP_COUNT - 1) * step_bytes
            yield f"Host CPU per step, {task.upper()}, {size:,} floats", stock_cpu, cpu, "s", stock_cpu / cpu, ">= 10"
            yield "  including the verifier", stock_cpu, total_cpu, "s", stock_cpu / total_cpu, ">= 10"
            label = f"  disk for {STEP_COUNT} steps, extrapolated"
            yield label, stock_disk / 1e9, disk / 1e9, "GB", stock_disk / disk, ">= 10"


def measure_peak_memory(work_directory):
    """Run paper-sized steps with a full archive and 512 simultaneous valid constructions of 65,000 heights."""
    model_directory, metrics_path = write_tokenizer(work_directory / "qwen3", "qwen3"), work_directory / "peak.jsonl"
    setup_code = f"instrument_ttme_steps(65_000, Path({str(metrics_path)!r}), 800)"
    code = f"from benchmarks.host import *; from ttme.cli.main import main; {setup_code}; main()"
    with ScriptedServer(model_directory) as server:
        server.generate_answer = lambda prompt, rng: (
            fake_llm.generate_words(rng, 1200) + fake_llm.format_code_block(f"x = {rng.random()}")
        )
        settings = {"steps": 3, "parents": 8, "candidates": 64, "arm": "none"}
        argv = build_run_argv("tttdiscover", "ac1", work_directory / "peak", model_directory, server.url, **settings)
        subprocess.run([sys.executable, "-c", code, *argv], check=True, capture_output=True)  # no preloaded imports
    peak_bytes = max(record.get("peak_bytes", 0) for record in read_metrics(metrics_path))
    yield "Peak memory of the search process, AC1", None, peak_bytes / 1e9, "GB", None, "< 1"


def print_startup_times(work_directory):
    tree = find_checkout("thetaevolve").path / "openevolve_adapted"
    example = tree / "examples" / "third_autocorr_inequality"
    program = example / "initial_programs" / "initial_program.py"
    os.environ["OPENEVOLVE_CONFIG_PATH"] = str(next(example.glob("configs/*_XL.yaml")))
    stock_tree = work_directory / "stock-gym"  # a copy, so that Python can cache bytecode in it
    subprocess.run(["cp", "-r", tree, stock_tree], check=True)
    use_checkout(tree)
    from ttme.frameworks.thetaevolve.evaluators import collect_candidate_files, make_script_job

    job = make_script_job(program.read_text(), 0, 60, collect_candidate_files(tree.parent))

    async def measure_median_seconds(action):
        times = []
        for _ in range(11):
            start_time = time.perf_counter()
            assert await action()
            times.append(time.perf_counter() - start_time)
        return statistics.median(times)

    async def run_stock():
        environment = os.environ | {"PYTHONPATH": str(stock_tree)}
        return subprocess.run(
            [sys.executable, program], env=environment, cwd=work_directory, capture_output=True
        ).stdout

    async def run_sandboxed():
        return (await executor.run_job(job)).files

    async def measure_both():
        return await measure_median_seconds(run_stock), await measure_median_seconds(run_sandboxed)

    executor = LocalExecutor(Limits(), "auto", 1)
    print(json.dumps(asyncio.run(measure_both())), flush=True)


def compare_startup_times(work_directory):
    stock_seconds, ttme_seconds = json.loads(ForkedProcess(print_startup_times, work_directory).wait_for_exit().out)
    label = "AC3's seed program, sandboxed, against upstream"
    yield label, stock_seconds, ttme_seconds, "s", stock_seconds / ttme_seconds, ">= 5"
