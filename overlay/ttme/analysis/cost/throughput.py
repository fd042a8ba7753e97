"""Call lengths, program durations and server throughput: assumed, or measured on an earlier run."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ttme.analysis.cost.resource_usage import (
    END_COLUMN,
    PROMPT_COLUMN,
    REPLY_COLUMN,
    START_COLUMN,
    ResourceUsage,
    compute_busy_seconds,
)
from ttme.core.framework_defaults import load_framework_defaults
from ttme.exceptions import UsageError
from ttme.store import Store

# Mean tokens of a call. The prompts and the thinking are assumed, for a paper task. The answers are SmolLM3-3B's.
GENERATION_PROMPT_TOKENS = 3000
MEMORY_CALL_TOKENS = {  # prompt, reply including thinking, answer only
    "select": (4000, 1200, 10),
    "adapt": (3500, 1000, 70),
    "distill": (4000, 1500, 220),
    "extract": (6000, 1500, 140),
    "group": (6000, 3000, 80),
    "consolidate": (2500, 2000, 300),
    "propose": (3000, 1000, 50),
}
ANSWER_SHARE = 0.1  # fraction of a candidate's reply
PROMPT_OVERHEAD_TOKENS = 300  # added to the statement and program of a user task
ANSWER_OVERHEAD_TOKENS = 400  # added to the rewritten program, unless the reply is constrained to one code block
CHARS_PER_TOKEN = 3.5
GPU_TOKENS_PER_S = 3000  # for an 8B model
SEQUENCE_TOKENS_PER_S = 120
CPU_TOKENS_PER_S = 80  # for the demo model
DEMO_WEIGHT_COUNT = 0.36e9
PAPER_WEIGHT_COUNT = 7.6e9
GPU_TRAINING_FLOPS_PER_S = 250e12
CORE_TRAINING_FLOPS_PER_S = 50e9
SERVER_TRAINING_TOKENS_PER_S = 5000
PREFILL_SPEEDUP = 8
FAST_PROGRAM_SECONDS = 4.0
USER_TASK_SLOW_SHARE = 0.05


class UserTaskTexts(NamedTuple):
    """The texts of a user task, which determine the length of its calls."""

    statement: str
    program: str


@dataclass(frozen=True, kw_only=True)
class ThroughputProfile:
    """The call lengths, rates and durations that a cost estimate is based on."""

    tokens_per_call: dict[str, tuple[int, int]]  # prompt and reply tokens, by operation
    max_reply_ratio: float  # the length of a step's longest reply divided by the mean
    tokens_per_s: float  # generated tokens, summed over concurrent replies
    sequence_tokens_per_s: float
    prefill_tokens_per_s: float
    mean_program_seconds: float
    max_program_seconds: float  # the slowest program of a step
    assumptions: list[str]  # sentences for the user
    training_tokens_per_s: float = SERVER_TRAINING_TOKENS_PER_S  # including prompt tokens

    @classmethod
    def from_settings(
        cls, settings: dict[str, Any], tokens_per_s: float, rate_source: str, task_texts: UserTaskTexts | None = None
    ) -> Self:
        defaults = load_framework_defaults()[settings["framework"]]
        budget = settings["budget"]
        is_paper_task = settings["task"] in defaults.budgets
        slow_share = defaults.share_using_full_budget if is_paper_task else USER_TASK_SLOW_SHARE
        fast_seconds = min(FAST_PROGRAM_SECONDS if is_paper_task else 0.5, budget)
        slow_count = slow_share * settings["parents"] * settings["candidates"]  # expected in each step
        tokens = {name: _estimate_call_tokens(settings, name, task_texts) for name in ("generate", *MEMORY_CALL_TOKENS)}
        reply_tokens = tokens["generate"][1]
        return cls(
            tokens_per_call=tokens,
            max_reply_ratio=min(3, (settings.get("reply_tokens") or settings["context"]) / reply_tokens),
            tokens_per_s=tokens_per_s,
            sequence_tokens_per_s=min(SEQUENCE_TOKENS_PER_S, tokens_per_s / 2),
            prefill_tokens_per_s=PREFILL_SPEEDUP * tokens_per_s,
            mean_program_seconds=slow_share * budget + (1 - slow_share) * fast_seconds,
            max_program_seconds=max(budget * min(slow_count, 1), fast_seconds),
            assumptions=[
                f"The model gives {tokens_per_s:,.{int(tokens_per_s < 10)}f} tokens a second ({rate_source}).",
                f"A candidate is {reply_tokens:,} tokens. {slow_share:.0%} of programs use their whole budget.",
            ],
        )

    def calibrate_from_run(self, pilot_store: Store, budget: float) -> "ThroughputProfile":
        """Return a copy with the values measured on `pilot_store`. The measured token rate includes prefill time."""
        tables = ResourceUsage.from_store(pilot_store).rows_by_operation
        seconds_by_step = [
            [candidate.seconds for candidate in pilot_store.candidates.list_candidates(step)]
            for step in range(pilot_store.steps.finished_count)
        ]
        if "generate" not in tables or not seconds_by_step:
            raise UsageError(f"{pilot_store.directory} has finished no step, so nothing can be measured on it.")
        calls = np.vstack([table for name, table in tables.items() if name != "train"])
        starts, ends, replies = calls[:, START_COLUMN], calls[:, END_COLUMN], calls[:, REPLY_COLUMN]
        rate = replies.sum() / max(compute_busy_seconds(starts, ends), 1e-3)
        sequence_rates = replies / np.maximum(ends - starts, 1e-3)
        totals = pilot_store.calls.get_totals().items()
        tokens = {name: (total.prompt // total.calls, max(total.reply // total.calls, 1)) for name, total in totals}
        scale = budget / pilot_store.metadata.settings["budget"]
        training_rate = self.training_tokens_per_s
        if (updates := tables.get("train")) is not None:
            training_seconds = (updates[:, END_COLUMN] - updates[:, START_COLUMN]).sum()
            training_rate = float(updates[:, PROMPT_COLUMN].sum() / training_seconds)
        return ThroughputProfile(
            tokens_per_call=self.tokens_per_call | tokens,
            max_reply_ratio=float(np.quantile(tables["generate"][:, REPLY_COLUMN], 0.98)) / tokens["generate"][1],
            tokens_per_s=max(float(rate), 1e-3),
            sequence_tokens_per_s=max(float(np.quantile(sequence_rates, 0.9)), 1e-3),
            prefill_tokens_per_s=np.inf,
            training_tokens_per_s=training_rate,
            mean_program_seconds=scale * float(np.mean(np.concatenate(seconds_by_step))),
            max_program_seconds=scale * float(np.mean(list(map(max, seconds_by_step)))),
            assumptions=[
                f"As measured on {pilot_store.directory}: {rate:,.0f} tokens a second, "
                f"{tokens['generate'][1]:,} a candidate, and its programs' share of their budget. "
                "If it did not saturate the server, the time is an overestimate."
            ],
        )


def _estimate_call_tokens(
    settings: dict[str, Any], operation: str, task_texts: UserTaskTexts | None
) -> tuple[int, int]:
    program = round(len(task_texts.program) / CHARS_PER_TOKEN) if task_texts else 0
    if operation == "generate":
        prompt, reply = GENERATION_PROMPT_TOKENS, load_framework_defaults()[settings["framework"]].typical_reply_tokens
        overhead = 0 if settings.get("constrain") else ANSWER_OVERHEAD_TOKENS
        answer = program + overhead if task_texts else round(reply * ANSWER_SHARE)
        reply += program
        section = settings
    else:
        prompt, reply, answer = MEMORY_CALL_TOKENS[operation]
        section = settings["memory"]
    if isinstance(section.get("thinking"), int):
        reply = min(reply, section["thinking"] + answer)
    elif section.get("thinking") == "off" or settings.get("constrain"):
        reply = answer
    if task_texts:
        task_prompt = len(task_texts.statement) / CHARS_PER_TOKEN + program + PROMPT_OVERHEAD_TOKENS
        prompt = round(prompt * task_prompt / GENERATION_PROMPT_TOKENS)
    reply = max(min(reply, (section.get("reply_tokens") or settings["context"]) // 2, settings["context"] // 2), 1)
    return min(prompt, settings["context"] - reply), reply
