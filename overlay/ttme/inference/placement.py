"""Allocates this machine's GPUs and CPU cores to inference servers."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ttme.inference.hub import read_config
from ttme.utils.files import MEBIBYTE

MAX_WEIGHTS_FRACTION = 0.5  # of a replica's memory; the rest holds the KV cache of a step's replies


@dataclass(frozen=True)
class Gpu:
    """A GPU that this process may use."""

    id: str  # as CUDA_VISIBLE_DEVICES names it
    name: str
    memory_bytes: int  # 0 if unknown


def list_gpus() -> list[Gpu]:
    try:
        query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(lines)))))
    ids = [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    gpus = []
    for gpu_id, line in zip(ids, lines, strict=False):
        name, _, mebibytes = line.partition(", ")
        gpus.append(Gpu(gpu_id, name, int(mebibytes) * MEBIBYTE if mebibytes.isdecimal() else 0))
    return gpus


def partition_gpus(model_directory: Path, available_gpus: list[Gpu] | None = None) -> list[list[Gpu]]:
    """Return each server's GPUs: the fewest that fit the weights, in a count that divides the attention heads."""
    gpus = list_gpus() if available_gpus is None else available_gpus
    config = read_config(model_directory) or {}
    head_count = (config.get("text_config") or config).get("num_attention_heads", 0)  # every size divides 0
    index = read_config(model_directory, "model.safetensors.index.json") or {}  # a small, one-file model has none
    weight_bytes = index.get("metadata", {}).get("total_size", 0)
    memory_bytes = min((gpu.memory_bytes for gpu in gpus), default=0)
    sizes = [size for size in (1, 2, 4, 8, 16) if size <= max(len(gpus), 1) and head_count % size == 0]
    size = next((size for size in sizes if weight_bytes <= MAX_WEIGHTS_FRACTION * memory_bytes * size), sizes[-1])
    return [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)] or [[]]


def count_program_cores(gpu_groups: list[list[Gpu]]) -> int:
    """Return the cores left for programs. Servers get at most half: one per API process, engine and GPU."""
    core_count = len(os.sched_getaffinity(0))
    return core_count - min(sum(2 + len(gpus) for gpus in gpu_groups), core_count // 2)
