import numpy as np
import pytest

from tests.support.synthetic import QWEN3_8B, write_run
from ttme.analysis.cost.estimate import estimate_run_cost
from ttme.analysis.cost.flops import Architecture
from ttme.analysis.cost.resource_usage import ResourceUsage, compute_busy_seconds
from ttme.analysis.cost.throughput import ThroughputProfile
from ttme.config.resolution import resolve_settings
from ttme.store import open_store

GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 201088,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
}
LOCAL_TTT = {"arm": "ttt", "training.backend": "local"}  # training.backend=auto would import Tinker's SDK


def estimate_cost(model_config=None, core_count=96, tokens_per_second=24_000, **overrides):
    settings = resolve_settings([("", {"framework": "tttdiscover", "task": "erdos"} | overrides)]).to_record()
    profile = ThroughputProfile.from_settings(settings, tokens_per_second, "")
    return estimate_run_cost(settings, model_config, profile, core_count)


def test_dense_model_flops_match_formula():
    model = Architecture.from_config(QWEN3_8B)
    layer_weights = 36 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 12288)  # Q and O; K and V; the MLP
    head_weights = 4096 * 151936
    assert model.layer_weight_count == layer_weights == 6_945_767_424
    # 1,000 prompt tokens, 600 of them cached, and 200 generated: positions 601 to 1,200.
    attention = 36 * 4 * 4096 * sum(range(601, 1201))
    expected = 2 * layer_weights * 600 + 2 * head_weights * 200 + attention
    assert model.count_inference_flops(1000, 600, 200) == expected == 8_902_534_758_400

    linear, attention = 2 * (layer_weights + head_weights) * 100, 36 * 4 * 4096 * 5050
    assert model.count_training_flops([100], is_lora=False, reference_passes=0) == 3 * linear + 3 * attention
    assert model.count_training_flops([100, 100], is_lora=True, reference_passes=1) == 2 * (3 * linear + 4 * attention)


def test_mixture_of_experts_flops_match_formula():
    model = Architecture.from_config(GPT_OSS_120B)
    layer_weights = 36 * (2 * 2880 * 4096 + 2 * 2880 * 512 + 2880 * 128 + 4 * 3 * 2880 * 2880)  # router; 4 experts
    head_weights = 2880 * 201088
    assert model.layer_weight_count + model.head_weight_count == layer_weights + head_weights == 5_131_100_160
    positions = range(101, 1201)
    attention = 18 * 4 * 4096 * (sum(positions) + sum(min(position, 128) for position in positions))
    assert model.count_inference_flops(1000, 100, 200) == 2 * layer_weights * 1100 + 2 * head_weights * 200 + attention


@pytest.mark.parametrize(
    "config",
    [
        None,
        {},
        QWEN3_8B | {"model_type": "mamba"},
        QWEN3_8B | {"hidden_size": None},
        QWEN3_8B | {"layer_types": ["linear_attention"] * 36},
        GPT_OSS_120B | {"layer_types": None},
    ],
)
def test_unknown_architecture_has_no_flops_estimate(config):
    result = estimate_cost(config, **LOCAL_TTT)
    assert result.flops is None and result.tokens > 0


def test_estimate_depends_on_arm_and_token_limits():
    def count_calls(**overrides):
        return {name: cost.calls for name, cost in estimate_cost(**overrides).operations.items()}

    assert count_calls(arm="none") == {"generate": 25_600}
    assert count_calls(arm="guidelines") == {"generate": 25_600, "distill": 25}
    assert count_calls(**LOCAL_TTT) == {"generate": 25_600, "train": 50}
    assert count_calls(arm="strategies") == {
        "generate": 25_600,
        "select": 384,
        "adapt": 384,
        "propose": 16,
        "extract": 600,
        "group": 25,
        "consolidate": 150,
    }
    costs = estimate_cost(context=2048, reply_tokens=300, **{"memory.reply_tokens": 100}).operations
    assert costs["generate"].reply_tokens == 25_600 * 150
    assert costs["extract"].prompt_tokens + costs["extract"].reply_tokens == 600 * 2048


def test_estimate_is_close_to_paper_cost():
    assert 3e18 < estimate_cost(QWEN3_8B).flops < 6e18
    tinker_flops, local_flops = (
        estimate_cost(QWEN3_8B, arm="ttt", **{"training.backend": name}).flops for name in ("tinker", "local")
    )
    assert 1.5e19 < tinker_flops < 3.5e19
    assert tinker_flops / 2 < local_flops < tinker_flops  # the local back end computes each shared prompt once


def test_estimated_time_is_determined_by_bottleneck():
    assert estimate_cost(core_count=2).seconds == pytest.approx(25_600 * 462.16 / 2, rel=0.01)
    assert estimate_cost(core_count=512, tokens_per_second=100, arm="none").seconds == pytest.approx(
        25_600 * 6600 / 100, rel=0.1
    )
    assert 50 * 1000 < estimate_cost(core_count=512).seconds < 50 * 1600


def test_busy_seconds_is_length_of_interval_union():
    assert compute_busy_seconds(np.array([10.0, 0, 1, 4]), np.array([12.0, 5, 2, 7])) == 9
    assert compute_busy_seconds(np.array([]), np.array([])) == 0


def test_prefix_cache_is_assumed_if_never_reported(tmp_path):
    with open_store(write_run(tmp_path / "run", arm="ttt", steps=2, parents=1)) as store:
        assert not ResourceUsage.from_store(store).is_cache_assumed
        store.db.execute_sql("UPDATE calls SET cached_tokens = NULL")
        usage = ResourceUsage.from_store(store)
    assert usage.is_cache_assumed
    assert usage.get_cost("generate", 2).cached_tokens == 2 * 7 * 3000
    expected_flops = Architecture.from_config(QWEN3_8B).count_training_flops([9600] * 8, True, 1)
    assert usage.get_cost("train", 1).flops == expected_flops
    assert usage.get_cumulative_cost("FLOPs", 2)[-1] == pytest.approx(usage.get_cost("total", 2).flops)


def test_missing_cached_tokens_are_zero_if_any_call_reports_them(tmp_path):
    with open_store(write_run(tmp_path / "run")) as store:
        store.db.execute_sql("UPDATE calls SET cached_tokens = CASE WHEN candidate = '0-1' THEN 5 END")
        usage = ResourceUsage.from_store(store)
    assert (usage.get_cost("total", 99).cached_tokens, usage.is_cache_assumed) == (5, False)
