"""The RL arms' search, which runs in slime's rollout actor and samples from its SGLang engines."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from slime.rollout import sglang_rollout
from slime.rollout.data_source import RolloutDataSourceWithBuffer
from slime.utils.http_utils import post

from ttme.config.settings import Settings
from ttme.exceptions import TtmeError
from ttme.frameworks.thetaevolve.hook import Hook
from ttme.frameworks.thetaevolve.training import RUN_DIRECTORY_VARIABLE, delete_old_checkpoints
from ttme.inference.types import Completion, Request
from ttme.runs.spec import UPSTREAM_DIRECTORY
from ttme.search.session import build_run_spec, open_controller
from ttme.utils.log import configure_logging

MAX_ABORT_RETRIES = 10


class SglangModel:
    """Audited as "SGLang" (prompt): RL arms send no seed, and limit prompt plus reply to `context`, like frozen arms.

    Upstream's script does not limit their combined length. slime's `post` retries after transient errors.
    """

    def __init__(self, args: Any) -> None:
        self._url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"

    async def generate_completion(self, request: Request) -> Completion:
        sampling_params = {
            "temperature": request.temperature,
            "top_p": 1.0,
            "top_k": -1,
            "max_new_tokens": request.max_tokens,
            "stop_token_ids": request.stop_tokens,
            "no_stop_trim": True,
        }
        body = {"input_ids": request.prompt, "sampling_params": sampling_params, "return_logprob": True}
        for _ in range(MAX_ABORT_RETRIES):
            metadata = (await post(self._url, body))["meta_info"]
            if (finish_reason := metadata["finish_reason"]["type"]) != "abort":
                entries = metadata["output_token_logprobs"]
                tokens, logprobs = [entry[1] for entry in entries], [entry[0] for entry in entries]
                return Completion(tokens, finish_reason, metadata.get("cached_tokens"), logprobs)
        raise TtmeError(f"SGLang aborted one request {MAX_ABORT_RETRIES} times: {metadata['finish_reason']}.")


class TrainingSource(RolloutDataSourceWithBuffer):
    """The data source in slime's actor. slime calls `load` and `save` when it loads and saves the weights."""

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        run_directory = Path(os.environ[RUN_DIRECTORY_VARIABLE])
        settings = Settings.model_validate_json((run_directory / UPSTREAM_DIRECTORY / "settings.json").read_bytes())
        checkout = Path(sglang_rollout.__file__).parents[2]
        spec = build_run_spec(settings, run_directory, checkout, Path(args.hf_checkpoint).resolve())
        self._exit_stack = ExitStack()  # stays open for the actor's lifetime
        configure_logging(self._exit_stack.enter_context((spec.upstream_directory / "progress.log").open("a")))
        self._controller = self._exit_stack.enter_context(open_controller(spec, SglangModel(args)))
        self._hook = Hook(self._controller, self)

    def load(self, rollout_id: int) -> None:
        self._controller.event_loop.run(self._hook.start_search(rollout_id + 1))

    def save(self, rollout_id: int) -> None:
        """Record the RL update and delete old weights. The program database is already in the store."""
        self._controller.event_loop.run(self._hook.record_training())
        delete_old_checkpoints(Path(self.args.save))
