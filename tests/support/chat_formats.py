"""Byte-level tokenizers with the special tokens and chat formats of the paper's models."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
HARMONY = (
    "<|start|>system<|message|>{{ strftime_now('%Y-%m-%d') }} Reasoning: {{ reasoning_effort }}<|end|>"
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
DEEPSEEK = "<|bos|>{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"
SMOLLM3 = "<|im_start|>system\nMode: {{ '/no_think' if enable_thinking is false else '/think' }}\n" + CHATML
FORMATS = {
    "smollm3": (SMOLLM3, ["<|im_end|>", "<|im_start|>", "<think>", "</think>"]),
    "qwen3": (CHATML, ["<|im_end|>", "<|im_start|>", "<think>", "</think>"]),
    "gpt-oss": (HARMONY, ["<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"]),
    "deepseek": (DEEPSEEK, ["<|eos|>", "<|bos|>", "<|system|>", "<|user|>", "<|assistant|>", "<think>", "</think>"]),
}


def write_tokenizer(directory, family):
    template, special_tokens = FORMATS[family]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token, special="think" not in token) for token in special_tokens])
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special_tokens[0], "chat_template": template}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory
