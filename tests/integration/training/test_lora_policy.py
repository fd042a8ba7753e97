"""Compares LoraPolicy's packed, chunked and checkpointed computation with a direct implementation."""

import asyncio
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
import torch
from peft import PeftModel

from tests.support.chat_formats import write_tokenizer
from tests.support.tiny_models import (
    VOCABULARY_SIZE,
    build_model,
    build_samples,
    compute_direct_logprobs,
    compute_direct_loss,
)
from ttme.exceptions import TtmeError
from ttme.inference.constraints import RegexConstraints
from ttme.inference.embedded import EmbeddedModel
from ttme.inference.template import ChatTemplate
from ttme.inference.types import Request
from ttme.training import policy as policy_module
from ttme.training.checkpoints import CheckpointDirectory
from ttme.training.packing import build_packs
from ttme.training.policy import LoraPolicy
from ttme.training.resources import SUPPORTED_MODEL_TYPES
from ttme.training.types import AdamParameters, Rollout, TrainingSample

ADAM = AdamParameters(1e-3, 0.9, 0.95, 1e-8)
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
SAMPLES = build_samples(prompt_lengths=[1, 9, 30], reply_lengths=[1, 2, 17, 40, 5])
ROLLOUTS = [sample.rollout for sample in SAMPLES]


def build_trained_policy(model_type="qwen3", context_window=80, device="cpu", **options):
    """Return a policy after one update. Until then its B matrices are zero, so its A matrices get no gradient."""
    policy = LoraPolicy(build_model(model_type), context_window=context_window, **options)
    policy.move_to_device(device)
    apply_update(policy)
    return policy


def apply_update(policy):
    policy.accumulate_gradients(SAMPLES)
    return policy.step_optimizer(ADAM)


def flatten_gradients(policy):
    return torch.cat([parameter.grad.flatten() for parameter in policy.parameters.values()])


