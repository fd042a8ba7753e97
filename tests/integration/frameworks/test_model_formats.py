"""Chat templates, stop tokens and thinking limits on the token path, in complete runs."""

import json
import re
from itertools import batched
from types import SimpleNamespace

import pytest

import ttme
from tests.conftest import require_checkout
from tests.support import fake_llm
from tests.support.chat_formats import write_tokenizer
from tests.support.runner import build_run_argv, query_rows, run_ttme
from tests.support.server import ScriptedServer

CANDIDATE_COUNT = 8
ONE_STEP_SETTINGS = {"steps": 1, "parents": 2, "candidates": 4, "memory__interval": 1}


def run_demo(framework, model, server, run_directory, **settings):
    """Run the demo task, by default for one step and one memory update. Return the run's summary."""
    run_ttme(*build_run_argv(framework, "demo", run_directory, model, server.url, **ONE_STEP_SETTINGS | settings))
    return ttme.load(run_directory).summary


def generate_unterminated_thinking(prompt, rng):
    """Return thinking with no end marker, or None for the default reply if `prompt` has closed the thinking."""
    if prompt.rstrip().endswith(("</think>", "final<|message|>")):
        return None
    return ("<|channel|>analysis<|message|>" if "<|start|>" in prompt else "<think>") + "hmm " * 3000


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss", "deepseek"])
def test_candidates_and_memory_have_separate_thinking_settings(framework, family, model_directories, tmp_path):
    model, run_directory = model_directories[family], tmp_path / "run"
    with ScriptedServer(model) as server:
        server.generate_raw_reply = generate_unterminated_thinking
        summary = run_demo(framework, model, server, run_directory, thinking=90, memory__thinking="off")
    assert summary.candidates.valid >= CANDIDATE_COUNT / 2 and summary.guidelines and summary.strategies
    calls = query_rows(run_directory, "SELECT * FROM calls")
    assert {call["reply_tokens"] for call in calls if re.search("generate.*/1$", call["key"])} == {90}
    assert summary.tokens.by_operation["generate"].calls == 2 * CANDIDATE_COUNT
    assert not any("hmm" in call["reply"] for call in calls if not call["candidate"])


def test_run_aborts_if_every_reply_is_truncated_thinking(framework, build_short_run, server):
    server.generate_raw_reply = generate_unterminated_thinking
    argv, _ = build_short_run(framework, steps=2, reply_tokens=300, arm="none")
    assert "8 of 8 while still thinking" in run_ttme(*argv, expected_code=1).err
    assert len(server.requests) == 8


def test_memory_thinking_limit_forces_an_answer(framework, model_directories, server, tmp_path):
    server.generate_raw_reply = generate_unterminated_thinking
    settings = {"parents": 1, "thinking": "off", "memory__thinking": 50}
    summary = run_demo(framework, model_directories["qwen3"], server, tmp_path / "run", **settings)
    counts = summary.memory_calls["distill"]
    assert (counts.asked, counts.retried, counts.failed) == (1, 0, 0)
    assert summary.tokens.by_operation["distill"].calls == 2 and summary.guidelines


def test_model_with_qwen3_tokens_uses_its_own_template(framework, model_directories, tmp_path):
    with ScriptedServer(model := model_directories["smollm3"]) as server:
        run_demo(framework, model, server, tmp_path / "run", parents=1)
    prompts = [row["prompt"] for row in query_rows(tmp_path / "run", "SELECT prompt FROM calls")]
    assert all(prompt.startswith("<|im_start|>system\nMode: /think") for prompt in prompts)
    assert all(prompt.endswith("assistant\n") for prompt in prompts)


def test_any_eos_token_finishes_a_reply(framework, tmp_path):
    model = write_tokenizer(tmp_path / "model", "deepseek")
    with ScriptedServer(model) as server:
        second_eos = server.tokenizer.token_to_id("<|user|>")
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, second_eos]}))
        generate_reply = server.generate_reply
        server.generate_reply = lambda prompt, seed, max_tokens, stop_tokens: generate_reply(
            prompt, seed, max_tokens, stop_tokens[stop_tokens.index(second_eos) :]
        )
        summary = run_demo(framework, model, server, tmp_path / "run", parents=1)
    assert summary.guidelines and not summary.incidents and "<|user|>" not in repr(summary)
    candidates = str(query_rows(tmp_path / "run", "SELECT error, direction FROM candidates"))
    assert "tokens" not in candidates and "user" not in candidates


def test_byte_level_tokenizer_declared_as_llama_keeps_spaces(framework, tmp_path):
    model = write_tokenizer(tmp_path / "model", "deepseek")
    config = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast"}))
    with ScriptedServer(model) as server:
        # The server's /tokenize drops spaces, as the declared tokenizer class does.
        assert server._original_tokenizer
        server._original_tokenizer = SimpleNamespace(encode=lambda text: server.tokenizer.encode(text.replace(" ", "")))
        summary = run_demo(framework, model, server, tmp_path / "run")
    prompts = [server.decode_tokens(request["prompt"]) for request in server.requests]
    candidate_prompts = [prompt for prompt in prompts if fake_llm.detect_operation(prompt) == "generate"]
    assert summary.candidates.valid >= CANDIDATE_COUNT / 2
    assert all("Find 50 real heights" in prompt for prompt in candidate_prompts)


def test_gpt_oss_gets_forced_answer_and_low_effort_directions(model_directories, tmp_path):
    require_checkout("tttdiscover")
    thinking = "<|channel|>analysis<|message|>" + "hmm " * 2000
    with ScriptedServer(model := model_directories["gpt-oss"]) as server:
        server.generate_raw_reply = lambda prompt, rng: (
            thinking if "Reasoning: high" in prompt and "out of thinking" not in prompt else None
        )
        run_demo("tttdiscover", model, server, tmp_path / "run", steps=2, thinking_limit=4000)
    calls = query_rows(tmp_path / "run", "SELECT * FROM calls ORDER BY key")
    call_pairs = list(batched((call for call in calls if call["operation"] == "generate"), 2))
    assert len(call_pairs) == 2 * CANDIDATE_COUNT
    for thinking_call, answer_call in call_pairs:
        assert thinking_call["prompt_tokens"] + thinking_call["reply_tokens"] == 4000
        assert answer_call["prompt"].endswith("<|channel|>final<|message|>") and answer_call["finish"] == "stop"
    low_effort_operations = {call["operation"] for call in calls if "Reasoning: low" in call["prompt"]}
    assert low_effort_operations == {"select", "adapt", "propose"}
    assert not query_rows(tmp_path / "run", "SELECT * FROM incidents")
