"""The local back end's files: RUN/checkpoints/NAME/ for resuming, and RUN/adapter/ for users."""

import shutil
from copy import copy
from pathlib import Path
from pickle import UnpicklingError

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ttme.exceptions import TtmeError
from ttme.training.policy import LoraPolicy
from ttme.utils.files import replace_atomically, sync_to_disk

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
OPTIMIZER_FILE = "optimizer.pt"
INITIAL_CHECKPOINT = "000000"  # the zero adapter, which vLLM may read again until the first update


class CheckpointDirectory:
    """Saves and restores a `LoraPolicy`. `model_id` and `revision` name the base model in the adapter's config."""

    def __init__(self, run_directory: Path, policy: LoraPolicy, model_id: str, revision: str | None = None) -> None:
        self._root = run_directory / "checkpoints"
        self._export_directory = run_directory / "adapter"
        self._policy = policy
        self._model_id = model_id
        self._revision = revision

    def get_path(self, name: str) -> Path:
        return self._root / Path(name).name

    def save_adapter(self, name: str) -> Path:
        """Write the adapter in PEFT's format, replacing what an interrupted save left under `name`."""
        directory = self.get_path(name)
        shutil.rmtree(directory, ignore_errors=True)
        config = copy(self._policy.model.peft_config["default"])
        config.base_model_name_or_path, config.revision, config.inference_mode = self._model_id, self._revision, True
        config.save_pretrained(directory)
        weights = get_peft_model_state_dict(self._policy.model, save_embedding_layers=False)
        try:
            save_file(weights, directory / WEIGHTS_FILE, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{directory / WEIGHTS_FILE}: {error}") from None
        shutil.copymode(directory / CONFIG_FILE, directory / WEIGHTS_FILE)  # safetensors ignores the umask
        return directory

    def save_checkpoint(self, name: str) -> None:
        directory = self.save_adapter(name)
        try:
            torch.save(self._policy.optimizer.state_dict(), directory / OPTIMIZER_FILE)
        except RuntimeError as error:
            raise OSError(f"{directory / OPTIMIZER_FILE}: {error}") from None
        sync_to_disk(*directory.iterdir(), directory, self._root)

    def load_checkpoint(self, name: str) -> None:
        directory = self.get_path(name)
        try:
            weights = load_file(directory / WEIGHTS_FILE)
            optimizer_state = torch.load(directory / OPTIMIZER_FILE, map_location="cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, SafetensorError, UnpicklingError) as error:
            cause = str(error).partition("\n")[0]
            hint = "Restore it from a copy of the run, or use a new --out."
            raise TtmeError(f"The checkpoint {directory} cannot be read: {cause}. {hint}") from None
        set_peft_model_state_dict(self._policy.model, weights)
        self._policy.optimizer.load_state_dict(optimizer_state)

    def export_adapter(self, name: str) -> None:
        """Copy the adapter of checkpoint `name` to RUN/adapter/. Each file is replaced atomically."""
        self._export_directory.mkdir(exist_ok=True)
        for file_name in (WEIGHTS_FILE, CONFIG_FILE):
            with replace_atomically(self._export_directory / file_name) as temporary_path:
                shutil.copyfile(self.get_path(name) / file_name, temporary_path)

    def delete_other_checkpoints(self, name: str) -> None:
        for directory in self._root.glob("*"):
            if directory.name != name:
                shutil.rmtree(directory)
