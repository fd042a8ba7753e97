"""Fetches a model's files from a directory or the model hub, and reads its version and configuration."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ttme.exceptions import TtmeError
from ttme.utils.files import MEBIBYTE

MAX_TIMEOUT_SECONDS = 86_400
_TOKENIZER_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]


def fetch_model(model: str, revision: str | None, *, include_weights: bool = False) -> Path:
    """Return the directory of the model's files. Download them unless `model` is a local directory."""
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import constants, snapshot_download

    # Sites with a caching mirror set this to years, which overflows the poll in httpcore2 2.19.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    patterns = [*_TOKENIZER_FILES, "*.safetensors"] if include_weights else _TOKENIZER_FILES
    try:
        directory = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the hub's errors share no base class
        raise TtmeError(
            f"The model {model} is neither a directory nor available from the hub: {str(error).partition('\n')[0]}\n"
            "Check the name. If it is the name on a server such as Ollama or llama.cpp, pass --api chat. "
            "Without a network, download it beforehand and set HF_HUB_OFFLINE=1, or pass its directory as --model."
        ) from None
    index = read_config(directory, "model.safetensors.index.json")
    weight_files = set(index["weight_map"].values()) if index else {"model.safetensors"}
    if include_weights and (missing := sorted(name for name in weight_files if not (directory / name).exists())):
        raise TtmeError(f"The local copy of {model} lacks {missing[0]}. With network access, run: hf download {model}")
    return directory


def get_model_version(directory: Path) -> str:
    """Return the hub revision. For a local model, hash the size and the last MiB of each file of weights."""
    if directory.parent.name == "snapshots":
        return f"revision {directory.name[:12]}"
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            file.seek(max((size := file.seek(0, os.SEEK_END)) - MEBIBYTE, 0))
            digest.update(str(size).encode() + file.read())
    return f"weights {digest.hexdigest()[:12]}"


def read_config(directory: Path, file_name: str = "config.json") -> dict[str, Any] | None:
    path = directory / file_name
    return json.loads(path.read_bytes()) if path.is_file() else None
