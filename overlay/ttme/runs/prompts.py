"""Loads the built-in prompt templates and the user's overrides."""

from functools import lru_cache
from importlib.resources import files
from pathlib import Path

from ttme.config.resolution import format_suggestion
from ttme.exceptions import UsageError
from ttme.methods.ttme.templates import EXAMPLE_INPUTS, PromptTemplates
from ttme.utils.files import read_text


def load_templates(directory: str | None) -> PromptTemplates:
    names = {f"{name}.jinja": name for name in EXAMPLE_INPUTS}
    paths = {name: Path(str(files("ttme.methods.ttme") / "prompts" / file)) for file, name in names.items()}
    overrides = {}
    if directory is not None:
        visible_paths = Path(directory).glob("[!.]*")
        if not (user_paths := [path for path in visible_paths if ".jinja" in path.name or path.stem in EXAMPLE_INPUTS]):
            raise UsageError(f"{directory} is not a directory that contains any of {', '.join(names)}.")
        for path in user_paths:
            if path.name in names:
                overrides[names[path.name]] = path
            elif not path.name.endswith("~"):
                raise UsageError(f"{path} replaces no template. {format_suggestion(path.name, names)}")
    sources = {name: (str(path), read_text(path).strip()) for name, path in (paths | overrides).items()}
    return _compile_templates(tuple(sources.items()), tuple(overrides))


@lru_cache(maxsize=4)  # a launch loads its inputs several times
def _compile_templates(
    sources: tuple[tuple[str, tuple[str, str]], ...], overridden_names: tuple[str, ...]
) -> PromptTemplates:
    return PromptTemplates(dict(sources), overridden_names)
