"""Connects a model to the idea-labelling pass. Its calls do not count towards the run's cost."""

from dataclasses import dataclass
from datetime import date
from itertools import count

from ttme.analysis.ideas.combination import REPLY_PATTERN, label_programs
from ttme.config.settings import Settings
from ttme.inference.types import LLMCall, PromptTooLongError, RequestFailedError
from ttme.runner.launch import disable_telemetry
from ttme.search.event_loop import EventLoopThread
from ttme.search.method_llm import MethodPromptBuilder
from ttme.search.replay import derive_seed
from ttme.search.serving import list_required_extras, load_chat_template, open_model
from ttme.store import Store
from ttme.utils.installation import require_extras
from ttme.utils.log import show_status


@dataclass(frozen=True)
class _NullCallCache:
    """A `CallCache` that stores nothing."""

    run_seed: int
    name: str

    def get_seed(self, phase: int) -> int:
        return derive_seed(self.run_seed, f"{self.name}/{phase}")

    async def load_call(self, phase: int, prompt: str) -> None:
        return None

    async def save_call(self, phase: int, llm_call: LLMCall, start_time: float) -> None:
        return None


def label_run(store: Store, settings: Settings) -> None:
    disable_telemetry()
    require_extras(list_required_extras(settings))
    event_loop = EventLoopThread()
    call_indices = count()

    async def query_model(text: str) -> str | None:
        cache = _NullCallCache(settings.seed, f"ideas/{next(call_indices)}")
        try:
            reply = await builder.llm_client.generate_reply(builder.build_prompt(text, "low", REPLY_PATTERN), cache)
        except (PromptTooLongError, RequestFailedError):
            return None
        return reply.answer if reply.is_finished else None

    def fits_context(text: str) -> bool:
        return builder.count_tokens(text) <= builder.max_prompt_tokens

    def show_progress(labelled_count: int, total_count: int) -> None:
        show_status(lambda: f"{labelled_count}/{total_count} programs labelled")

    with open_model(settings, load_chat_template(settings, date.today()), event_loop, store.directory) as model:
        builder = MethodPromptBuilder(settings, model.llm_client)
        event_loop.run(label_programs(store, query_model, settings.model, fits_context, show_progress))
