"""A model's text format: its tokenizer, its chat template and its stop tokens."""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from ttme.exceptions import TtmeError
from ttme.inference.hub import get_model_version, read_config
from ttme.inference.thinking import CHANNEL_TAGS, THINK_TAGS, detect_template_tags
from ttme.inference.types import Messages, Prompt
from ttme.utils.text import collapse_whitespace, escape_matches, truncate_text

ModelFamily = Literal["gpt-oss", "qwen3", "other"]

_STRFTIME_NOW_PATTERN = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_QWEN3_TURN = "<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n"


class ChatTemplate:
    """Turns messages into a model's tokens, and its tokens back into text."""

    def __init__(self, directory: Path, prompt_date: date) -> None:
        self.directory = directory
        self.prompt_date = prompt_date
        self.model_version = get_model_version(directory)
        self.tokenizer = _load_tokenizer(directory)
        # The date is fixed, because a resumed run must send the same prompts.
        source = self.tokenizer.get_chat_template()
        self._source = _STRFTIME_NOW_PATTERN.sub(lambda call: repr(prompt_date.strftime(call[2])), source)
        added_tokens = self.tokenizer.get_added_vocab()
        control_tokens = [token for token in added_tokens if token.strip() and len(token) > 1]
        self._control_tokens = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")
        self.family = self._detect_family(added_tokens)
        tags = CHANNEL_TAGS if self.family == "gpt-oss" else detect_template_tags(self._source, added_tokens)
        self.thinking_tags = tags or THINK_TAGS
        self.can_think = tags is not None
        self.stop_tokens = self._find_stop_tokens(added_tokens)
        # The candidates of one parent share a prompt.
        self.encode_text = lru_cache(maxsize=256)(self._encode_text)
        self.decode_prompt = lru_cache(maxsize=256)(self.decode_tokens)

    def escape_control_tokens(self, text: str) -> str:
        """Audited as "Control tokens" (prompt): control tokens in program or model output are escaped in prompts."""
        return escape_matches(self._control_tokens, text)

    def render_prompt(self, prompt: Prompt) -> str:
        options: dict[str, Any] = {"reasoning_effort": prompt.reasoning_effort}
        if prompt.thinking is not None:
            options |= dict.fromkeys(("enable_thinking", "thinking"), prompt.thinking != "off")
        text = self._apply_template(prompt.messages, **options)
        tags = self.thinking_tags
        if prompt.thinking != "off" or not self.can_think or text.rstrip().endswith(tags.closing_tag.strip()):
            return text
        # This template has no option that disables thinking, so the prompt ends with an empty thinking block.
        if tags is CHANNEL_TAGS:
            return text + tags.opening_tag + tags.closing_tag
        opening_tag = "" if text.rstrip().endswith(tags.opening_tag) else f"{tags.opening_tag}\n"
        return text + opening_tag + tags.closing_tag

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)

    def extract_answer(self, prompt: str, reply: str) -> str | None:
        """Return `reply` without its thinking and its stop token, or None if the thinking is unfinished."""
        for stop_token in self.stop_tokens:
            reply = reply.removesuffix(self.decode_tokens([stop_token]))
        tags = self.thinking_tags
        if prompt.endswith(tags.closing_tag):
            return reply
        return tags.extract_answer(reply, is_opened_by_prompt=prompt.rstrip().endswith(tags.opening_tag))

    def _encode_text(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def _apply_template(self, messages: Messages, **options: Any) -> str:
        escaped = [message | {"content": self.escape_control_tokens(message["content"])} for message in messages]
        return self.tokenizer.apply_chat_template(
            escaped, chat_template=self._source, tokenize=False, add_generation_prompt=True, **options
        )

    def _detect_family(self, added_tokens: dict[str, int]) -> ModelFamily:
        """Check model_type too, because other models reuse the control tokens of gpt-oss and Qwen3."""
        model_type = (read_config(self.directory) or {}).get("model_type")
        if model_type in (None, "gpt_oss") and {"<|channel|>", "<|return|>"} <= added_tokens.keys():
            return "gpt-oss"
        may_be_qwen3 = model_type in (None, "qwen3", "qwen3_moe") and "enable_thinking" in self._source
        if may_be_qwen3 and self._apply_template([{"role": "user", "content": "x"}]) == _QWEN3_TURN:
            return "qwen3"
        return "other"

    def _find_stop_tokens(self, added_tokens: dict[str, int]) -> list[int]:
        """Return the stop token ids, starting with the end-of-turn token."""
        end_of_turn = {"gpt-oss": "<|return|>", "qwen3": "<|im_end|>"}.get(self.family, self.tokenizer.eos_token)
        declared = (read_config(self.directory, "generation_config.json") or {}).get("eos_token_id")
        declared_ids = declared if isinstance(declared, list) else [declared]
        stop_ids = [added_tokens.get(end_of_turn, self.tokenizer.eos_token_id), *declared_ids]
        return [token for token in dict.fromkeys(stop_ids) if token is not None]


def _load_tokenizer(directory: Path) -> Any:
    import transformers

    # The class that a model declares may rebuild its tokenizer wrongly: R1-Qwen3-8B's drops every space.
    has_tokenizer_json = (directory / "tokenizer.json").is_file()
    loader = transformers.PreTrainedTokenizerFast if has_tokenizer_json else transformers.AutoTokenizer
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it warns that this is not the declared class
    try:
        tokenizer = loader.from_pretrained(directory)
    except (OSError, ValueError) as error:
        cause = truncate_text(collapse_whitespace(str(error)), 300)
        raise TtmeError(f"{directory} holds no usable tokenizer: {cause}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not tokenizer.chat_template:
        raise TtmeError(f"{directory} has no chat template. Use an instruction-tuned model.")
    return tokenizer
