"""One RL update, with its KL pass, in TTME's trainer and in a plain PEFT loop."""

import time

import torch

from tests.support.tiny_models import compute_direct_logprobs, compute_direct_loss
from ttme.training.types import AdamParameters

ADAM = AdamParameters(4e-5, 0.9, 0.95, 1e-8)


def run_packed_update(policy, samples):
    policy.compute_logprobs([sample.rollout for sample in samples], use_adapter=False)
    policy.accumulate_gradients(samples)
    policy.step_optimizer(ADAM)


def run_plain_update(policy, samples):
    """Update the same adapter one unpadded sample at a time, through the model's stock `forward`."""
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=policy.device.type == "cuda")
    with autocast, torch.no_grad(), policy.model.disable_adapter():
        for sample in samples:
            compute_direct_logprobs(policy.model, sample.rollout)
    for sample in samples:
        with autocast:
            loss = compute_direct_loss(policy.model, sample)
        loss.backward()
    policy.step_optimizer(ADAM)


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time
