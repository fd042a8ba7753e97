"""A fake `MethodLLM` and test data, to run a method without a framework, a server or a store."""

import asyncio
import random
from dataclasses import replace

from tests.support import fake_llm
from ttme.methods import TTME, Context, Memory, Operations, Outcome, Parent, Problem, Strategy
from ttme.methods.queries import QueryRunner
from ttme.methods.settings import MemorySettings
from ttme.methods.types import TruncatedReplyError
from ttme.runs.prompts import load_templates

PROBLEM = Problem("Make x large.", maximize=True, budget=7.0)
PARENT = Parent("p", "x = 1", 1.0)


class FakeMethodLLM:
    """Records requests and events, and returns scripted replies.

    `replies` maps an operation to a string, or to a function of the request. None raises TruncatedReplyError.
    """

    def __init__(self, max_prompt_tokens=10**6, jitter_rng=None, settings=None, **replies):
        self.max_prompt_tokens, self.jitter_rng, self.replies = max_prompt_tokens, jitter_rng, replies
        self.requests = []
        self.events = []
        self.context = Context(
            problem=PROBLEM,
            steps=10,
            candidates=4,
            seed=0,
            settings=MemorySettings(**settings or {}),
            history=False,
            memory=Memory(),
            prompts=load_templates(None),
            query_runner=QueryRunner(self),
            create_task=asyncio.ensure_future,
        )
        self.operations = Operations(self.context)

    def count_tokens(self, prompt):
        return len(prompt)

    async def send_request(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.jitter_rng.random() / 500 if self.jitter_rng else 0)
        if request.operation in self.replies:
            reply = self.replies[request.operation]
            if (reply := reply(request) if callable(reply) else reply) is None:
                raise TruncatedReplyError("it ran out of tokens")
            return reply
        rng = random.Random(f"{request.step}{request.operation}{request.subject}")
        return fake_llm.generate_answer(request.prompt, rng)

    async def record_event(self, step, kind, subject, detail):
        self.events.append((kind, subject))

    def get_requests(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def create_method(self, strategy_count=0, method_class=TTME, disabled_memory=None, **context_fields):
        context = replace(self.context, memory=Memory(strategies=make_strategies(strategy_count)), **context_fields)
        return method_class(context, is_state_complete=True, **{disabled_memory: False} if disabled_memory else {})


def make_strategies(count):
    return tuple(Strategy(f"s{n}", f"family {n}", f"summary {n} " * 30, f"entry {n}", ()) for n in range(1, count + 1))


def make_outcome(index, parent=PARENT, score=2.0, code=None):
    """Return an outcome that by default changes the code of PARENT and improves its score."""
    return Outcome(f"0-{index}", parent, code or f"x = {index + 2}", score)
