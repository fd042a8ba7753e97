"""Loads the method file that `--arm FILE.py` names. It is the user's code, and runs with the user's privileges."""

import hashlib
import os
import site
import sys
import traceback
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from inspect import iscoroutinefunction
from pathlib import Path
from types import ModuleType

from ttme.exceptions import UsageError
from ttme.methods import Method
from ttme.tasks.file_selection import hash_files
from ttme.tasks.source_names import list_imported_modules
from ttme.utils.code_blocks import parse_python
from ttme.utils.files import read_text

MAX_HELPER_FILES = 2000


@dataclass(frozen=True)
class MethodFile:
    """A user's method class and its source code."""

    path: Path
    source: str
    method_class: type[Method]
    helpers: dict[str, str] = field(default_factory=dict)  # the source of each local module that it imports

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    @property
    def helpers_sha256(self) -> str | None:
        return hash_files({name: text.encode() for name, text in self.helpers.items()}) if self.helpers else None


def load_method_file(path: Path) -> MethodFile:
    if (directory := str(path.absolute().parent)) not in sys.path:
        sys.path.append(directory)
    method_file = compile_method_file(path, read_text(path))
    return replace(method_file, helpers=_read_helpers(method_file))


def _read_helpers(method_file: MethodFile) -> dict[str, str]:
    """Return the source of each local module or package that `method_file` imports, transitively or in a function."""
    library_roots = [Path(os.__file__).parent, *map(Path, (*site.getsitepackages(), site.getusersitepackages()))]
    helpers: dict[str, str] = {}
    visited = {"ttme", *sys.stdlib_module_names}
    pending_sources = [method_file.source]
    while pending_sources:
        tree = parse_python(pending_sources.pop())
        names = {name for name in list_imported_modules(tree) if "." not in name} - visited if tree else set()
        visited |= names
        for spec in filter(None, map(PathFinder.find_spec, sorted(names))):
            root = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
            if any(map(root.is_relative_to, library_roots)):
                continue
            for path in root.rglob("*.py") if root.is_dir() else [root] * (root.suffix == ".py"):
                if len(helpers) == MAX_HELPER_FILES:
                    problem = f"{method_file.path} imports over {MAX_HELPER_FILES:,} local files"
                    raise UsageError(f"{problem}. Install {root}.")
                pending_sources.append(helpers.setdefault(str(path.relative_to(root.parent)), read_text(path, 2**24)))
    return helpers


def compile_method_file(path: Path, source: str) -> MethodFile:
    module = ModuleType("ttme_method")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # @dataclass looks up a class's module in sys.modules
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.") from None
    except (Exception, SystemExit) as error:
        raise UsageError(format_error_location(path, error) or f"{path}: {error}.") from None
    classes = {value for value in vars(module).values() if isinstance(value, type)}
    methods = [cls for cls in classes if cls.__module__ == module.__name__ and Method in cls.__mro__]
    leaves: list[type[Method]] = [cls for cls in methods if not any(cls in other.__mro__[1:] for other in methods)]
    if len(leaves) != 1:
        class_names = " and ".join(sorted(cls.__name__ for cls in leaves)) or "none"
        raise UsageError(f"{path} should define one subclass of ttme.methods.Method, and it defines {class_names}.")
    (method,) = leaves
    if method.plan is Method.plan or not iscoroutinefunction(method.plan):
        raise UsageError(f"{path}: {method.__name__} needs `async def plan(self, step, parents)`.")
    if not iscoroutinefunction(method.observe):
        raise UsageError(f"{path}: {method.__name__} should have `async def observe`, not `def observe`.")
    return MethodFile(path, source, method)


def format_error_location(path: Path, error: BaseException) -> str | None:
    """Format `error` with its innermost traceback line in `path`. Return None if no frame is in `path`."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}, line {lines[-1]}: {type(error).__name__}: {error}" if lines else None
