"""The GPU groups, CPU cores and configuration overrides of managed vLLM servers."""

import json
import math
import os

import pytest

from ttme.analysis.cost.flops import Architecture
from ttme.inference import placement
from ttme.inference.managed_vllm import build_rope_override


@pytest.mark.parametrize(
    ("weight_gigabytes", "head_count", "gpu_count", "expected_sizes"),
    [
        (16, 32, 8, [1] * 8),
        (65, 64, 4, [2, 2]),
        (65, 64, 3, [2]),
        (65, 64, 1, [1]),
        (500, 15, 4, [1] * 4),
        (1, 9, 0, [0]),
    ],
)
def test_gpu_groups_are_minimal_and_divide_the_head_count(
    weight_gigabytes, head_count, gpu_count, expected_sizes, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": head_count}))
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {"total_size": weight_gigabytes * 10**9}})
    )
    monkeypatch.setattr(
        placement, "list_gpus", lambda: [placement.Gpu(str(n), "H100", 80 * 2**30) for n in range(gpu_count)]
    )
    assert [len(group) for group in placement.partition_gpus(tmp_path)] == expected_sizes


@pytest.mark.parametrize(("core_count", "expected"), [(64, 58), (8, 4), (1, 1)])
def test_program_cores_exclude_server_cores(core_count, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count))
    assert placement.count_program_cores([["gpu"], ["gpu"]]) == expected


def test_rope_override_preserves_the_yarn_attention_scale(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 1 / (1 + 0.1 * math.log(4))}
    (tmp_path / "config.json").write_text(json.dumps({"rope_scaling": rope, "rope_theta": 10**6}))
    assert json.loads(build_rope_override(tmp_path)) == {
        "rope_parameters": rope | {"rope_theta": 10**6, "attention_factor": 1}
    }
    (tmp_path / "config.json").write_text(json.dumps({"rope_scaling": {"rope_type": "yarn", "factor": 32}}))
    assert build_rope_override(tmp_path) is None


def test_multimodal_model_uses_its_text_config(tmp_path):
    sizes = {
        "hidden_size": 64,
        "num_attention_heads": 8,
        "num_hidden_layers": 2,
        "intermediate_size": 9,
        "vocab_size": 9,
    }
    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral", **sizes}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 140e9}}))
    gpus = [placement.Gpu(str(index), "H100", 80 * 2**30) for index in range(8)]
    assert list(map(len, placement.partition_gpus(tmp_path, gpus))) == [4, 4]
    assert Architecture.from_config(config).head_weight_count == 64 * 9