def assert_matches_direct_gradient(policy, temperature=1.0):
    result = policy.accumulate_gradients(SAMPLES)
    actual = flatten_gradients(policy)
    policy.optimizer.zero_grad()
    sum(compute_direct_loss(policy.model, sample, temperature) for sample in SAMPLES).backward()
    expected = flatten_gradients(policy)
    assert expected.norm() > 1 and (actual - expected).norm() < 1e-4 * expected.norm()
    for rollout, logprobs in zip(ROLLOUTS, result.logprobs, strict=True):
        direct = compute_direct_logprobs(policy.model, rollout, temperature)
        np.testing.assert_allclose(logprobs, direct.detach().cpu(), atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("model_type", SUPPORTED_MODEL_TYPES)
def test_gradient_matches_the_direct_loss(model_type, device):
    assert_matches_direct_gradient(build_trained_policy(model_type, device=device))


@pytest.mark.parametrize(
    ("context_window", "activation_bytes", "chunk_rows"), [(16, 0, 1), (80, 300_000, 7), (4096, 0, 1000)]
)
def test_gradient_is_independent_of_packing_checkpointing_and_chunking(
    context_window, activation_bytes, chunk_rows, monkeypatch
):
    monkeypatch.setattr(policy_module, "MAX_CPU_ACTIVATION_BYTES", activation_bytes)
    monkeypatch.setattr(policy_module, "CPU_CHUNK_LOGITS", chunk_rows * VOCABULARY_SIZE)
    assert_matches_direct_gradient(
        build_trained_policy(context_window=context_window, temperature=0.7), temperature=0.7
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_bfloat16_gradient_is_close_to_float32(device):
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        policy = LoraPolicy(build_model(initializer_range=0.05).to(dtype), context_window=80)
        policy.move_to_device(device)
        policy.accumulate_gradients(SAMPLES)
        gradients.append(flatten_gradients(policy))
    assert gradients[1].dtype == torch.float32 and torch.cosine_similarity(*gradients, dim=0) > 0.995


def test_reference_logprobs_equal_base_model_logprobs():
    policy, base_model = build_trained_policy(), build_model()
    references = policy.compute_logprobs(ROLLOUTS, use_adapter=False)
    adapted = policy.compute_logprobs(ROLLOUTS, use_adapter=True)
    for rollout, reference in zip(ROLLOUTS, references, strict=True):
        np.testing.assert_allclose(reference, compute_direct_logprobs(base_model, rollout).detach(), atol=1e-4)
    assert np.abs(np.concatenate(references) - np.concatenate(adapted)).mean() > 0.01
    assert_matches_direct_gradient(policy)


def test_first_adam_step_changes_weights_by_the_learning_rate():
    policy = LoraPolicy(build_model(), context_window=80)
    policy.accumulate_gradients(SAMPLES)
    gradient = flatten_gradients(policy)
    before = torch.nn.utils.parameters_to_vector(policy.parameters.values())
    assert policy.step_optimizer(ADAM) == pytest.approx(float(gradient.norm()), rel=1e-4)
    change = torch.nn.utils.parameters_to_vector(policy.parameters.values()) - before
    torch.testing.assert_close(change, -1e-3 * gradient / (gradient.abs() + 1e-8), atol=1e-7, rtol=0)


def test_non_finite_gradient_is_not_applied():
    policy = LoraPolicy(build_model(), context_window=80)
    policy.accumulate_gradients([replace(SAMPLES[-1], advantages=np.full(5, np.nan, np.float32))])
    with pytest.raises(TtmeError, match="gradient norm is nan"):
        policy.step_optimizer(ADAM)
    assert all(parameter.isfinite().all() for parameter in policy.parameters.values())


@pytest.mark.parametrize("pattern", [None, "<[a-f]{9}>"])
def test_sampler_and_trainer_logprobs_match_with_temperature_and_pattern(pattern, tmp_path):
    template = ChatTemplate(write_tokenizer(tmp_path, "qwen3"), date.today())
    policy = build_trained_policy(temperature=0.6, constraints=RegexConstraints(template, VOCABULARY_SIZE))

    async def sample_replies():
        engine = EmbeddedModel(policy.model.get_base_model(), template)
        requests = [Request([5, 6, 7], 20, 0.6, seed, template.stop_tokens, pattern) for seed in range(4)]
        completions = await asyncio.gather(*map(engine.generate_completion, requests))
        await engine.close()
        return completions

    completions = asyncio.run(sample_replies())
    rollouts = [
        Rollout((5, 6, 7), tuple(completion.tokens), (True,) * len(completion.tokens), pattern)
        for completion in completions
    ]
    for completion, logprobs in zip(completions, policy.compute_logprobs(rollouts, use_adapter=True), strict=True):
        np.testing.assert_allclose(logprobs, completion.logprobs, atol=1e-4)


def test_tokens_forced_by_a_pattern_have_zero_gradient(tmp_path):
    template = ChatTemplate(write_tokenizer(tmp_path, "qwen3"), date.today())
    policy = build_trained_policy(constraints=RegexConstraints(template, VOCABULARY_SIZE))
    rollout = Rollout((5, 6), tuple(template.encode_text("abc")), (True,) * 3, "abc")
    result = policy.accumulate_gradients([TrainingSample(rollout, np.zeros(3, np.float32), np.ones(3, np.float32))])
    assert result.logprobs[0].tolist() == [0, 0, 0] and not flatten_gradients(policy).any()


def test_packs_partition_the_rollouts_and_respect_max_tokens():
    packs = list(build_packs(ROLLOUTS, max_tokens=60))
    assert sorted(index for pack in packs for index in pack.indices) == list(range(len(ROLLOUTS)))
    assert all(sum(pack.segment_lengths) <= 60 or len(pack.indices) == 1 for pack in packs)
    assert all(rollout.prompt == pack.prompt for pack in packs for rollout in pack.rollouts)
    assert len(list(build_packs(ROLLOUTS, max_tokens=100))) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_update_after_restore_matches_the_original_policy(device, tmp_path):
    original = build_trained_policy(device=device)
    original.move_to_device("cpu")
    CheckpointDirectory(tmp_path, original, "model").save_checkpoint("000001")
    restored = LoraPolicy(build_model(), context_window=80, seed=1)
    CheckpointDirectory(tmp_path, restored, "model").load_checkpoint("000001")
    for policy in (original, restored):
        policy.move_to_device(device)
        apply_update(policy)
    torch.testing.assert_close(restored.parameters, original.parameters, atol=0 if device == "cpu" else 1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_exported_adapter_loads_and_merges_in_peft(is_tied, tmp_path):
    policy = LoraPolicy(build_model(tie_word_embeddings=is_tied), context_window=80)
    apply_update(policy)
    checkpoints = CheckpointDirectory(tmp_path, policy, "model")
    checkpoints.save_checkpoint("000001")
    checkpoints.export_adapter("000001")
    merged = PeftModel.from_pretrained(
        build_model(tie_word_embeddings=is_tied), tmp_path / "adapter"
    ).merge_and_unload()
    (expected,) = policy.compute_logprobs(ROLLOUTS[-1:], use_adapter=True)
    np.testing.assert_allclose(compute_direct_logprobs(merged, ROLLOUTS[-1]).detach(), expected, atol=1e-4)
    assert any("lm_head" in name for name in policy.parameters) != is_tied
    assert policy.shape.adapter_parameter_count == sum(parameter.numel() for parameter in policy.parameters.values())
    assert policy.shape.parameter_count == pytest.approx(merged.num_parameters(), rel=0.01)


@pytest.mark.parametrize("file_name", ["optimizer.pt", "adapter_model.safetensors"])
def test_corrupt_checkpoint_error_names_the_checkpoint(file_name, tmp_path):
    checkpoints = CheckpointDirectory(tmp_path, build_trained_policy(), "model")
    checkpoints.save_checkpoint("000001")
    path = checkpoints.get_path("000001") / file_name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(TtmeError, match="000001 cannot be read"):
        checkpoints.load_checkpoint("000001")
