"""Loads each framework's defaults and costs from its defaults.toml, without importing the framework."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class FrameworkDefaults:
    """The contents of one defaults.toml, whose comments document the fields."""

    trainer: str
    trains_lora: bool
    has_paper_environment: bool
    passes_constructions: bool
    trains_in_checkout: bool
    typical_reply_tokens: int
    share_using_full_budget: float
    weights_gb: int
    specific_settings: list[str]
    defaults: dict[str, Any]
    paper: dict[str, Any]
    budgets: dict[str, int]
    seed_memory_mb: dict[str, int]
    archive_mb_per_parent: dict[str, float]
    libraries: dict[str, str]

    @property
    def paper_candidate_count(self) -> int:
        return self.paper["steps"] * self.paper["parents"] * self.paper["candidates"]


@cache
def load_framework_defaults() -> dict[str, FrameworkDefaults]:
    files = sorted(Path(__file__).parents[1].glob("frameworks/*/defaults.toml"), reverse=True)
    return {file.parent.name: FrameworkDefaults(**tomllib.loads(file.read_text(encoding="utf-8"))) for file in files}
