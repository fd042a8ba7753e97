"""The tags that separate a model's thinking from its answer, and their detection."""

import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkingTags:
    """The delimiters of thinking in one model family's replies."""

    opening_tag: str
    closing_tag: str
    answer_start: re.Pattern[str]
    is_required: bool = False  # if True, a reply without tags has no answer

    def extract_answer(self, reply: str, is_opened_by_prompt: bool = False) -> str | None:
        """Return the text after the thinking in `reply`, or None if the thinking is unfinished."""
        *thoughts, answer = self.answer_start.split(reply)
        if self.opening_tag in answer or (not thoughts and (is_opened_by_prompt or self.is_required)):
            return None
        return answer


def _make_tags(opening_tag: str, closing_tag: str, template: str = "{}") -> ThinkingTags:
    return ThinkingTags(opening_tag, template.format(closing_tag), re.compile(re.escape(closing_tag)))


THINK_TAGS = _make_tags("<think>", "</think>", "\n{}\n\n")
TAG_PAIRS = (
    THINK_TAGS,
    _make_tags("[THINK]", "[/THINK]"),  # Mistral
    _make_tags("<thought>", "</thought>", "\n{}\n\n"),  # EXAONE, and Gemma behind Google's API
    _make_tags("<|channel>thought", "<channel|>"),  # Gemma 4
    _make_tags("<seed:think>", "</seed:think>"),  # Seed-OSS
    _make_tags("◁think▷", "◁/think▷"),  # Kimi-VL
    _make_tags("<thinking>", "</thinking>", "\n{}\n\n"),
)
# gpt-oss may name a format between the channel and its message.
CHANNEL_TAGS = ThinkingTags(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
    re.compile(r"<\|channel\|>final(?: *<\|constrain\|>)?[\w ]{0,40}<\|message\|>"),
    is_required=True,
)
ANY_TAG_PATTERN = re.compile("|".join(f"{re.escape(tag.opening_tag)}|{tag.answer_start.pattern}" for tag in TAG_PAIRS))


def detect_reply_tags(reply: str) -> ThinkingTags:
    """Return the tags that `reply` opens with, or else the tags that it closes: the prompt may have opened them."""
    if (start := reply.lstrip()).startswith("<|channel|>"):
        return CHANNEL_TAGS
    opened = [tags for tags in TAG_PAIRS if start.startswith(tags.opening_tag)]
    closed = (tags for tags in TAG_PAIRS if tags.answer_start.search(reply))
    return opened[0] if opened else next(closed, THINK_TAGS)


def detect_template_tags(template_source: str, added_tokens: Collection[str]) -> ThinkingTags | None:
    """Return the thinking tags that occur in `template_source` or `added_tokens`, or None."""
    for tags in TAG_PAIRS:
        if (closing_tag := tags.closing_tag.strip()) in added_tokens or closing_tag in template_source:
            return tags
    return next((tags for tags in TAG_PAIRS if tags.opening_tag in template_source), None)
