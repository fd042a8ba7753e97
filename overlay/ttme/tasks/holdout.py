"""A task's held-out parts: its `holdout/` directory, and the function that alone may read it."""

import ast
from pathlib import Path

from ttme.tasks.layout import CODE_DIRECTORIES, EVALUATOR_FILE
from ttme.utils.code_blocks import parse_python

HOLDOUT_DIRECTORY = "holdout"
DIRECTORY_FUNCTION = "evaluate_holdout"  # in a task directory's evaluator
FILE_FUNCTION = "holdout_score"  # in a task file


def list_holdout_directories(directory: Path) -> list[Path]:
    """Return the `holdout/` in the task's `directory`, and any beside an evaluator in a subdirectory."""
    evaluators = (path for prefix in CODE_DIRECTORIES for path in sorted(directory.glob(prefix + EVALUATOR_FILE)))
    parents = dict.fromkeys([directory, *(path.parent for path in evaluators)])
    return [holdout for parent in parents if (holdout := parent / HOLDOUT_DIRECTORY).is_dir()]


def list_holdout_paths(directory: Path) -> list[Path]:
    """Return the resolved paths of the task's held-out directories, and of the targets of the links in them."""
    holdouts = list_holdout_directories(directory)
    links = [path for holdout in holdouts for path in holdout.rglob("*") if path.is_symlink()]
    return [path.resolve() for path in (*holdouts, *links)]


def differs_only_in_holdout(old_source: str, new_source: str) -> bool:
    """Return whether `new_source` only changes the held-out function, or adds imports and definitions of new names."""
    old_tree, new_tree = parse_python(old_source), parse_python(new_source)
    if not old_tree or not new_tree:
        return False
    expected = _list_statements(old_tree)
    old_names = {name for node in expected for name in _list_names(node)}
    for node in _list_statements(new_tree):
        if expected and ast.dump(node) == ast.dump(expected[0]):
            del expected[0]
        elif not (names := _list_defined_names(node)) or not old_names.isdisjoint(names):
            return False
    return not expected


def _list_statements(tree: ast.Module) -> list[ast.stmt]:
    """List the top-level statements except the docstring and the held-out function, with one import for each name."""
    statements: list[ast.stmt] = []
    for node in tree.body[ast.get_docstring(tree) is not None :]:
        if isinstance(node, ast.Import):
            statements += [ast.Import([alias]) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            statements += [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        elif getattr(node, "name", None) not in (DIRECTORY_FUNCTION, FILE_FUNCTION):
            statements.append(node)
    return statements


def _list_names(statement: ast.stmt) -> list[str]:
    return _list_defined_names(statement) + [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]


def _list_defined_names(node: ast.stmt) -> list[str]:
    """Return the names that an import, a definition or an assignment to variables binds. Otherwise return []."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names if alias.name != "*"]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return names if len(names) == len(targets) else []
