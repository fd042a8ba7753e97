"""python -m benchmarks.token_runs ENDPOINT OUTPUT_DIRECTORY SEED [ARM...]

Runs the searches of the token benchmark on a chat server whose thinking is off, and writes one JSON file for each.
`benchmarks.token_results` summarizes those files. A search that has its file is skipped, and TTME's others resume.
"""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import yaml
from aiohttp import web

from benchmarks.small_jobs import install_openevolve
from tests.support.runner import query_rows
from tests.support.server import LoopbackServer

TASK_DIRECTORY = Path(__file__).with_name("max_cut")
PEER = "openevolve"
ARMS = ("none", "ttme", "ttme-adaptive", PEER)
STEP_COUNT, PARENT_COUNT, CANDIDATE_COUNT = 4, 1, 2
TEMPERATURE, REPLY_TOKENS, CONTEXT_TOKENS = 0.7, 640, 4096
TIMEOUT_SECONDS = 36_000  # a CPU server may be shared by several searches


class CountingProxy(LoopbackServer):
    """Forwards chat requests to `endpoint`, and appends each to `log_path` with its reply and token counts."""

    def __init__(self, endpoint, log_path):
        super().__init__()
        self.endpoint = endpoint.removesuffix("/").removesuffix("/v1")
        self.log_path = log_path

    def get_routes(self):
        return [web.post("/v1/chat/completions", self._forward_request)]

    async def _forward_request(self, request):
        body = {key: value for key, value in (await request.json()).items() if not key.startswith("stream")}
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
        async with aiohttp.request("POST", self.endpoint + request.path, json=body, timeout=timeout) as response:
            reply = await response.json()
        if "usage" in reply:
            with self.log_path.open("a") as log:
                print(json.dumps({"time": time.time(), "request": body, "reply": reply}), file=log)
        return web.json_response(reply, status=response.status)

    def read_token_counts(self):
        """Return each request's (end time, prompt and reply tokens)."""
        records = map(json.loads, self.log_path.read_text().splitlines())
        return [(record["time"], record["reply"]["usage"]["total_tokens"]) for record in records]


def run_ttme(arm, seed, url, directory):
    """Return each candidate's (time, score), and the tokens of the memory calls."""
    settings = {
        "task": TASK_DIRECTORY,
        "arm": arm,
        "seed": seed,
        "api": "chat",
        "model": "served",
        "endpoint": url,
        "steps": STEP_COUNT,
        "parents": PARENT_COUNT,
        "candidates": CANDIDATE_COUNT,
        "temperature": TEMPERATURE,
        "reply_tokens": REPLY_TOKENS,
        "memory.reply_tokens": REPLY_TOKENS,
        "context": CONTEXT_TOKENS,
        "silence_seconds": TIMEOUT_SECONDS,
    }
    options = [f"--set={key}={value}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "ttme", "run", "tttdiscover", f"--out={directory}", *options], check=True)
    rows = query_rows(directory, "SELECT ended, score FROM candidates JOIN calls ON candidate = id")
    query = "SELECT total(prompt_tokens + reply_tokens) AS tokens FROM calls WHERE operation != 'generate'"
    return [(row["ended"], row["score"]) for row in rows], int(query_rows(directory, query)[0]["tokens"])


def build_peer_config(seed, url):
    """Return OpenEvolve's settings for a small model, a short run and few tokens."""
    return yaml.safe_load((TASK_DIRECTORY / "config.yaml").read_text()) | {
        "max_iterations": STEP_COUNT * PARENT_COUNT * CANDIDATE_COUNT,
        "log_level": "WARNING",
        "random_seed": None,  # which would be sent with every request, so that equal prompts got equal replies
        "diff_based_evolution": False,  # a 3B model rarely writes a diff that applies
        "llm": {
            "api_base": f"{url}/v1",
            "api_key": "none",
            "models": [{"name": "served", "weight": 1.0}],
            "temperature": TEMPERATURE,
            "max_tokens": REPLY_TOKENS,
            "timeout": TIMEOUT_SECONDS,
        },
        "database": {"num_islands": 1, "random_seed": seed},
        "evaluator": {"parallel_evaluations": 2, "cascade_evaluation": False, "timeout": 20},
        "evolution_trace": {"enabled": True, "buffer_size": 1, "include_code": True},
    }


def run_peer(seed, url, directory):
    directory.mkdir()
    install_openevolve(directory)
    config = build_peer_config(seed, url)
    config["prompt"] |= {"num_top_programs": 1, "num_diverse_programs": 0}
    (directory / "config.json").write_text(json.dumps(config))
    # OpenEvolve has no sandbox, so all that it can write to is its own directory.
    sandbox = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--bind", directory, directory, "--chdir", directory]
    sandbox += ["--unshare-pid", "--proc", "/proc", "--die-with-parent", "--clearenv", "--setenv", "TMPDIR", directory]
    task_files = [TASK_DIRECTORY / "initial_program.py", TASK_DIRECTORY / "evaluator.py"]
    subprocess.run([*sandbox, "venv/bin/openevolve-run", *task_files, "-c", "config.json", "-o", "out"], check=True)
    traces = map(json.loads, (directory / "out/evolution_trace.jsonl").read_text().splitlines())
    return [(trace["timestamp"], trace["child_metrics"].get("combined_score") or None) for trace in traces], 0


def record_search(endpoint, output_directory, seed, arm):
    directory = output_directory / f"{arm}-{seed}"
    if (result_path := directory.with_suffix(".json")).exists():
        return
    log_path = directory.with_suffix(".jsonl")
    if arm == PEER:  # whose interrupted search starts again
        shutil.rmtree(directory, ignore_errors=True)
        log_path.unlink(missing_ok=True)
    with CountingProxy(endpoint, log_path) as proxy:
        arguments = (seed, proxy.url, directory)
        candidates, memory_tokens = run_peer(*arguments) if arm == PEER else run_ttme(arm, *arguments)
    token_counts = proxy.read_token_counts()
    points = [
        (sum(tokens for end_time, tokens in token_counts if end_time <= candidate_time), score)
        for candidate_time, score in sorted(candidates, key=lambda candidate: candidate[0])
    ]
    total_tokens = sum(tokens for _, tokens in token_counts)
    result = {"arm": arm, "seed": seed, "tokens": total_tokens, "memory_tokens": memory_tokens, "points": points}
    result_path.write_text(json.dumps(result) + "\n")


def main(endpoint, output_directory, seed, *arms):
    (output_directory := Path(output_directory).resolve()).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda arm: record_search(endpoint, output_directory, int(seed), arm), arms or ARMS))


if __name__ == "__main__":
    main(*sys.argv[1:])
