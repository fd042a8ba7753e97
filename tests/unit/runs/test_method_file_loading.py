"""Loading and validating the file that `--arm FILE.py` names."""

import ast
import sys
from pathlib import Path

import pytest

from tests.conftest import EXAMPLE_METHOD_PATHS
from tests.support.method_files import MINIMAL_METHOD, write_method_file
from ttme import UsageError, methods
from ttme.runs.method_file import load_method_file


@pytest.mark.parametrize("path", EXAMPLE_METHOD_PATHS, ids=lambda path: Path(path).stem)
def test_example_method_is_short_and_imports_only_public_api(path):
    source = Path(path).read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    ttme_imports = [node for node in imports if node.module.startswith("ttme")]
    assert [node.module for node in ttme_imports] == ["ttme.methods"]
    assert {alias.name for alias in ttme_imports[0].names} <= set(methods.__all__)
    assert len(source.splitlines()) <= 80


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "defines none"),
        ("def f(:\n", "line 1"),
        ("x = 1\nimport nonexistent\n", "line 2: ModuleNotFoundError"),
        ("raise SystemExit(0)", "line 1: SystemExit"),
        (MINIMAL_METHOD + "class Other(Method): pass\n", "Mine and Other"),
        (MINIMAL_METHOD.replace("async ", ""), "needs `async def plan"),
        (MINIMAL_METHOD + "    def observe(self, step, outcomes, best): pass\n", "async def observe"),
    ],
    ids=["empty", "syntax_error", "import_error", "exit", "two_classes", "sync_plan", "sync_observe"],
)
def test_invalid_method_file_is_usage_error(source, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # load_method_file appends to it
    with pytest.raises(UsageError, match=message):
        load_method_file(Path(write_method_file(tmp_path, source)))
