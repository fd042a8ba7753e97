"""The `stop.*` rules, which are checked between steps and end a search before its last step."""

from dataclasses import dataclass

from ttme.config.settings import StopSettings
from ttme.methods.types import is_better_score
from ttme.store import Store


class StopSearch(Exception):
    """Raised to exit upstream's loop, which supports only a fixed step count."""


@dataclass(frozen=True)
class StopReason:
    """The name of the rule that ended a search, and its explanation."""

    rule: str
    reason: str


def count_used_tokens(store: Store) -> int:
    return sum(totals.prompt + totals.reply for totals in store.calls.get_totals().values())


def find_stop_reason(rules: StopSettings, store: Store, step: int) -> StopReason | None:
    """Return the reason to stop before `step`, if any. A begun step always runs, so resuming cannot change the end."""
    if store.parents.list_parents(range(step, step + 1)):
        return None
    best = store.steps.get_best_after(step - 1)
    maximize = store.metadata.task.maximize
    if best.score is not None and rules.target is not None and not is_better_score(rules.target, best.score, maximize):
        return StopReason("target", f"the best, {best.score:.10g}, has reached {rules.target:.10g}")
    window = rules.patience
    if window and step >= window and store.steps.get_best_after(step - 1 - window).id == best.id:
        return StopReason("patience", f"there has been no new best for {window} step{'s' * (window > 1)}")
    if rules.tokens and (token_count := count_used_tokens(store)) >= rules.tokens:
        return StopReason("tokens", f"{token_count:,} tokens have been spent, of {rules.tokens:,}")
    return None
