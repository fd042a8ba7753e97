"""Adds a checkout to the import path, and defers the imports that an arm does not use."""

import builtins
import sys
from collections.abc import Collection, Mapping
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any


class DeferredImport:
    """Audited as "Deferred imports" (speed): a library that an arm does not need is imported only when it is called.

    Upstream imports torch, Ray and others at module level, and they need not be installed. In TTT-Discover's
    frozen arms, plain containers replace the Tinker SDK classes that hold a prompt's tokens.
    """

    def __init__(self, name: str, replacements: Mapping[str, Any]) -> None:
        self._name = name
        self._replacements = replacements

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__version__":
            return resolve_name(self._name).__version__
        if attribute.startswith("_"):  # such as the attributes that `typing` looks up on an annotation
            raise AttributeError(attribute)
        name = f"{self._name}.{attribute}"
        return self._replacements.get(name) or DeferredImport(name, self._replacements)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return resolve_name(self._name)(*arguments, **keywords)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (resolve_name(self._name),)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, resolve_name(self._name))

    def __or__(self, other: object) -> Any:
        """Return Any, so that the object can appear in a type annotation."""
        return Any

    __ror__ = __getitem__ = __or__


def use_checkout(
    *roots: Path, deferred_packages: Collection[str] = (), replacements: Mapping[str, Any] | None = None
) -> None:
    """Audited as "Imports" (speed): no bytecode is read or written in a checkout, so only the audited source runs."""

    def import_or_defer(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        package = name.partition(".")[0]
        if not level and package in deferred_packages:
            return DeferredImport(name if fromlist else package, replacements or {})
        return builtins.__import__(name, globals, locals, fromlist, level)

    class SourceOnlyLoader(SourceFileLoader):
        """Loads a checkout's module from source, bypassing the bytecode cache."""

        def get_code(self, fullname: str) -> CodeType:
            return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

        def exec_module(self, module: ModuleType) -> None:
            if deferred_packages:
                vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_or_defer}
            super().exec_module(module)

    def create_finder(directory: str) -> FileFinder:
        if not any(Path(directory).is_relative_to(root) for root in roots):
            raise ImportError
        return FileFinder(directory, (SourceOnlyLoader, SOURCE_SUFFIXES))

    sys.path_hooks.insert(0, create_finder)
    sys.path[:0] = map(str, roots)
