import asyncio
import re
from datetime import date

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.support.chat_formats import write_tokenizer
from tests.unit.methods.fakes import make_strategies
from ttme.inference.embedded import SPARE_COLUMNS, EmbeddedModel
from ttme.inference.template import ChatTemplate
from ttme.inference.types import Request
from ttme.methods.ttme import patterns, replies

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture(scope="module")
def tiny_model_directory(tmp_path_factory):
    model_directory = write_tokenizer(tmp_path_factory.mktemp("model"), "qwen3")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    config = Qwen3Config(vocab_size=272, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(model_directory)
    return model_directory


def generate_completions(model_directory, device, requests):
    async def send_after_delay(model, index, request):
        await asyncio.sleep(0.004 * index)
        return await model.generate_completion(request)

    async def send_requests():
        base_model = AutoModelForCausalLM.from_pretrained(model_directory).to(device)
        model = EmbeddedModel(base_model, ChatTemplate(model_directory, date.today()))
        try:
            return await asyncio.gather(
                *(send_after_delay(model, index, request) for index, request in enumerate(requests))
            )
        finally:
            await model.close()

    return asyncio.run(send_requests())


@pytest.mark.parametrize("device", DEVICES)
def test_continuous_batching_matches_unbatched_generation(tiny_model_directory, device):
    prompts = [list(range(5, 25)), list(range(5, 25)), [*range(5, 20), 99], [7], list(range(5, 60)), [9, 8]] * 7
    requests = [Request(prompt, 1 + 7 * n % 23, 0.0, n, []) for n, prompt in enumerate(prompts)]
    # The last request finishes after all others, and exceeds the preallocated capacity of the KV cache.
    requests.append(Request([3, 4], 3 * SPARE_COLUMNS, 0.0, 0, []))
    reference = AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    for request, completion in zip(requests, generate_completions(tiny_model_directory, device, requests), strict=True):
        expected = reference.generate(
            torch.tensor([request.prompt]), max_new_tokens=request.max_tokens, do_sample=False
        )
        assert completion.tokens == expected[0, len(request.prompt) :].tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_random_model_output_matches_the_patterns(tiny_model_directory, device):
    template = ChatTemplate(tiny_model_directory, date.today())
    reply_patterns = [
        patterns.build_selection_pattern(["s1", "s2"], 2),
        patterns.build_grouping_pattern(["s1"], 2),
        patterns.GUIDELINES,
    ]
    completions = generate_completions(
        tiny_model_directory,
        device,
        [Request([5], 2000, 1.0, 0, template.stop_tokens, pattern) for pattern in reply_patterns],
    )
    texts = [template.extract_answer("", template.decode_tokens(completion.tokens)) for completion in completions]
    assert all(re.fullmatch(pattern, text) for pattern, text in zip(reply_patterns, texts, strict=True))
    assert replies.parse_selection(texts[0], make_strategies(2))
