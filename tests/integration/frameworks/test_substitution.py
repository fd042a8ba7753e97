"""Checks the audit's list of substitutions against the attributes that a run replaces in upstream."""

import json
import sys
from functools import partial

import pytest

from tests.conftest import require_checkout
from tests.support.runner import run_ttme
from ttme.frameworks.imports import DeferredImport
from ttme.frameworks.substitution import list_substitutions


def record_replaced_attributes(checkout, output_path):
    """When the search ends, write the attribute names of TTME objects in upstream's modules and classes."""
    from ttme.search.controller import SearchController

    finish_search = SearchController.finish_search

    async def record_and_finish(controller):
        modules = [
            module for module in list(sys.modules.values()) if str(vars(module).get("__file__")).startswith(checkout)
        ]
        classes = [
            value
            for module in modules
            for value in vars(module).values()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        names = {name for owner in modules + classes for name, value in vars(owner).items() if is_ttme_object(value)}
        output_path.write_text(json.dumps(sorted(names - {"__loader__"})))  # audited as "Imports"
        await finish_search(controller)

    SearchController.finish_search = record_and_finish


def is_ttme_object(value):
    if isinstance(value, DeferredImport):  # audited as "Deferred imports"
        return False
    code = getattr(value, "__code__", None)
    return "/ttme/frameworks/" in getattr(code, "co_filename", "") or type(value).__module__.startswith("ttme.")


@pytest.mark.parametrize(
    ("framework", "task"), [("tttdiscover", "demo"), ("tttdiscover", "ac1"), ("thetaevolve", "ac3")]
)
def test_audit_lists_every_attribute_that_a_run_replaces(framework, task, build_short_run, tmp_path):
    argv, _ = build_short_run(framework, task, steps=1, parents=1, candidates=2)
    checkout, output_path = str(require_checkout(framework, task).path), tmp_path / "replaced.json"
    run_ttme(*argv, initializer=partial(record_replaced_attributes, checkout, output_path))
    substitutions = list_substitutions(framework)
    audited = {name.rpartition(".")[2] for substitution in substitutions for name in substitution.replaced_names}
    assert {"ttme_hook"} < set(json.loads(output_path.read_text())) <= audited
