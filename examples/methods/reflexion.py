"""One rolling reflection on the last step, which every candidate is told.

A control for TTME: does a single running note do as well as its two memories?

    ttme run tttdiscover --arm examples/methods/reflexion.py
"""

from collections import Counter
from collections.abc import Sequence

from ttme.methods import Brief, Context, Memory, Method, Outcome, Parent, Plan

QUESTION = """\
You advise the authors of programs for this task:
{task}

Your advice so far:
{reflection}

Of their last {total} programs, {valid} were valid. {better} scores are better, and the best so far is {best}.
The commonest failures:
{failures}

The best of these programs:
{program}

Rewrite your advice in at most 120 words: what went wrong, what worked, and what to try next. Give only the advice."""


class Reflexion(Method):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.reflection = context.memory.text

    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        brief = Brief(f"Advice from earlier attempts:\n{self.reflection}" if self.reflection else "")
        return [[brief] * self.context.candidates for _ in parents]

    async def observe(self, step: int, outcomes: Sequence[Outcome], best: float | None) -> None:
        problem = self.context.problem
        valid = [outcome for outcome in outcomes if outcome.score is not None]
        valid.sort(key=lambda outcome: outcome.score or 0.0, reverse=problem.maximize)
        failures = Counter(outcome.error[:200] for outcome in outcomes if outcome.score is None)
        question = QUESTION.format(
            task=problem.statement,
            reflection=self.reflection or "None yet.",
            total=len(outcomes),
            valid=len(valid),
            better="Higher" if problem.maximize else "Lower",
            best=best,
            failures="\n".join(f"- {count} times: {error}" for error, count in failures.most_common(3)) or "None.",
            program=valid[0].code[:6000] if valid else "None was valid.",
        )
        self.reflection = await self.context.ask(step, "reflect", question) or self.reflection

    def state(self) -> Memory:
        return Memory(text=self.reflection)
