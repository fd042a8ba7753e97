"""Times one RL update against SkyRL and a plain PEFT loop, and measures the peak memory of one long sample."""

import asyncio
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.real_server import MODEL
from benchmarks.rl_loops import ADAM, measure_seconds, run_packed_update, run_plain_update
from tests.support.ray_cluster import NAMESPACE_VARIABLE, run_isolated
from tests.support.skyrl_server import ENVIRONMENT_VARIABLE, connect_trainer, start_skyrl
from tests.support.tiny_models import build_model, build_samples
from ttme.inference.hub import fetch_model
from ttme.training.policy import LoraPolicy

QWEN3_VOCABULARY_SIZE = 151_936
WORKLOADS = {  # (prompt length, lengths of the 16 replies)
    "the demo's lengths": (330, range(60, 136, 5)),
    "the paper's proportions": (96, range(136, 287, 10)),
}


def build_batches():
    return [build_samples([prompt], replies, vocabulary_size=49_152) for prompt, replies in WORKLOADS.values()]


def compare_update_times(work_directory):
    """All three trainers run in float32, with rank 32 on the same modules. Each warms up on the same shapes first."""
    source = fetch_model(MODEL, None, include_weights=True)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.save_pretrained(work_directory / "model")
    AutoTokenizer.from_pretrained(source).save_pretrained(work_directory / "model")
    skyrl_times = [None] * len(WORKLOADS)
    if ENVIRONMENT_VARIABLE in os.environ:
        result = run_isolated([sys.executable, "-m", __name__, work_directory], timeout=3600)
        assert not result.returncode, result.stderr
        skyrl_times = list(map(float, result.stdout.split()[-len(WORKLOADS) :]))
    else:
        print(f"Skipped SkyRL: see CONTRIBUTING.md for {ENVIRONMENT_VARIABLE}.")
    policy = LoraPolicy(model, context_window=4096)
    for index, (name, samples) in enumerate(zip(WORKLOADS, build_batches(), strict=True)):
        target = "" if index else ">= 2"
        run_packed_update(policy, samples)
        seconds = measure_seconds(run_packed_update, policy, samples)
        run_plain_update(policy, samples[-1:])
        baselines = {"a plain loop": measure_seconds(run_plain_update, policy, samples), "SkyRL": skyrl_times[index]}
        for baseline, baseline_seconds in baselines.items():
            if baseline_seconds:
                yield f"Update, {name}: {baseline}", baseline_seconds, seconds, "s", baseline_seconds / seconds, target


async def measure_skyrl_update(trainer, samples):
    start_time = time.perf_counter()
    await trainer.compute_reference_logprobs([sample.rollout for sample in samples])
    await trainer.accumulate_gradients(samples)
    await trainer.step_optimizer(ADAM)
    return time.perf_counter() - start_time


async def print_skyrl_times(url, directory):
    """SkyRL compiles once for each padded length, and the shortest and the longest sample cover those."""
    async with connect_trainer(url, directory / "model") as trainer:
        for samples in build_batches():
            await measure_skyrl_update(trainer, [samples[0], samples[-1]])
            compile_count = (directory / "skyrl.log").read_text().count("JIT compiling")
            print(await measure_skyrl_update(trainer, samples))
            assert compile_count == (directory / "skyrl.log").read_text().count("JIT compiling")


def measure_long_sample(work_directory):
    script = f"import {__name__} as benchmark; benchmark.print_long_sample_peak()"
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True)
    yield "Peak memory, one sample of 32,768 tokens", None, float(result.stdout), "GB", None, "< 4"


def print_long_sample_peak():
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "vocab_size": QWEN3_VOCABULARY_SIZE}
    policy = LoraPolicy(build_model(initializer_range=0.02, **sizes), context_window=32_768)
    run_packed_update(policy, build_samples([3000], [32_768 - 3000], QWEN3_VOCABULARY_SIZE))
    print(1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e9)


if __name__ == "__main__":
    assert NAMESPACE_VARIABLE in os.environ, "SkyRL and Tinker's SDK run only in a network namespace"
    work_directory = Path(sys.argv[1])
    with start_skyrl(
        work_directory / "model", work_directory, max_lora_adapters=2, sample_max_num_sequences=1
    ) as server:
        asyncio.run(print_skyrl_times(server[0], work_directory))
