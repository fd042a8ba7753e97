"""Static analysis of the names in a task's Python files."""

import ast
import builtins
from collections.abc import Iterator, Mapping, Sequence

from ttme.utils.code_blocks import parse_python

_DYNAMIC_SETTERS = {"setattr", "patch", "globals"}


def list_source_names(files: Mapping[str, bytes], import_roots: Sequence[str] = ()) -> dict[str, list[str]]:
    """Return the task's `modules`, those `imported`, the names `used`, and the non-local names `assigned`.

    A file in one of the subdirectories `import_roots` also has a module name relative to that directory.
    """
    sources = {name: data.decode(errors="replace") for name, data in files.items() if name.endswith(".py")}
    trees = {_get_module_name(name): parse_python(source) for name, source in sources.items()}
    for prefix in (f"{root.replace('/', '.')}." for root in reversed(import_roots)):
        trees |= {name.removeprefix(prefix): tree for name, tree in trees.items() if name.startswith(prefix)}
    imported, used, assigned = set(trees), set(), set()
    for tree in filter(None, trees.values()):
        nodes = list(ast.walk(tree))
        imported.update(list_imported_modules(tree))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        used |= names | {node.name for node in nodes if isinstance(node, ast.alias)}
        assigned |= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        assigned |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and type(node.ctx) is not ast.Load}
        if names & _DYNAMIC_SETTERS:
            texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
            assigned |= {text.rpartition(".")[2] for text in texts} & (used | set(dir(builtins)))
    if "reload" in used:  # importlib.reload rebinds every name that a helper module defines
        helpers = [node for name, tree in trees.items() if tree and name != "evaluator" for node in ast.walk(tree)]
        assigned |= {getattr(node, "id", None) or getattr(node, "name", None) or "" for node in helpers}
    groups = {"modules": set(trees), "imported": imported, "used": used, "assigned": assigned}
    return {key: sorted(name for name in names if not name.startswith("__")) for key, names in groups.items()}


def _get_module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def list_imported_modules(tree: ast.AST) -> Iterator[str]:
    """Yield each module of an absolute import, and its top-level package."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        else:
            continue
        for name in names:
            yield from {name, name.partition(".")[0]}


def may_ignore_program(evaluator_source: str) -> bool:
    """Return whether the evaluator names the seed's file, or has an entry point that ignores its first parameter."""
    tree = parse_python(evaluator_source)
    functions = [node for node in (tree.body if tree else ()) if isinstance(node, ast.FunctionDef)]
    for function in functions:
        names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
        if function.name.startswith("evaluate") and names.isdisjoint(arg.arg for arg in function.args.args[:1]):
            return True
    return "initial_program" in evaluator_source
