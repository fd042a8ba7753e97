"""The `tinker` back end: Tinker's service, or any server of its API, such as SkyRL."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import tinker

from ttme.exceptions import TtmeError
from ttme.inference.types import Completion, Request
from ttme.training.credentials import TinkerConnection
from ttme.training.server_monitor import ServerMonitor
from ttme.training.types import LORA_RANK, AdamParameters, GradientResult, Rollout, TokenValues, TrainingSample
from ttme.utils.log import logger

LOSS_FUNCTION = "importance_sampling"
_PROBE_ROLLOUT = Rollout(prompt=(100, 101), reply=(102, 103), mask=(True, True))


class TinkerTrainer:
    """A `Trainer` on Tinker's SDK, which retries transient errors itself."""

    checkpoint_interval: int | None = None

    def __init__(
        self, connection: TinkerConnection, monitor: ServerMonitor, *, model: str, context_window: int, seed: int
    ) -> None:
        self._connection = connection
        self._monitor = monitor
        self._await_result = monitor.await_result
        self._model = model
        self._context_window = context_window
        self._seed = seed
        self._training_client: Any = None
        self._sampling_client: Any = None
        self._is_loss_averaged = False
        self._checkpoint_paths: list[str] = []  # the latest is last

    async def connect_to_server(self) -> None:
        """Verify that the server has the model, the context, and the prompt log-probabilities of the KL penalty."""
        await self._monitor.start_polling()
        address = {"base_url": self._connection.base_url, "api_key": self._connection.api_key}
        # Each client's first use blocks on network I/O.
        self._rest_client = await self._await_result(asyncio.to_thread(tinker.RestClient, **address))
        capabilities = await self._await_result(self._rest_client.get_server_capabilities())
        self._model = self._select_model(capabilities.supported_models)
        self._service_client = tinker.ServiceClient(**address)
        creation = asyncio.to_thread(self._service_client.create_sampling_client, base_model=self._model)
        self._reference_client = await self._await_result(await self._await_result(creation))
        await self.compute_reference_logprobs([_PROBE_ROLLOUT])

    async def close(self) -> None:
        if self._training_client and not self._connection.is_paid_service:
            with suppress(Exception):  # SkyRL has few adapter slots, and otherwise frees this one after 5 minutes
                unloading = self._monitor.post_request("unload_model", {"model_id": self._training_client.model_id})
                await asyncio.wait_for(unloading, 1)
        await self._monitor.stop_polling()

    async def initialize_adapter(self, checkpoint_path: str | None, pattern: str | None) -> None:
        if checkpoint_path:
            await self._restore_adapter(checkpoint_path)
            self._checkpoint_paths.append(checkpoint_path)
        else:
            await self._create_adapter()
        values = np.zeros(len(_PROBE_ROLLOUT.reply), np.float32)
        datum = _build_datum(TrainingSample(_PROBE_ROLLOUT, values, values))
        output = await self._await_result(self._training_client.forward([datum], LOSS_FUNCTION))
        self._is_loss_averaged = not self._connection.is_paid_service and "loss:sum" not in output.metrics

    async def generate_completion(self, request: Request) -> Completion:
        parameters = tinker.SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            stop=list(request.stop_tokens),
            seed=request.seed % 2**31,
        )
        prompt = tinker.ModelInput.from_ints(list(request.prompt))
        response = await self._await_result(self._sampling_client.sample(prompt, 1, parameters))
        sequence = response.sequences[0]
        if len(sequence.logprobs or ()) != len(sequence.tokens):
            raise TtmeError(f"{self._connection.url} returns no log-probability for sampled tokens, which RL needs.")
        cached_tokens = response.prompt_cache_hit_tokens
        return Completion(list(sequence.tokens), sequence.stop_reason, cached_tokens, list(sequence.logprobs))

    async def compute_reference_logprobs(self, rollouts: Sequence[Rollout]) -> list[TokenValues]:
        async def compute_reply_logprobs(rollout: Rollout) -> TokenValues:
            sequence = tinker.ModelInput.from_ints([*rollout.prompt, *rollout.reply])
            logprobs = await self._await_result(self._reference_client.compute_logprobs(sequence)) or []
            # Tinker returns None for the first token. SkyRL omits that entry.
            reply_logprobs = logprobs[-len(rollout.reply) :]
            if len(logprobs) not in (sequence.length, sequence.length - 1) or None in reply_logprobs:
                raise TtmeError(
                    f"{self._connection.url} returned {len(logprobs) - logprobs.count(None)} prompt log-probabilities "
                    f"for {sequence.length} tokens. Upstream's KL penalty needs one for each token after the first."
                )
            return np.array(reply_logprobs, np.float32)

        return await asyncio.gather(*map(compute_reply_logprobs, rollouts))

    async def accumulate_gradients(self, samples: Sequence[TrainingSample]) -> GradientResult:
        data = [_build_datum(sample, len(samples) if self._is_loss_averaged else None) for sample in samples]
        output = await self._await_result(self._training_client.forward_backward(data, LOSS_FUNCTION))
        logprobs = [
            outputs["logprobs"].to_numpy()[-len(sample.rollout.reply) :]
            for sample, outputs in zip(samples, output.loss_fn_outputs, strict=True)
        ]
        return GradientResult(logprobs, shared_lengths=[0] * len(samples), unscored_lengths=[0] * len(samples))

    async def step_optimizer(self, parameters: AdamParameters) -> float | None:
        response = await self._await_result(self._training_client.optim_step(tinker.AdamParams(**asdict(parameters))))
        return next((value for name, value in (response.metrics or {}).items() if "grad_norm" in name), None)

    async def save_checkpoint(self, name: str) -> str:
        path = (await self._await_result(self._training_client.save_state(name))).path
        self._checkpoint_paths.append(path)
        return path

    async def publish_weights(self, name: str | None) -> str | None:
        client = self._training_client
        if name is None:
            self._sampling_client = await self._await_result(client.save_weights_and_get_sampling_client())
            return None
        path = (await self._await_result(client.save_weights_for_sampler(name))).path
        self._sampling_client = await self._await_result(client.create_sampling_client(path))
        return path

    async def delete_old_checkpoints(self) -> None:
        """Delete all but the latest checkpoint. Tinker bills for stored checkpoints, and they never expire."""
        while len(self._checkpoint_paths) > 1:
            path = self._checkpoint_paths.pop(0)
            try:
                await self._await_result(self._delete_checkpoint(path))
            except TtmeError as error:
                logger.warning(f"the old checkpoint {path} was not deleted: {error}")

    async def _delete_checkpoint(self, path: str) -> None:
        """Delete the checkpoint at `path`, and the sampler weights that upstream saves under the same name."""
        for kind in ("/weights/", "/sampler_weights/"):
            with suppress(tinker.NotFoundError):
                await self._rest_client.delete_checkpoint_from_tinker_path(path.replace("/weights/", kind))

    def _select_model(self, models: Sequence[Any]) -> str:
        """Return the server's name for the model: the same name, or else the same last path component."""
        by_name = {model.model_name: model for model in models if model.model_name}
        similar_names = (name for name in by_name if PurePosixPath(name).name == PurePosixPath(self._model).name)
        name = self._model if self._model in by_name else next(similar_names, None)
        if name is None or by_name[name].trainable is False:
            names = ", ".join(name for name, model in by_name.items() if model.trainable is not False)
            raise TtmeError(f"{self._connection.url} cannot train {self._model}. Pass one of these as --model: {names}")
        if (limit := by_name[name].max_context_length) and limit < self._context_window:
            raise TtmeError(
                f"{self._connection.url} limits {name} to {limit} tokens, below context={self._context_window}. "
                f"Pass --set context={limit}."
            )
        return name

    async def _create_adapter(self) -> None:
        creation = self._service_client.create_lora_training_client(self._model, rank=LORA_RANK, seed=self._seed)
        self._training_client = await self._await_result(creation)

    async def _restore_adapter(self, path: str) -> None:
        try:
            creation = self._service_client.create_training_client_from_state_with_optimizer(path)
            self._training_client = await self._await_result(creation)
        except TtmeError as error:
            if getattr(error.__cause__, "status_code", None) != 422:
                raise
            # SkyRL 0.5 loads weights only into an existing model, a request that the SDK has no method for.
            await self._create_adapter()
            body = {"model_id": self._training_client.model_id, "path": path, "optimizer": True}
            future = await self._await_result(self._monitor.post_request("load_weights", body))
            retrieval = self._monitor.post_request("retrieve_future", {"request_id": future["request_id"]})
            await self._await_result(retrieval)


def _build_datum(sample: TrainingSample, averaged_batch_size: int | None = None) -> tinker.Datum:
    """Convert `sample`. `averaged_batch_size` is for a server that averages the loss, as SkyRL's JAX back end does.

    That server divides each sequence's weighted loss by the sum of its weights, and their total by the batch size.
    Weights that sum to 1 / batch size, with advantages scaled by their inverse, make that Tinker's plain sum.
    """
    rollout = sample.rollout
    tokens = [*rollout.prompt, *rollout.reply]
    prompt_padding = (len(rollout.prompt) - 1, 0)
    inputs: dict[str, Any] = {
        "target_tokens": np.array(tokens[1:], np.int64),
        "logprobs": np.pad(sample.sampled_logprobs, prompt_padding),
        "advantages": np.pad(sample.advantages, prompt_padding),
    }
    if averaged_batch_size:
        scale = averaged_batch_size * (len(tokens) - 1)
        inputs["weights"] = np.full(len(tokens) - 1, 1 / scale, np.float32)
        inputs["advantages"] = inputs["advantages"] * scale
    tensors = {name: tinker.TensorData.from_numpy(array) for name, array in inputs.items()}
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=tensors)
