import ast
from graphlib import TopologicalSorter
from pathlib import Path

import ttme


def test_module_level_imports_have_no_cycle():
    """A cycle fails only for some import orders, and the tests' preloaded modules can hide it."""
    root = Path(ttme.__file__).parents[1]
    paths = {".".join(path.relative_to(root).with_suffix("").parts): path for path in root.glob("ttme/**/*.py")}

    def list_imports(path):
        nodes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
        return {name for node in nodes for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")}

    graph = {name: list_imports(path) & paths.keys() for name, path in paths.items()}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("ttme.runner.launch") < order.index("ttme.runner.study") < order.index("ttme.runner.dry_run")
