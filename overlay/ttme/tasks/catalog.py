"""The paper's tasks, and resolving a task's name or path."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttme.exceptions import UsageError
from ttme.tasks import scores
from ttme.tasks.languages import PYTHON, Language
from ttme.tasks.layout import get_task_directory, is_task_directory
from ttme.tasks.task_directory import TaskDirectory
from ttme.tasks.task_file import TaskFile

DEMO_PATH = Path(__file__).with_name("demo.py")


@dataclass(frozen=True)
class Task:
    """One of the paper's tasks, a task file or a task directory."""

    name: str
    maximize: bool
    user_task: TaskFile | TaskDirectory | None = None
    holdout: TaskFile | TaskDirectory | None = None  # `user_task` with its held-out files, if it defines a holdout

    @property
    def language(self) -> Language:
        return self.user_task.language if isinstance(self.user_task, TaskDirectory) else PYTHON

    def compute_exact_score(self, construction: Any) -> float:
        """Return the score on a paper task. Raise ValueError with the reason if `construction` is invalid."""
        return _SCORE_FUNCTIONS[self.name](construction)


_SCORE_FUNCTIONS = {
    "ac1": scores.ac1,
    "ac2": scores.compute_ac2_score,
    "ac3": scores.compute_ac3_score,
    "erdos": scores.compute_erdos_score,
    "hadamard": scores.compute_hadamard_score,
}
PAPER_TASKS = {name: Task(name, maximize=name in ("ac2", "hadamard")) for name in _SCORE_FUNCTIONS}


def locate_task(name_or_path: str) -> Path:
    """Return the path of a task that is not one of the paper's. Raise UsageError for an unknown name."""
    path = DEMO_PATH if name_or_path == "demo" else Path(os.path.expanduser(name_or_path))  # noqa: PTH111
    if not (path.suffix or os.sep in name_or_path or os.path.exists(path)):  # noqa: PTH110
        names = [*PAPER_TASKS, "demo"]
        matches = difflib.get_close_matches(name_or_path.lower(), names, 1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        choices = f"{', '.join(names)}, a task file or a task directory"
        raise UsageError(f"Unknown task {name_or_path!r}.{hint} Give {choices}.")
    return path


def get_task_name(name_or_path: str) -> str:
    if name_or_path in (*PAPER_TASKS, "demo"):
        return name_or_path
    path = Path(name_or_path)
    if not is_task_directory(path):
        return path.stem
    directory = get_task_directory(path).resolve()  # a numeric name is one size of the parent directory's problem
    return f"{directory.parent.name}-{directory.name}" if directory.name.isdigit() else directory.name
