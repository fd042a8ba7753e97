"""python -m benchmarks.rl_gpu: measures the trainer and the embedded model on a GPU, at Qwen3-8B's size."""

import asyncio
import tempfile
from datetime import date
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.rl_loops import measure_seconds, run_packed_update, run_plain_update
from tests.support.chat_formats import write_tokenizer
from tests.support.tiny_models import build_samples
from ttme.analysis.cost.flops import Architecture
from ttme.inference.embedded import EmbeddedModel
from ttme.inference.template import ChatTemplate
from ttme.inference.types import Request
from ttme.training.logprob_gap import measure_gap
from ttme.training.policy import LoraPolicy
from ttme.training.types import Rollout

CONTEXT_TOKENS = 32_768
CONFIG = Qwen3Config(
    hidden_size=4096, intermediate_size=12_288, num_hidden_layers=36, num_key_value_heads=8, vocab_size=151_936
)


def print_memory(policy):
    """Reserve all GPU memory beyond the estimate, so that the update fails if the estimate is too low."""
    estimated_bytes = policy.shape.estimate_memory_bytes(CONTEXT_TOKENS, is_on_gpu=True)
    policy.move_to_device("cuda")
    reservation = torch.empty(
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - estimated_bytes, dtype=torch.uint8, device="cuda"
    )
    torch.cuda.reset_peak_memory_stats()
    seconds = measure_seconds(
        run_packed_update, policy, build_samples([3000], [CONTEXT_TOKENS - 3000], CONFIG.vocab_size)
    )
    peak_bytes = torch.cuda.max_memory_allocated() - reservation.nbytes
    print(
        f"One sample of {CONTEXT_TOKENS:,} tokens: {seconds:.1f} s, "
        f"{peak_bytes / 1e9:.1f} GB of an estimated {estimated_bytes / 1e9:.1f} GB"
    )


def print_speed(policy):
    samples = build_samples([3000], range(3600, 9601, 400), CONFIG.vocab_size)
    run_packed_update(policy, samples[:2])
    packed_seconds = measure_seconds(run_packed_update, policy, samples)
    print(f"16 samples, with a prompt of 3,000 tokens and replies of 6,600 on average: {packed_seconds:.1f} s")
    lengths = [sample.rollout.token_count for sample in samples]
    shared_lengths = policy.accumulate_gradients(samples).shared_lengths
    flops = Architecture.from_config(CONFIG.to_dict()).count_training_flops(lengths, True, 1, shared_lengths, 3000)
    print(f"  {sum(lengths) / packed_seconds:,.0f} tokens per second, {flops / packed_seconds / 1e12:.0f} TFLOP/s")
    policy.model.gradient_checkpointing_enable({"use_reentrant": False})  # the plain loop exceeds GPU memory without it
    policy.model.train()
    run_plain_update(policy, samples[:1])
    plain_seconds = measure_seconds(run_plain_update, policy, samples)
    policy.model.eval()
    print(f"  A plain PEFT loop: {plain_seconds:.1f} s ({plain_seconds / packed_seconds:.2f}x)")


async def print_logprob_gap(policy, template):
    engine = EmbeddedModel(policy.model.get_base_model(), template)
    prompt = tuple(range(1000, 1500))
    completions = await asyncio.gather(
        *(engine.generate_completion(Request(prompt, 64, 1.0, seed, [])) for seed in range(16))
    )
    await engine.close()
    rollouts = [Rollout(prompt, tuple(completion.tokens), (True,) * 64) for completion in completions]
    sampled = np.concatenate([completion.logprobs for completion in completions])
    for use_adapter in (True, False):
        gap = measure_gap(sampled, np.concatenate(policy.compute_logprobs(rollouts, use_adapter=use_adapter)))
        print(f"Gap between the embedded model and the trainer, {use_adapter=}: {gap:.4f} nats per token")


def print_offload_time(policy):
    seconds = measure_seconds(policy.move_to_device, "cpu")
    print(f"To host memory: {seconds:.1f} s, leaving {torch.cuda.memory_reserved() / 1e9:.2f} GB reserved")
    print(f"Back to the GPU: {measure_seconds(policy.move_to_device, 'cuda'):.1f} s")


def main():
    print(torch.cuda.get_device_name())
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    policy = LoraPolicy(model, context_window=CONTEXT_TOKENS)
    print_memory(policy)
    print_offload_time(policy)
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(print_logprob_gap(policy, ChatTemplate(write_tokenizer(Path(directory), "qwen3"), date.today())))
    print_speed(policy)


if __name__ == "__main__":
    main()
