"""End-to-end runs with a pretrained model."""

import json
import os
import socket

import pytest

from tests.conftest import require_checkout
from tests.support.runner import query_rows, run_ttme, wait_until
from ttme.inference.chat.token_counts import estimate_min_tokens, estimate_prompt_tokens
from ttme.inference.managed_vllm import is_server_healthy
from ttme.search.step import PROMPT_TOO_LONG
from ttme.utils.processes import supervise_process

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_and_check_demo(run_directory, *extra_argv):
    require_checkout("tttdiscover")
    argv = ["run", "tttdiscover", "--model", MODEL_ID, "--out", run_directory]
    argv += ["--steps=2", "--parents=1", "--candidates=2", "--set=memory.interval=1", "--set=memory.cases_per_step=1"]
    run_ttme(*argv, *extra_argv, env={"OMP_NUM_THREADS": 1})
    summary = json.loads(run_ttme("show", run_directory, "--json").out)
    assert summary["candidates"]["total"] == 4 and summary["candidates"]["guided"] == 2 and summary["guidelines"]
    for call in query_rows(run_directory, "SELECT * FROM calls"):
        assert call["reply"].endswith("<|im_end|>") == (call["finish"] == "stop")
        assert call["cached_tokens"] is not None
        assert call["operation"] != "generate" or call["reply"].startswith("```python\ndef solve(")


def test_embedded_model_completes_a_demo_run(tmp_path):
    run_and_check_demo(tmp_path / "run")


@pytest.mark.skipif("TTME_VLLM_PYTHON" not in os.environ, reason="opt-in: see CONTRIBUTING.md for TTME_VLLM_PYTHON")
def test_real_vllm_server_satisfies_the_client_contract(tmp_path):
    from benchmarks.real_server import start_cpu_vllm

    with start_cpu_vllm(os.environ["TTME_VLLM_PYTHON"], tmp_path) as url:
        run_and_check_demo(tmp_path / "run", "--endpoint", url)
        result = run_ttme("doctor", "--endpoint", url, "--model", MODEL_ID, "--set=context=32768", expected_code=1)
        assert "--max-model-len 32768" in result.out


@pytest.fixture
def llama_server(tmp_path):
    if not {"TTME_LLAMA_SERVER", "TTME_GGUF"} <= os.environ.keys():
        pytest.skip("opt-in: see CONTRIBUTING.md for TTME_LLAMA_SERVER")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = (
        f"--host 127.0.0.1 --port {port} --offline --alias small --api-key right -t 1 -np 2 -c 4096 --no-kv-unified"
    )
    command = [os.environ["TTME_LLAMA_SERVER"], "-m", os.environ["TTME_GGUF"], *options.split()]
    with supervise_process(command, tmp_path / "server.log", {}):
        wait_until(lambda: is_server_healthy(port))
        yield f"http://127.0.0.1:{port}"


def test_real_llama_server_satisfies_the_client_contract(llama_server, tmp_path):
    require_checkout("tttdiscover")
    env = {"TTME_API_KEY": "right"}
    argv = ["run", "tttdiscover", "--endpoint", llama_server, "--steps", 1, "--parents", 1, "--candidates", 2]
    chat_argv = [*argv, "--api", "chat", "--model", "small", "--thinking", "off", "--set=reply_tokens=600"]
    result = run_ttme(*argv, "--out", tmp_path / "tokens", env=env, expected_code=1)
    assert "Pass --api chat --model small" in result.err
    assert "Set TTME_API_KEY" in run_ttme(*chat_argv, "--out", tmp_path / "run", expected_code=1).err

    result = run_ttme(*chat_argv, "--out", tmp_path / "run", "--set=memory.interval=1", env=env, expected_code=None)
    assert "a context of 2,048 tokens" in result.err and (result.exit_code == 0 or "ran out of tokens" in result.err)
    calls = query_rows(tmp_path / "run", "SELECT * FROM calls")
    assert {"generate", "propose"} <= {call["operation"] for call in calls}
    for call in calls:
        assert (
            estimate_min_tokens(call["prompt"])
            < call["prompt_tokens"]
            < estimate_prompt_tokens([{"content": call["prompt"]}])
        )
        assert call["reply"] and call["cached_tokens"] is not None
        assert call["prompt_tokens"] + call["reply_tokens"] <= 2048

    long_task = tmp_path / "long_task.py"
    long_task.write_text(
        "DESCRIPTION = 'a b ' * 2000\nMAXIMIZE = True\nSEED_PROGRAM = 'def solve(p): return [1]'\nscore = sum"
    )
    run_ttme(*chat_argv, "--task", long_task, "--arm", "none", "--out", tmp_path / "long", env=env)
    assert query_rows(tmp_path / "long", "SELECT DISTINCT error FROM candidates") == [{"error": PROMPT_TOO_LONG}]
