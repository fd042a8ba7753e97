import pytest

from ttme.inference.thinking import CHANNEL_TAGS, THINK_TAGS


def test_answer_is_the_text_after_finished_thinking():
    assert THINK_TAGS.extract_answer("draft</think>answer") == "answer"
    assert THINK_TAGS.extract_answer("<think>draft") is None
    assert THINK_TAGS.extract_answer("draft", is_opened_by_prompt=True) is None
    assert CHANNEL_TAGS.extract_answer("<|channel|>analysis<|message|>draft") is None


@pytest.mark.parametrize("header", ["final", "final <|constrain|>json", "final<|constrain|>JSON", "final json"])
def test_final_channel_header_may_name_a_format(header):
    reply = f"<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>{header}<|message|>{{}}"
    assert CHANNEL_TAGS.extract_answer(reply) == "{}"
