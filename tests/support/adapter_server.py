"""A loopback server with vLLM's adapter and sleep routes, which samples from a real model through PEFT."""

import threading

import orjson
import torch
from aiohttp import web
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support.server import ScriptedServer, make_error_response

# from_pretrained patches weight tying globally. Two servers' threads could leave it disabled for later tests.
_MODEL_LOADING_LOCK = threading.Lock()


class AdapterServer(ScriptedServer):
    """The class attributes enable faults. `events` lists each command, and the adapter of each reply."""

    can_load_adapters = True
    skipped_module = None  # the name of a module whose LoRA weights are ignored
    should_report_raw_logprobs = False
    should_ignore_checkpoints = False  # applies only the adapters of the start-up check

    def __init__(self, model_directory, **options):
        super().__init__(model_directory, **options)
        self._directory = model_directory
        self._engines = {"served": AutoModelForCausalLM.from_pretrained(model_directory)}
        self._paths = {"served": "base"}
        self._is_asleep = False
        self.events = []

    def get_routes(self):
        commands = {"/sleep": self._handle_sleep, "/wake_up": self._handle_wake_up}
        if self.can_load_adapters:
            commands |= {"/v1/load_lora_adapter": self._load_adapter, "/v1/unload_lora_adapter": self._unload_adapter}
        return [*super().get_routes(), *(web.post(route, handler) for route, handler in commands.items())]

    def _record_event(self, *event):
        self.events.append(event)
        return web.Response()

    async def _handle_sleep(self, request):
        self._is_asleep = True
        return self._record_event("sleep")

    async def _handle_wake_up(self, request):
        self._is_asleep = False
        return self._record_event("wake")

    async def _load_adapter(self, request):
        body = await request.json()
        with _MODEL_LOADING_LOCK:
            model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(self._directory), body["lora_path"])
        path = body["lora_path"].rpartition("/")[2]
        for name, parameter in model.named_parameters():
            is_ignored = self.should_ignore_checkpoints and not path.startswith("probe")
            if "lora_B" in name and (is_ignored or f".{self.skipped_module}." in name):
                parameter.data.zero_()
        self._engines[body["lora_name"]], self._paths[body["lora_name"]] = model, path
        return self._record_event("load", path)

    async def _unload_adapter(self, request):
        name = (await request.json())["lora_name"]
        del self._engines[name]
        return self._record_event("unload", self._paths[name])

    async def _handle_completion(self, request):
        body = await request.json()
        if self._is_asleep or body["model"] not in self._engines:
            return make_error_response(400, "the server is asleep, or has no such model")
        self._record_event("sample", self._paths[body["model"]])
        generator = torch.Generator().manual_seed(body["seed"])
        tokens, logprobs = [], []
        while len(tokens) < body["max_tokens"] and not set(tokens[-1:]) & set(body["stop_token_ids"]):
            with torch.no_grad():
                logits = self._engines[body["model"]](input_ids=torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            processed_logprobs = (logits / body["temperature"]).log_softmax(-1)
            tokens.append(int(torch.multinomial(processed_logprobs.exp(), 1, generator=generator)))
            logprobs.append(
                float((logits.log_softmax(-1) if self.should_report_raw_logprobs else processed_logprobs)[tokens[-1]])
            )
        choice = {"token_ids": tokens, "finish_reason": "stop" if tokens[-1] in body["stop_token_ids"] else "length"}
        choice["logprobs"] = {"token_logprobs": logprobs} if "logprobs" in body else None
        return web.Response(body=b"data: " + orjson.dumps({"choices": [choice]}) + b"\n\n")
