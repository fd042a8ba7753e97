"""Compares the overlapped and barrier schedules in a small run on a real vLLM server."""

import os
import socket
import time
from contextlib import contextmanager

from benchmarks import barrier
from benchmarks.schedules import get_search_seconds, write_initial_memory
from tests.support.runner import query_rows, run_ttme
from ttme.inference.managed_vllm import is_server_healthy
from ttme.utils.processes import supervise_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
CPU_ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": "/tmp"}


@contextmanager
def start_cpu_vllm(python, work_directory):
    """Start vLLM's CPU build with the interpreter `python`, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--model {MODEL} --host 127.0.0.1 --port {port} --dtype bfloat16 --max-model-len 4096 --enforce-eager"
    options += " --generation-config vllm --enable-prompt-tokens-details"
    command = [python, "-m", "vllm.entrypoints.openai.api_server", *options.split()]
    with supervise_process(command, work_directory / "vllm.log", CPU_ENVIRONMENT) as server:
        while not is_server_healthy(port):
            assert server.poll() is None, (work_directory / "vllm.log").read_text()[-3000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"


def compare_schedules(work_directory):
    if "TTME_VLLM_PYTHON" not in os.environ:
        print("Skipped the real server: see CONTRIBUTING.md for TTME_VLLM_PYTHON.")
        return
    measurements = []
    with start_cpu_vllm(os.environ["TTME_VLLM_PYTHON"], work_directory) as url:
        memory_path = write_initial_memory(work_directory, 12)
        argv = ["run", "tttdiscover", "--model", MODEL, "--endpoint", url, "--memory-from", memory_path]
        run_ttme(*argv, "--steps", 1, "--candidates", 2, "--seed", 9, "--out", work_directory / "real-warm-up")
        for initializer in (barrier.install_barrier_schedule, None):
            run_directory = work_directory / f"real-{len(measurements)}"
            run_ttme(
                *argv, "--steps", 3, "--parents", 4, "--candidates", 4, "--out", run_directory, initializer=initializer
            )
            token_count = query_rows(run_directory, "SELECT sum(reply_tokens) AS total FROM calls")[0]["total"]
            measurements.append((get_search_seconds([run_directory]), token_count))
    (barrier_seconds, barrier_tokens), (ttme_seconds, ttme_tokens) = measurements
    speedup = barrier_seconds / ttme_seconds
    yield "3 steps of 4 x 4 on a real vLLM server, on a CPU", barrier_seconds, ttme_seconds, "s", speedup, ""
    yield "  tokens generated, TTME / barrier", barrier_tokens, ttme_tokens, "", ttme_tokens / barrier_tokens, ""
