"""Fake clients for Tinker's SDK. Every call is checked against the real method's signature."""

import hashlib
import inspect
import json
from types import SimpleNamespace

import tinker


def enforce_signatures(sdk_class):
    def decorator(cls):
        for name, method in list(vars(cls).items()):
            if not name.startswith("_"):
                setattr(cls, name, _wrap_with_signature(inspect.signature(getattr(sdk_class, name)), method))
        return cls

    return decorator


def _wrap_with_signature(signature, method):
    def wrapper(self, *args, **kwargs):
        bound = signature.bind(self, *args, **kwargs)
        return method(*bound.args, **bound.kwargs)

    return wrapper


class Future:
    def __init__(self, result=None):
        self._result = result

    async def result_async(self):
        return self._result

    def __await__(self):
        return self.result_async().__await__()


def make_async(method, should_await_result=False):
    """Return the deprecated `*_async` form of a method, which stock upstream calls."""

    async def wrapper(*args, **kwargs):
        future = method(*args, **kwargs)
        return await future if should_await_result else future

    return wrapper


def install_fake_sdk(
    generate_reply,
    log_path,
    prompt_logprobs=lambda length: [None, *[-0.6] * (length - 1)],
    model_names=(),
    context=None,
):
    """Replace the SDK's clients with fakes that append their events to `log_path` as JSON lines.

    `generate_reply(prompt_tokens, sampling_params)` returns the reply's tokens and its stop reason.
    """

    def log_event(**event):
        with log_path.open("a") as file:
            print(json.dumps(event), file=file)

    def parse_version(path):
        return int(path.removeprefix("tinker://").partition("/")[0])

    @enforce_signatures(tinker.SamplingClient)
    class FakeSamplingClient:
        def __init__(self, version):
            self._version = version

        def sample(self, prompt, num_samples, sampling_params):
            log_event(event="sample", version=self._version, prompt=prompt.to_ints())
            tokens, reason = generate_reply(prompt.to_ints(), sampling_params)
            sequence = tinker.types.SampledSequence(
                reason, "id", _tokens_list=tokens, _logprobs_list=[-0.5] * len(tokens)
            )
            return Future(tinker.types.SampleResponse([sequence]))

        def compute_logprobs(self, prompt):
            return Future(prompt_logprobs(prompt.length))

        sample_async = make_async(sample, should_await_result=True)

    @enforce_signatures(tinker.TrainingClient)
    class FakeTrainingClient:
        def __init__(self, version):
            self._version = version
            self.model_id = "model"

        def forward(self, data, loss_fn):
            outputs = [{"logprobs": datum.loss_fn_inputs["logprobs"]} for datum in data]
            return Future(SimpleNamespace(loss_fn_outputs=outputs, metrics={"loss:sum": 0.0}))

        def forward_backward(self, data, loss_fn):
            inputs = [{name: tensor.data for name, tensor in datum.loss_fn_inputs.items()} for datum in data]
            logprobs = sorted({value for datum in inputs for value in datum["logprobs"]})
            digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
            unsampled_advantages = {
                advantage
                for datum in inputs
                for advantage, logprob in zip(datum["advantages"], datum["logprobs"], strict=True)
                if not logprob
            }
            fields = {"logprobs": logprobs, "digest": digest, "unsampled_advantages": sorted(unsampled_advantages)}
            log_event(event="train", version=self._version, loss=loss_fn, **fields)
            return self.forward(data, loss_fn)

        def optim_step(self, parameters):
            log_event(event="step", learning_rate=parameters.learning_rate)
            self._version += 1
            return Future(SimpleNamespace(metrics=None))

        def save_state(self, name):
            return Future(SimpleNamespace(path=f"tinker://{self._version}/weights/{name}"))

        def save_weights_for_sampler(self, name):
            return Future(SimpleNamespace(path=f"tinker://{self._version}/sampler_weights/{name}"))

        def save_weights_and_get_sampling_client(self):
            return Future(FakeSamplingClient(self._version))

        def create_sampling_client(self, model_path):
            return Future(FakeSamplingClient(parse_version(model_path)))

        forward_backward_async = make_async(forward_backward)
        optim_step_async = make_async(optim_step)
        save_state_async = make_async(save_state)
        save_weights_for_sampler_async = make_async(save_weights_for_sampler)
        save_weights_and_get_sampling_client_async = make_async(save_weights_and_get_sampling_client, True)

    @enforce_signatures(tinker.ServiceClient)
    class FakeServiceClient:
        def __init__(self, base_url, api_key=None):
            log_event(event="connect", api_key=api_key)

        def create_lora_training_client(self, base_model, rank, seed=None):
            log_event(event="create", rank=rank)
            return Future(FakeTrainingClient(0))

        def create_training_client_from_state_with_optimizer(self, path):
            return Future(FakeTrainingClient(parse_version(path)))

        def create_sampling_client(self, base_model):
            return Future(FakeSamplingClient(0))

        create_lora_training_client_async = make_async(create_lora_training_client, should_await_result=True)

    @enforce_signatures(tinker.RestClient)
    class FakeRestClient:
        def __init__(self, base_url, api_key):
            pass

        def get_server_capabilities(self):
            models = [tinker.types.SupportedModel(model_name=name, max_context_length=context) for name in model_names]
            return Future(SimpleNamespace(supported_models=models))

        def delete_checkpoint_from_tinker_path(self, tinker_path):
            log_event(event="delete", path=tinker_path)
            return Future()

    tinker.ServiceClient, tinker.RestClient = FakeServiceClient, FakeRestClient


def read_events(log_path, kind):
    return [event for event in map(json.loads, log_path.read_text().splitlines()) if event["event"] == kind]
