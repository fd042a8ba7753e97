"""A loopback server that simulates a workload's generation and evaluation times, divided by a speedup factor."""

import asyncio
import heapq
import itertools
import json
import random
import re
import time
from dataclasses import dataclass
from functools import lru_cache

from aiohttp import web

from tests.support import fake_llm
from tests.support.server import ScriptedServer


@dataclass(frozen=True)
class Workload:
    """Sizes and budgets are the paper's. Token counts and rates are assumptions."""

    framework: str
    task: str
    parent_count: int
    candidate_count: int
    median_tokens: int
    max_tokens: int
    budget_seconds: float
    full_budget_fraction: float
    fast_program_seconds: float
    evaluation_slots: int
    sigma: float = 0.45


WORKLOADS = {
    "thetaevolve": Workload("thetaevolve", "ac3", 32, 16, 7000, 16384, 60, 0.3, 3, 128),
    "tttdiscover": Workload("tttdiscover", "erdos", 8, 64, 6000, 26000, 1000, 0.46, 5, 512),
}
TOKENS_PER_SECOND, SEQUENCE_TOKENS_PER_SECOND = 24_000, 120
MEMORY_TOKENS = {"select": 1200, "adapt": 1000, "distill": 1500, "extract": 1500, "group": 3000, "consolidate": 2000}
PREFILL_TOKENS_PER_SECOND = 200_000
CACHE_BLOCK_TOKENS = 16
FAMILY_COUNTS = (12, 40)
FAMILIES_PER_UPDATE = 6


def generate_simulated_answer(prompt, rng):
    """Return `fake_llm`'s answer, except that Select prefers an unselected family and Group uses existing families."""
    if (operation := fake_llm.detect_operation(prompt)) not in ("select", "group"):
        return fake_llm.generate_answer(prompt, rng)
    family_ids = re.findall(r"^- (s\d+):", prompt, re.MULTILINE)
    if operation == "select":
        selected_ids = re.findall(r"s\d+", prompt.partition("# Taken")[2].partition("\n\n")[0])
        return json.dumps(
            {"method_ids": [rng.choice([name for name in family_ids if name not in selected_ids] or family_ids)]}
        )
    families = itertools.cycle(rng.sample(family_ids, FAMILIES_PER_UPDATE))
    notes = re.findall(r"^# Note (\d+)", prompt, re.MULTILINE)
    return json.dumps({"assignments": [{"note": int(n), "family": next(families)} for n in notes]})


class SimulatedServer(ScriptedServer):
    """Generates min(per-sequence rate, total rate / running sequences). Simulated lengths set only the latency."""

    def __init__(self, model_directory, workload, speedup, should_delay_evaluation):
        super().__init__(model_directory)
        self.workload = workload
        self.speedup = speedup
        self.should_delay_evaluation = should_delay_evaluation
        self.generate_answer = generate_simulated_answer
        self.generated_tokens = 0
        self._cached_prefixes = set()
        self._prefill_end_time = 0.0
        self._decode_cached = lru_cache(512)(super().decode_tokens)
        self._evaluation_semaphore = asyncio.Semaphore(workload.evaluation_slots)
        self._running = []  # a heap, keyed by the `_progress_tokens` at which each sequence ends
        self._sequence_counter = itertools.count()
        self._progress_tokens, self._last_update_time, self._timer = 0.0, time.monotonic(), None

    def decode_tokens(self, tokens):
        return self._decode_cached(tuple(tokens))

    def get_routes(self):
        return [*super().get_routes(), web.get("/evaluate/{seed}", self._handle_evaluate)]

    async def simulate_latency(self, body, tokens):
        self.requests.clear()
        workload, operation = self.workload, fake_llm.detect_operation(self.decode_tokens(body["prompt"]))
        sampled_length = workload.median_tokens * random.Random(body["seed"] + 1).lognormvariate(0, workload.sigma)
        length = (
            round(min(sampled_length, workload.max_tokens)) if operation == "generate" else MEMORY_TOKENS[operation]
        )
        self.generated_tokens += length
        await self._simulate_prefill(body["prompt"])
        self._advance_progress()
        finished = asyncio.Event()
        heapq.heappush(self._running, (self._progress_tokens + length, next(self._sequence_counter), finished))
        self._advance_progress()
        await finished.wait()

    async def _simulate_prefill(self, prompt):
        """Prefill one prompt at a time. Blocks in the prefix cache take no time."""
        prefix_hash = uncached_tokens = 0
        for start in range(0, len(prompt), CACHE_BLOCK_TOKENS):
            prefix_hash = hash((prefix_hash, *prompt[start : start + CACHE_BLOCK_TOKENS]))
            uncached_tokens += CACHE_BLOCK_TOKENS * (prefix_hash not in self._cached_prefixes)
            self._cached_prefixes.add(prefix_hash)
        now = time.monotonic()
        self._prefill_end_time = (
            max(self._prefill_end_time, now) + uncached_tokens / PREFILL_TOKENS_PER_SECOND / self.speedup
        )
        await asyncio.sleep(self._prefill_end_time - now)

    def _get_token_rate(self):
        return min(SEQUENCE_TOKENS_PER_SECOND, TOKENS_PER_SECOND / max(len(self._running), 1)) * self.speedup

    def _advance_progress(self):
        now = time.monotonic()
        self._progress_tokens += (now - self._last_update_time) * self._get_token_rate()
        self._last_update_time = now
        while self._running and self._running[0][0] <= self._progress_tokens + 1e-6:
            heapq.heappop(self._running)[2].set()
        if self._timer:
            self._timer.cancel()
        if self._running:
            self._timer = self._loop.call_later(
                (self._running[0][0] - self._progress_tokens) / self._get_token_rate(), self._advance_progress
            )

    async def _handle_evaluate(self, request):
        workload = self.workload
        is_slow = random.Random(request.match_info["seed"]).random() < workload.full_budget_fraction
        if self.should_delay_evaluation:
            async with self._evaluation_semaphore:
                await asyncio.sleep(
                    (workload.budget_seconds if is_slow else workload.fast_program_seconds) / self.speedup
                )
        return web.Response()
