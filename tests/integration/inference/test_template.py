import json
from datetime import date

import pytest

from tests.support.chat_formats import FORMATS, write_tokenizer
from ttme.inference.template import ChatTemplate
from ttme.inference.types import Prompt

MESSAGES = [{"role": "user", "content": "Hello"}]


def load_template(model_directory):
    return ChatTemplate(model_directory, date(2026, 1, 1))


def test_family_detection_checks_both_tokenizer_and_model_type(model_directories, tmp_path):
    families = {name: load_template(model_directories[name]).family for name in FORMATS}
    assert families == {"qwen3": "qwen3", "gpt-oss": "gpt-oss", "deepseek": "other", "smollm3": "other"}
    llama_directory = write_tokenizer(tmp_path, "qwen3")
    (llama_directory / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert load_template(llama_directory).family == "other"


@pytest.mark.parametrize("name", FORMATS)
def test_thinking_off_closes_the_thinking_tag_in_the_prompt(model_directories, name):
    template = load_template(model_directories[name])
    text = template.render_prompt(Prompt(MESSAGES, None, "off"))
    assert text.rstrip().endswith(template.thinking_tags.closing_tag.strip())
    assert template.extract_answer(text, "Hi" + template.decode_tokens(template.stop_tokens)) == "Hi"
    assert (
        template.render_prompt(Prompt(MESSAGES, None, "on")) == template.render_prompt(Prompt(MESSAGES, None)) != text
    )
