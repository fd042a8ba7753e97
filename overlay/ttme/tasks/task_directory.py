"""Loading a task directory in OpenEvolve's layout: a seed, an evaluator, a configuration and related files."""

import ast
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from ttme.exceptions import UsageError
from ttme.tasks import file_selection, layout
from ttme.tasks.evolve_blocks import split_evolve_blocks
from ttme.tasks.holdout import DIRECTORY_FUNCTION, list_holdout_paths
from ttme.tasks.languages import PYTHON, Language, normalize_language_name
from ttme.tasks.secrets import redact_source, remove_private_keys
from ttme.tasks.task_file import read_source
from ttme.utils.code_blocks import parse_python
from ttme.utils.files import read_text
from ttme.utils.text import collapse_whitespace, flatten_dict

DEFAULT_TEMPLATE = "system_message"


class TaskConfig(BaseModel):
    """The keys that TTME uses, with OpenEvolve's defaults."""

    system_message: str = Field("", alias="prompt.system_message")
    template_dir: str = Field("", alias="prompt.template_dir")
    timeout_seconds: float = Field(300, alias="evaluator.timeout", gt=0, allow_inf_nan=False)
    is_cascade_enabled: bool = Field(True, alias="evaluator.cascade_evaluation")
    cascade_thresholds: list[float] = Field([0.5, 0.75, 0.9], alias="evaluator.cascade_thresholds")
    feature_dimensions: list[str] = Field([], alias="database.feature_dimensions")  # metrics excluded from the score
    evaluator_args: dict[str, Any] = Field({}, alias="evaluator.evaluator_args")
    language: str = Field("", alias="language", pattern=r"^[\w+#. -]{0,40}$")
    file_suffix: str = Field(PYTHON.suffix, alias="file_suffix", pattern=r"^(\.?[\w+-][\w+.-]{0,20})?$")

    @field_validator("file_suffix")
    @classmethod
    def _add_dot(cls, suffix: str) -> str:
        return f".{suffix.removeprefix('.')}" if suffix else PYTHON.suffix


@dataclass(frozen=True, kw_only=True)
class TaskDirectory:
    """A task whose evaluator runs each program itself."""

    seed_program: str
    seed_name: str  # like the other names, a key of `files`
    evaluator_name: str
    language: Language
    defines_holdout: bool
    config: TaskConfig
    config_name: str | None
    files: Mapping[str, bytes]
    sha256: str
    notices: list[str]  # for the user

    @property
    def import_roots(self) -> list[str]:
        """The subdirectories whose modules can be imported: the evaluator's, and `src` if it has Python files."""
        modules = (name for name in self.files if name.endswith(".py"))
        has_packages = any(name.startswith(f"{layout.PACKAGE_DIRECTORY}/") for name in modules)
        roots = [self.evaluator_name.rpartition("/")[0], layout.PACKAGE_DIRECTORY * has_packages]
        return list(dict.fromkeys(filter(None, roots)))


def read_configured_timeout(path: Path) -> float:
    config_paths = layout.find_config_files(path)
    return _validate_config(config_paths, _read_config(config_paths)).timeout_seconds


def load_task_directory(path: Path, *, has_holdout: bool = False) -> TaskDirectory:
    """Load the task for the search, or with `has_holdout` for the held-out evaluation."""
    directory = layout.get_task_directory(path)
    config_paths = layout.find_config_files(path)
    values = _read_config(config_paths)
    public_values = remove_private_keys(values)
    config = _validate_config(config_paths, public_values)
    seed_path = layout.find_seed_program(directory, config.file_suffix)
    evaluator_path = layout.find_evaluator(directory)
    language = _get_language(seed_path, config)
    program = _read_seed_program(seed_path, language)
    evaluator_names = _list_evaluator_names(evaluator_path)
    seed_name, evaluator_name = (str(file.relative_to(directory)) for file in (seed_path, evaluator_path))
    config_name = os.path.relpath(config_paths[0], directory) if config_paths else None
    config_json = json.dumps(public_values, default=str).encode()
    config_text = "\n".join(map(str, flatten_dict({str(key): item for key, item in public_values.items()}).values()))
    required_names = [seed_name, evaluator_name, *filter(None, [config_name])]
    selection = file_selection.select_for_task_directory(
        directory, required_names, config_text, language, has_holdout=has_holdout
    )
    files = selection.files
    if missing_names := [name for name in (seed_name, evaluator_name) if name not in files]:
        raise UsageError(f"{directory}: {missing_names[0]} is hidden or held out, so the search cannot use it.")
    if not language.is_python:  # without a byte order mark or CRLF, which would change the task's hash
        files[seed_name] = f"{program}\n".encode()
    if template := _find_system_template(directory, config):
        if any(map(template.resolve().is_relative_to, list_holdout_paths(directory))):
            raise UsageError(f"{template} is held out, so it cannot be the prompt's system message.")
        config.system_message = read_text(template)
        files[f"{template.parent.name}/{template.name}"] = config.system_message.encode()
    elif config.system_message == DEFAULT_TEMPLATE:
        config.system_message = ""
    hashed_files = {name: data for name, data in files.items() if name != config_name} | {"": config_json}
    definition = f"def {DIRECTORY_FUNCTION}(".encode()
    is_star_imported = "*" in evaluator_names and any(definition in data for data in files.values())
    return TaskDirectory(
        seed_program=program,
        seed_name=seed_name,
        evaluator_name=evaluator_name,
        language=language,
        defines_holdout=DIRECTORY_FUNCTION in evaluator_names or is_star_imported,
        config=config,
        config_name=config_name,
        files=files,
        sha256=file_selection.hash_files(hashed_files),
        notices=_list_config_notices(config_paths, values, config) + selection.list_notices(),
    )


