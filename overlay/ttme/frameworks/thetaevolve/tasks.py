"""Locates and writes the gym's three files for a task: seed program, evaluator and configuration."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from ttme.runs.spec import RunSpec

_EXAMPLE_DIRECTORIES = {
    "ac2": "second_autocorr_inequality",
    "ac3": "third_autocorr_inequality",
    "hadamard": "hadamard_matrix",
}
_NO_TIMEOUT = 10**9  # the gym's timeout would include the time in the executor's queue


@dataclass(frozen=True)
class GymFiles:
    """The paths of one task's files."""

    program: Path
    evaluator: Path
    config: Path


def _get_example_directory(task: str, checkout: Path) -> Path:
    """Return upstream's directory for `task`. A user task gets AC3's, whose evaluator is loaded but never called."""
    return checkout / "openevolve_adapted" / "examples" / _EXAMPLE_DIRECTORIES.get(task, _EXAMPLE_DIRECTORIES["ac3"])


def get_gym_files(task: str, checkout: Path, upstream_directory: Path) -> GymFiles:
    example = _get_example_directory(task, checkout)
    is_paper_task = task in _EXAMPLE_DIRECTORIES
    program = example / "initial_programs" / "initial_program.py" if is_paper_task else upstream_directory / "seed.py"
    return GymFiles(program, example / "evaluators" / "evaluator_modular.py", upstream_directory / "config.yaml")


def write_gym_files(spec: RunSpec) -> GymFiles:
    """Audited as "Budget" (score): --budget replaces MAX_RUNTIME in a copy of the task's YAML (prompt and timeout)."""
    task = spec.settings.task
    budget = spec.settings.budget
    files = get_gym_files(task, spec.checkout, spec.upstream_directory)
    example = _get_example_directory(task, spec.checkout)
    config = yaml.safe_load((example / "configs" / f"config_{example.name}_it_XL.yaml").read_bytes())
    config["variables"]["MAX_RUNTIME"] = int(budget) if budget.is_integer() else budget
    config["evaluator"]["timeout"] = _NO_TIMEOUT
    if spec.task.user_task:
        files.program.write_text(spec.task.user_task.seed_program.strip("\n"), encoding="utf-8")
        # The gym would interpolate variables into the user's text.
        config |= {"language": spec.task.language.name, "variables": {}}
    files.config.write_text(yaml.safe_dump(config, sort_keys=False))
    return files
