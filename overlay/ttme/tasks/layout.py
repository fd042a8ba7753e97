"""Locating the seed, the evaluator and the configurations of a task directory, in the layouts that are in use."""

from pathlib import Path

from ttme.exceptions import UsageError
from ttme.tasks.languages import SOURCE_SUFFIXES
from ttme.tasks.secrets import YAML_SUFFIXES, is_private_name

PROGRAM_STEM = "initial_program"
EVALUATOR_FILE = "evaluator.py"
PACKAGE_DIRECTORY = "src"
CONFIG_DIRECTORY = "configs"
# Glob patterns of the directories that may contain the seed and the evaluator, in order of precedence.
CODE_DIRECTORIES = ("", "evaluator/", f"{PACKAGE_DIRECTORY}/", f"{PACKAGE_DIRECTORY}/*/")

_REQUIREMENT = f"A task needs {PROGRAM_STEM}.py, or that name with another language's suffix, and {EVALUATOR_FILE}."


def is_task_directory(path: Path) -> bool:
    """Return whether `path` is a directory, or a YAML file that selects one of a directory's configurations."""
    return path.is_dir() or path.suffix in YAML_SUFFIXES


def get_task_directory(path: Path) -> Path:
    """Return the directory of a task file, a task directory or one of its configurations."""
    if path.is_dir():
        return path
    parent = path.absolute().parent if len(path.parts) == 1 else path.parent
    is_nested = path.suffix in YAML_SUFFIXES and parent.name == CONFIG_DIRECTORY
    return parent.parent if is_nested and not (parent / EVALUATOR_FILE).is_file() else path.parent


def find_config_files(path: Path) -> list[Path]:
    """Return the configuration files for `path`. The first is the one used."""
    if not path.is_dir():
        return [path]
    for directory, pattern in ((path, "config*"), (path / CONFIG_DIRECTORY, "[!.]*")):
        defaults = [file for suffix in YAML_SUFFIXES if (file := directory / f"config{suffix}").is_file()]
        if len(defaults) > 1:
            raise UsageError(f"{directory} has both config.yaml and config.yml. Name one: --task {defaults[0]}")
        if files := defaults or sorted(file for file in directory.glob(pattern) if file.suffix in YAML_SUFFIXES):
            return files
    return []


def find_evaluator(directory: Path) -> Path:
    paths = _find_files(directory, EVALUATOR_FILE, "eval")
    if len(paths) > 1:
        raise UsageError(f"{directory} has several evaluators: {_format_paths(directory, paths)}. Keep one.")
    return paths[0]


def find_seed_program(directory: Path, preferred_suffix: str) -> Path:
    """Return the seed. Among several, prefer `preferred_suffix`, then Python, then a programming language's suffix."""
    paths = _find_files(directory, f"{PROGRAM_STEM}.*", "init")
    for suffixes in ([preferred_suffix.lower()], [".py"], SOURCE_SUFFIXES):
        paths = [path for path in paths if path.suffix.lower() in suffixes] or paths
    if len(paths) > 1:
        hint = "Select one with file_suffix in the configuration."
        raise UsageError(f"{directory} has several seeds: {_format_paths(directory, paths)}. {hint}")
    return paths[0]


def _find_files(directory: Path, pattern: str, similar_prefix: str) -> list[Path]:
    """Return the matches in the first of CODE_DIRECTORIES that has any. Raise UsageError if none has."""
    for prefix in CODE_DIRECTORIES:
        paths = [path for path in sorted(directory.glob(prefix + pattern)) if path.is_file()]
        if paths := [path for path in paths if not is_private_name(path.name) and not path.name.endswith("~")]:
            return paths
    similar = min(directory.glob(f"{similar_prefix}*.*"), default=None)
    hint = f" It has {similar.name}, which needs that name." if similar else ""
    raise UsageError(f"{directory} has no {pattern.replace('*', 'py')}. {_REQUIREMENT}{hint}")


def _format_paths(directory: Path, paths: list[Path]) -> str:
    return ", ".join(str(path.relative_to(directory)) for path in paths)
