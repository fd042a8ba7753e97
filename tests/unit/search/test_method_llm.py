from types import SimpleNamespace

import pytest

from ttme.config.resolution import resolve_settings
from ttme.search.method_llm import MethodPromptBuilder


@pytest.mark.parametrize(
    ("requested", "context_window", "expected"),
    [(800, 8192, 800), (8192, 8192, 2048), (16_384, 8192, 4096), (16_384, 32_768, 16_384)],
)
def test_reply_limit_scales_down_to_server_context_window(requested, context_window, expected):
    overrides = {"framework": "tttdiscover", "model": "served", "context": 32_768, "memory.reply_tokens": requested}
    builder = MethodPromptBuilder(resolve_settings([("", overrides)]), SimpleNamespace(context_window=context_window))
    assert builder.max_reply_tokens == expected
