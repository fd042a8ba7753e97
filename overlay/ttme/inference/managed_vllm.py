"""Starts vLLM servers on this machine's GPUs, and stops them on every exit path."""

import json
import math
import os
import secrets
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from ttme.exceptions import TtmeError
from ttme.inference.hub import read_config
from ttme.inference.placement import Gpu
from ttme.utils.processes import supervise_process

STARTUP_TIMEOUT_SECONDS = 3600
MIDDLEWARE_DIRECTORY = Path(__file__).with_name("vllm_middleware")


@dataclass(frozen=True, kw_only=True)
class ServerSpec:
    """The model and the options of each managed server."""

    model: str
    revision: str | None
    model_directory: Path
    context_window: int
    flags: Sequence[str]  # added to the command line
    environment: Mapping[str, str]


def find_vllm() -> str | None:
    return shutil.which("vllm", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def build_rope_override(model_directory: Path) -> str | None:
    """Return the --hf-overrides value that preserves a YaRN model's attention scale, or None if none is needed.

    vLLM 0.22 and SGLang multiply the scale by `attn_factor`. vLLM 0.36 reads only `attention_factor`, the whole scale.
    """
    config = read_config(model_directory) or {}
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) != "yarn" or "attn_factor" not in rope or "attention_factor" in rope:
        return None
    scale = (0.1 * math.log(max(rope["factor"], 1)) + 1) * rope["attn_factor"]
    # The override replaces all of `rope_parameters`, so it repeats the unchanged keys.
    rope = {"rope_theta": config.get("rope_theta")} | rope | {"rope_type": "yarn", "attention_factor": round(scale, 9)}
    return json.dumps({"rope_parameters": rope})


def check_vocabulary(model_directory: Path) -> None:
    """Raise TtmeError if gpt-oss's vocabulary is missing offline. vLLM downloads it regardless of HF_HUB_OFFLINE."""
    from huggingface_hub import constants

    is_stored = os.environ.get("TIKTOKEN_ENCODINGS_BASE") or os.environ.get("TIKTOKEN_RS_CACHE_DIR")
    is_unavailable = constants.HF_HUB_OFFLINE and not is_stored
    if is_unavailable and (read_config(model_directory) or {}).get("model_type") == "gpt_oss":
        raise TtmeError(
            "Offline, vLLM needs gpt-oss's vocabulary on disk. Set TIKTOKEN_RS_CACHE_DIR as docs/reproducing.md shows."
        )


def build_serve_command(spec: ServerSpec, gpu_count: int, port: int) -> list[str]:
    options = {
        "--tensor-parallel-size": max(gpu_count, 1),
        "--max-model-len": spec.context_window,
        "--max-num-seqs": 640,  # a step's 512 candidates and its memory calls
        "--generation-config": "vllm",
        "--middleware": "ttme_authentication.ApiKeyMiddleware",
        "--revision": spec.revision,
        "--tokenizer-revision": spec.revision,
        "--hf-overrides": build_rope_override(spec.model_directory),
    }
    arguments = [str(item) for name, value in options.items() if value is not None for item in (name, value)]
    flags = ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
    address = ["--host", "127.0.0.1", "--port", str(port)]  # last, because later options take precedence
    return [find_vllm() or "vllm", "serve", spec.model, *arguments, *flags, *spec.flags, *address]


@contextmanager
def start_servers(spec: ServerSpec, gpu_groups: list[list[Gpu]], log_directory: Path) -> Iterator[tuple[str, ...]]:
    """Yield the URL of one server per GPU group. Set TTME_API_KEY to their key: other users can reach loopback."""
    with ExitStack() as sockets:
        ports = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in gpu_groups]
    key = os.environ["TTME_API_KEY"] = secrets.token_hex()
    base_env = {"VLLM_API_KEY": key, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    base_env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **spec.environment}
    base_env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(MIDDLEWARE_DIRECTORY), os.environ.get("PYTHONPATH")]))
    with ExitStack() as stack:
        pending = []
        for index, (port, gpus) in enumerate(zip(ports, gpu_groups, strict=True)):
            log_path = log_directory / (f"vllm-{index}.log" if index else "vllm.log")
            env = base_env | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in gpus)}
            server = stack.enter_context(supervise_process(build_serve_command(spec, len(gpus), port), log_path, env))
            pending.append((server, port, log_path))
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while pending := [(server, port, path) for server, port, path in pending if not is_server_healthy(port)]:
            for server, _, log_path in pending:
                if server.poll() is not None or time.monotonic() > deadline:
                    tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-10:])
                    raise TtmeError(f"vLLM did not start. The end of {log_path}:\n{tail}")
            time.sleep(0.25)
        yield tuple(f"http://127.0.0.1:{port}" for port in ports)


def is_server_healthy(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
