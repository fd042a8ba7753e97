"""The FLOP count of a training step."""

import numpy as np
import pytest

from ttme.analysis.cost.flops import Architecture

QWEN3_8B_CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}


def test_training_flops_count_a_shared_prompt_once():
    model = Architecture.from_config(QWEN3_8B_CONFIG)
    forward_flops = model.count_inference_flops(3000, [0, 3000], 6600).sum()
    sequence_flops, prompt_flops = model.count_attention_flops(np.array([9600.0, 3000.0]))
    expected = 3 * forward_flops + 2 * sequence_flops - prompt_flops
    assert model.count_training_flops([9600] * 2, True, 1, [0, 3000], 3000) == pytest.approx(expected)
