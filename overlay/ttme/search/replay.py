"""Stores each model call and job result as it finishes, so that a resumed run replays it instead of repeating it."""

import time
from dataclasses import dataclass, field
from functools import partial

import msgpack

from ttme.evaluation.protocol import Attempt
from ttme.exceptions import TtmeError
from ttme.execution.types import Executor, Job, JobResult
from ttme.inference.types import Completion, LLMCall
from ttme.methods.queries import LLMRequest
from ttme.store import CallRecord, Store, compute_digest, encode_text
from ttme.store.async_store import AsyncStore
from ttme.store.checkpoints import ReplayRecord
from ttme.store.events import RunEvent


def derive_seed(seed: int, name: str) -> int:
    """Hash `seed` and `name` into a 63-bit seed. Servers return overlapping samples for nearby seeds."""
    return int(compute_digest(f"{seed}/{name}".encode()), 16) % 2**63


@dataclass(frozen=True)
class StoredCallCache:
    """The `CallCache` of one prompt. Each call's key determines both its seed and its row in the store."""

    replayer: "Replayer"
    step: int
    operation: str
    subject: str
    candidate_id: str | None = None

    def get_key(self, phase: int) -> str:
        prefix = f"{self.step}/{self.operation}/{self.subject}"
        if self.candidate_id:
            return f"{prefix}/{phase}"
        return prefix if phase == 1 else f"{prefix}/forced"

    def get_seed(self, phase: int) -> int:
        return derive_seed(self.replayer.seed, self.get_key(phase))

    async def load_call(self, phase: int, prompt: str) -> LLMCall | None:
        key = self.get_key(phase)

        def read_call(store: Store) -> LLMCall | None:
            call = store.calls.find_call(key)
            if not call or call.prompt != compute_digest(encode_text(prompt)):
                return None
            if self.candidate_id and call.finish == "error":  # retry: the server may have been fixed since
                return None
            replay = store.replays.find_replay(key)
            return LLMCall(
                prompt=prompt,
                reply=store.blobs.get_text(call.reply),
                finish_reason=call.finish,
                prompt_tokens=call.prompt_tokens,
                reply_tokens=call.reply_tokens,
                cached_tokens=call.cached_tokens,
                completion=Completion(**replay.result) if replay and replay.result else None,
            )

        is_replayable = key in self.replayer.replayable_keys
        return await self.replayer.async_store.run_transaction(read_call) if is_replayable else None

    async def save_call(self, phase: int, llm_call: LLMCall, start_time: float) -> None:
        key = self.get_key(phase)
        end_time = time.time()

        def write_call(store: Store) -> bool:
            if llm_call.model and not self._accept_model(store, llm_call.model):
                return False
            call = CallRecord(
                key=key,
                step=self.step,
                operation=self.operation,
                candidate=self.candidate_id,
                prompt=store.blobs.put_text(llm_call.prompt),
                reply=store.blobs.put_text(llm_call.reply),
                prompt_tokens=llm_call.prompt_tokens,
                cached_tokens=llm_call.cached_tokens,
                reply_tokens=llm_call.reply_tokens,
                finish=llm_call.finish_reason,
                started=start_time,
                ended=end_time,
            )
            store.calls.put_call(call)
            if llm_call.lost_tokens:
                store.events.put_event(RunEvent(self.step, "resampled", key, str(llm_call.lost_tokens)))
            if self.candidate_id:  # a trainer needs the exact tokens and their log-probabilities
                completion = llm_call.completion and vars(llm_call.completion)
                store.replays.put_replay(key, self.step, ReplayRecord(None, completion))
            return True

        if not await self.replayer.async_store.run_transaction(write_call):
            raise TtmeError(
                f"The served model is now {llm_call.model}, and the run began with "
                f"{' and '.join(sorted(self.replayer.accepted_models))}. That reply was discarded. Restore the model. "
                "If the run resumes without that, it uses both, and `show` and `compare` say so."
            )

    def _accept_model(self, store: Store, model: str) -> bool:
        """Count a reply if `model` is accepted. Otherwise store a count of 0, so that the next launch accepts it."""
        accepted, counts = self.replayer.accepted_models, store.metadata.reply_counts_by_model
        if not accepted:
            # Replicas may serve different model names, and store format 3 recorded only the names in `starts`.
            names = [launch["server"]["model"].split(", ") for launch in store.metadata.starts if "server" in launch]
            if store.steps_begun:
                accepted.update(counts, *names[:1])
            if not accepted:
                accepted.update(names[-1] if names else [model])
        is_accepted = model in accepted
        store.metadata.put_documents(reply_counts_by_model=counts | {model: counts.get(model, 0) + is_accepted})
        return is_accepted


@dataclass(frozen=True)
class Replayer:
    """Runs jobs and creates call caches. `replayable_keys` lists the calls and jobs that earlier launches finished."""

    seed: int
    async_store: AsyncStore
    executor: Executor
    replayable_keys: set[str]
    accepted_models: set[str] = field(default_factory=set)

    def create_request_cache(self, request: LLMRequest) -> StoredCallCache:
        return StoredCallCache(self, request.step, request.operation, f"{request.subject}/{request.attempt}")

    def create_candidate_cache(self, step: int, candidate_id: str) -> StoredCallCache:
        return StoredCallCache(self, step, "generate", subject=candidate_id, candidate_id=candidate_id)

    def create_attempt(self, step: int, name: str) -> Attempt:
        return Attempt(name, derive_seed(self.seed, name), partial(self._execute_job, step))

    async def _execute_job(self, step: int, name: str, job: Job, is_urgent: bool) -> JobResult:
        key = f"{step}/execute/{name}"
        if key in self.replayable_keys:
            replay = await self.async_store.run_transaction(lambda store: store.replays.find_replay(key))
            if replay and replay.fingerprint == _compute_fingerprint(job):
                return JobResult(**replay.result)
        result = await self.executor.run_job(job, is_urgent=is_urgent)

        def save_result(store: Store) -> None:
            store.replays.put_replay(key, step, ReplayRecord(_compute_fingerprint(job), vars(result)))
            if result.reruns:
                store.events.put_event(RunEvent(step, "rerun", name, "; ".join(result.reruns)))

        self.async_store.defer_transaction(save_result)
        return result


def _compute_fingerprint(job: Job) -> str:
    return compute_digest(msgpack.packb([job.files, job.bundle and job.bundle.digest]))
