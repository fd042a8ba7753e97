"""Find the text that the model received for each guideline.

The stored prompts are the source, because the way of shortening a guideline depends on the method and on the version of
TTME that made the run.
"""

import re
from collections.abc import Iterator, Mapping

from ttme.store import Store

_OMISSION_PATTERN = re.compile("…| -> ")  # a prompt may omit text at an ellipsis, and a whole part at an arrow
_LIST_MARKER_PATTERN = re.compile(r"^\s*(?:[-*] |\d+[.)] )?")


def find_prompt_texts(store: Store, created_steps: Mapping[str, int]) -> dict[str, str]:
    """Map each guideline in `created_steps` to its text in a later step's prompt. Omit those that are in no prompt."""
    prompt_texts: dict[str, str] = {}
    for step in range(store.candidates.count_started_steps()):
        pending = [text for text, created in created_steps.items() if created < step and text not in prompt_texts]
        prompts = _iter_prompts(store, step)
        while pending and (prompt := next(prompts, None)) is not None:
            prompt_texts |= match_guidelines(pending, prompt)
            pending = [text for text in pending if text not in prompt_texts]
    return prompt_texts


def _iter_prompts(store: Store, step: int) -> Iterator[str]:
    """Yield the distinct prompts of the candidates of `step`."""
    digests = set()
    for candidate in store.candidates.list_candidates(step):
        for call in store.calls.list_candidate_calls(candidate.id)[:1]:
            if call.prompt not in digests:
                digests.add(call.prompt)
                yield store.blobs.get_text(call.prompt)


def match_guidelines(guidelines: list[str], prompt: str) -> dict[str, str]:
    """Map each of `guidelines` that `prompt` contains, whole or shortened, to its text there."""
    prompt = prompt.replace("\u200b", "")  # inserted into special tokens
    lines = [_LIST_MARKER_PATTERN.sub("", line) for line in prompt.splitlines() if _OMISSION_PATTERN.search(line)]
    matches = {
        text: text if text in prompt else max((_match_shortened(text, line) for line in lines), key=len, default="")
        for text in guidelines
    }
    return {text: match for text, match in matches.items() if match}


def _match_shortened(text: str, line: str) -> str:
    """Return the start of `line` that is `text` with omissions, or "". A chat template's tokens may follow it."""
    *parts, tail = _OMISSION_PATTERN.split(line)
    if not parts or not parts[0] or not text.startswith(parts[0]):
        return ""
    offset = 0
    for part in parts:
        if (index := text.find(part, offset)) < 0:
            return ""
        offset = index + len(part)
    head = line[: len(line) - len(tail)]
    if head.endswith("…"):
        return head
    return next((head + tail[:size] for size in range(len(tail), 0, -1) if text.endswith(f" -> {tail[:size]}")), "")
