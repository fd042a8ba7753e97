"""Preloads a run's slow imports in the fork server. Upstream's modules are excluded, because each run patches them."""

import importlib
from contextlib import suppress

for name in [
    "torch",
    "tinker",
    "wandb",
    "peft",
    "ray",
    "chz",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.processing_auto",
    "ttme.runner.launch",
    "ttme.cli.main",
    "ttme.analysis.summary",
    "tests.support.runner",
    "matplotlib.pyplot",
    "httpx2",
    "sympy.parsing.sympy_parser",
]:
    with suppress(ImportError):
        importlib.import_module(name)
