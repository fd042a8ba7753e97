"""The inputs and configuration that are resolved before a search or a probe starts."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ttme.config.settings import Settings
from ttme.inference.template import ChatTemplate
from ttme.methods import Context, Method
from ttme.methods.ttme.templates import PromptTemplates
from ttme.runs.initial_solution import InitialSolution
from ttme.runs.lineage import FixedParent
from ttme.runs.method_file import MethodFile
from ttme.store import Store
from ttme.store.metadata import TaskRecord
from ttme.tasks import file_selection
from ttme.tasks.catalog import Task
from ttme.tasks.task_file import TaskFile

UPSTREAM_DIRECTORY = "upstream"  # for upstream's own logs and weights


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    """A run's settings, and the files that they name."""

    settings: Settings
    task: Task
    templates: PromptTemplates
    method_file: MethodFile | None
    initial_solution: InitialSolution | None

    def get_identity(self) -> dict[str, Any]:
        """Return the metadata that a resumed run must match."""
        method = self.method_file
        return {
            "settings": self.settings.to_record(),
            "task": asdict(build_task_record(self.task)),
            "method": {"sha256": method and method.sha256, "helpers": method and method.helpers_sha256},
            "prompts": self.templates.hashes,
        }


def build_task_record(task: Task) -> TaskRecord:
    if isinstance(user_task := task.user_task, TaskFile):
        files_hash = file_selection.hash_files(user_task.files) if user_task.files else None
        return TaskRecord(task.name, task.maximize, hashlib.sha256(user_task.source.encode()).hexdigest(), files_hash)
    if user_task:
        return TaskRecord(task.name, task.maximize, user_task.sha256, is_folder=True, config=user_task.config_name)
    return TaskRecord(task.name, task.maximize, None)


@dataclass(frozen=True)
class ProbeSpec:
    """Configures a one-step search on fixed `parents`, with briefs from the method that `build_method` returns."""

    parents: list[FixedParent]
    build_method: Callable[[Context], Method]
    initialize_store: Callable[[Store], None]  # writes the probe's initial records at launch


@dataclass(frozen=True, kw_only=True)
class RunSpec(RunInputs):
    """A run's inputs, with the chat template and the directories of this launch."""

    chat_template: ChatTemplate | None  # None for api=chat
    run_directory: Path
    checkout: Path
    probe: ProbeSpec | None = None

    @property
    def upstream_directory(self) -> Path:
        return self.run_directory / UPSTREAM_DIRECTORY
