import pytest

from ttme.exceptions import TtmeError
from ttme.training.resources import ModelShape


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gpt_oss"}, "this model is gpt_oss.*training.backend=tinker"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantized llama"),
        ({"model_type": "mistral", "sliding_window": 4096}, "--set context=4096"),
    ],
)
def test_unsupported_model_is_rejected(config, expected):
    with pytest.raises(TtmeError, match=expected):
        ModelShape.from_config(config, context_window=32_768)