def _get_language(seed_path: Path, config: TaskConfig) -> Language:
    """As in OpenEvolve, the seed's suffix applies unless `file_suffix` is set to something other than .py."""
    suffix = seed_path.suffix if config.file_suffix == PYTHON.suffix else config.file_suffix
    if suffix == PYTHON.suffix and (not config.language or parse_python(read_text(seed_path))):
        return PYTHON
    return Language(normalize_language_name(config.language or suffix), suffix)


def _read_seed_program(path: Path, language: Language) -> str:
    program = (read_source(path) if language.is_python else redact_source(read_text(path))).strip("\n")
    if not program.strip():
        raise UsageError(f"{path} is empty.")
    try:
        split_evolve_blocks(program, language)
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from None
    return program


def _list_evaluator_names(path: Path) -> set[str | None]:
    """Return the names that the evaluator defines, imports or uses. Raise UsageError if `evaluate` is not one."""
    nodes = ast.walk(ast.parse(read_source(path)))
    names = {getattr(node, field, None) for node in nodes for field in ("name", "asname", "id")}
    if names.isdisjoint({"evaluate", "*"}):
        raise UsageError(f"{path} does not define evaluate(program_path).")
    return names


def _read_config(config_paths: list[Path]) -> dict[str, Any]:
    import yaml

    try:
        values = yaml.safe_load(read_text(config_paths[0]).replace("\N{NO-BREAK SPACE}", " ")) if config_paths else None
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may contain an API key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{config_paths[0]}{line}: not YAML: {collapse_whitespace(error.problem or '')}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UsageError(f"{config_paths[0]}: not YAML.") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{config_paths[0]} should contain keys and values, such as `evaluator: {{timeout: 60}}`.")
    return values or {}


def _validate_config(config_paths: list[Path], values: dict[str, Any]) -> TaskConfig:
    for name in ("prompt", "evaluator", "database"):
        if not isinstance(values.get(name), dict | None):
            raise UsageError(f"{config_paths[0]}: {name} should be a mapping, with a space after each colon.")
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    entries = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    entries |= {key: values.get(key) for key in ("language", "file_suffix")}
    try:
        return TaskConfig.model_validate({key: value for key, value in entries.items() if value is not None})
    except ValidationError as error:
        messages = (f"{config_paths[0]}: {detail['loc'][0]}: {detail['msg']}." for detail in error.errors())
        raise UsageError("\n".join(messages)) from None


def _list_config_notices(config_paths: list[Path], values: dict[str, Any], config: TaskConfig) -> list[str]:
    notices = []
    if len(config_paths) > 1:
        hint = f"For another: --task {config_paths[1]}"
        notices.append(f"of {len(config_paths)} configurations, {config_paths[0].name} is used. {hint}")
    used_keys = tuple(field.alias or "" for field in TaskConfig.model_fields.values())
    keys = flatten_dict({str(key): value for key, value in values.items()})
    if ignored_keys := [key for key in keys if not key.startswith(used_keys)]:
        notices.append(f"these keys of {config_paths[0].name} are not used: {', '.join(ignored_keys)}")
    if not config.system_message.strip():
        notices.append("there is no prompt.system_message, so the model is shown only the program and its metrics.")
    return notices


def _find_system_template(directory: Path, config: TaskConfig) -> Path | None:
    """Return the file in `template_dir` that `system_message` names, if any."""
    name = config.system_message.strip() or DEFAULT_TEMPLATE
    if not config.template_dir or not re.fullmatch(r"[\w.-]{1,100}", name):
        return None
    relative = Path(config.template_dir)  # to OpenEvolve's working directory, which may be any ancestor
    ancestors = directory.resolve().parents
    for search_path in (directory / relative, directory / relative.name, *(parent / relative for parent in ancestors)):
        if (template := search_path / f"{name}.txt").is_file():
            return template
    if name == DEFAULT_TEMPLATE:
        return None
    raise UsageError(f"{directory}: prompt.system_message names the template {relative / name}.txt, which is missing.")
