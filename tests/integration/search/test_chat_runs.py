"""Runs, studies and other commands with `--api chat`."""

import json
import re

import pytest
from aiohttp import web

from tests.conftest import require_checkout
from tests.support import fake_llm
from tests.support.chat_server import count_tokens
from tests.support.runner import query_rows, read_full_state, read_search_state, run_ttme
from ttme import compare, load

CHAT_OPTIONS = ("--api", "chat")


def test_run_resumes_exactly_after_quota_error(framework, build_chat_run, chat_server):
    settings = {"steps": 2, "memory__interval": 1}
    argv, expected_directory = build_chat_run(framework, name="uninterrupted", **settings)
    run_ttme(*argv, env={"HF_HUB_OFFLINE": 1})
    request_count = len(chat_server.generation_requests)
    summary = load(expected_directory).summary
    assert summary.guidelines and summary.candidates.guided_by_strategy and summary.best.score < 1.95

    chat_server.requests.clear()
    quota_error = {"error": {"message": "No credit.", "code": "insufficient_quota"}}
    chat_server.intercept_request = lambda body: (
        web.json_response(quota_error, status=429)
        if len(chat_server.generation_requests) > request_count // 2
        else None
    )
    argv, run_directory = build_chat_run(framework, concurrency=2, **settings)
    assert re.search("quota is exhausted.*run the same command", run_ttme(*argv, expected_code=1).err, re.DOTALL)
    stored_call_count = len(query_rows(run_directory, "SELECT key FROM calls"))

    chat_server.requests.clear()
    chat_server.intercept_request = lambda body: None
    run_ttme(*argv)
    assert read_full_state(run_directory) == read_full_state(expected_directory)
    assert len(chat_server.generation_requests) == request_count - stored_call_count


def remove_timings(prompt):
    return re.sub(r"(eval_time|program_runtime): [\d.]+", "", prompt)


@pytest.mark.parametrize(
    ("framework", "task"), [("tttdiscover", "demo"), ("tttdiscover", "erdos"), ("thetaevolve", "ac3")]
)
def test_chat_and_token_paths_send_the_same_prompts(framework, task, build_chat_run, chat_server, build_short_run):
    settings = {"arm": "none", "steps": 1, "candidates": 1}
    argv, chat_directory = build_chat_run(framework, task, **settings)
    run_ttme(*argv)
    argv, token_directory = build_short_run(framework, task, **settings)
    run_ttme(*argv)

    chat_prompts = [
        "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in body["messages"])
        for body in chat_server.generation_requests
    ]
    calls = query_rows(token_directory, "SELECT prompt FROM calls")
    token_prompts = [call["prompt"].rpartition("<|im_start|>")[0] for call in calls]
    assert sorted(map(remove_timings, chat_prompts)) == sorted(map(remove_timings, token_prompts))
    assert read_search_state(chat_directory)["parents"] == read_search_state(token_directory)["parents"]


def test_program_in_thinking_field_is_not_run(framework, build_chat_run, chat_server):
    draft = "def solve(previous):\n    return [1.0] * 50"
    chat_server.generate_thinking = lambda prompt: (
        fake_llm.format_code_block(draft) + fake_llm.format_diff("def solve(previous):", draft)
    )
    chat_server.generate_answer = lambda prompt, rng: None
    argv, run_directory = build_chat_run(framework, steps=1, arm="none")
    run_ttme(*argv)
    candidates = query_rows(run_directory, "SELECT error FROM candidates")
    assert {row["error"][:16] for row in candidates} == {"The reply has no"}


def test_oversized_memory_call_is_truncated_and_retried(build_chat_run, chat_server):
    def reject_long_prompt(body):
        prompt = body["messages"][0]["content"]
        is_too_long = fake_llm.detect_operation(prompt) == "distill" and count_tokens(prompt) > 700
        return web.json_response({"error": {"message": "prompt is too long"}}, status=400) if is_too_long else None

    chat_server.intercept_request = reject_long_prompt
    argv, run_directory = build_chat_run(steps=2, arm="guidelines")
    run_ttme(*argv)
    summary = load(run_directory).summary
    assert summary.guidelines and summary.incidents == {"cut": 1}


def test_truncated_thinking_aborts_run_and_suggested_options_fix_it(framework, build_chat_run, chat_server):
    chat_server.generate_thinking = lambda prompt: "hmm " * 2000
    argv, _ = build_chat_run(framework, reply_tokens=500, arm="none")
    assert re.search("8 of 8 while still thinking.*--thinking off", run_ttme(*argv, expected_code=1).err)
    assert len(chat_server.generation_requests) == 8

    settings = {"reply_tokens": 500, "steps": 1, "parents": 1, "memory__interval": 1}
    for thinking in ("off", "100"):
        argv, run_directory = build_chat_run(framework, "demo", "--thinking", thinking, name=thinking, **settings)
        run_ttme(*argv)
        summary = load(run_directory).summary
        assert summary.candidates.valid >= summary.candidates.total / 2 and summary.guidelines


def test_study_compare_ideas_and_doctor_support_chat(chat_server, tmp_path):
    require_checkout("tttdiscover")
    chat_server.should_report_usage = False
    chat_server.get_delay_seconds = lambda: 0.02
    chat_server.generate_answer = lambda prompt, rng: (
        "?" if fake_llm.detect_operation(prompt) == "distill" else fake_llm.generate_answer(prompt, rng)
    )
    study_path, study_directory = tmp_path / "study.toml", tmp_path / "out"
    study_path.write_text(
        'framework = "tttdiscover"\ntasks = ["demo"]\narms = ["ttme", "none"]\nseeds = [0]\n'
        '[settings]\nmodel = "served"\nsteps = 2\nparents = 2\ncandidates = 4\nconcurrency = 4\n'
    )
    result = run_ttme("study", study_path, "--out", study_directory, "--endpoint", chat_server.url, *CHAT_OPTIONS)
    assert "demo-ttme-0: Memory calls gave nothing usable since step 0: distill 1 of 1" in result.err
    assert chat_server.max_in_flight <= 4
    (experiment,) = compare(study_directory).experiments
    assert not experiment.uncontrolled and "top-p, top-k, min-p and penalties" in experiment.left_to_server
    assert "these are estimates" in " ".join(run_ttme("compare", study_directory).out.split())

    chat_server.generate_answer = lambda prompt, rng: "linear ramp; noise"
    result = run_ttme("ideas", study_directory / "demo-ttme-0", "--endpoint", chat_server.url)
    assert json.loads(result.out)["unlabelled"] == 0
    result = run_ttme("doctor", "--endpoint", chat_server.url, "--model", "served", *CHAT_OPTIONS, expected_code=None)
    assert re.search("ok +endpoint +answers as served", result.out)


def test_token_path_on_chat_server_suggests_api_chat(chat_server, build_short_run):
    chat_server.model_card = {"id": "a.gguf", "owned_by": "llamacpp"}
    argv, _ = build_short_run()
    argv[argv.index("--endpoint") + 1] = chat_server.url
    assert "Pass --api chat --model a.gguf" in run_ttme(*argv, expected_code=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model m", "needs --endpoint"),
        ("--endpoint {url}", "needs --model"),
        ("--model m --arm ttt", "cannot use --api chat"),
        ("--model m --thinking lots", "on, off, or a number"),
    ],
)
def test_missing_or_invalid_chat_option_is_usage_error(options, message, chat_server, tmp_path):
    extra_argv = options.format(url=chat_server.url).split()
    result = run_ttme("run", "tttdiscover", *CHAT_OPTIONS, "--out", tmp_path / "run", *extra_argv, expected_code=2)
    assert message in result.err
