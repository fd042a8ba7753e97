"""Detects a program that rebinds a name of its evaluator, of a library or of the builtins."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

_MISSING = object()


class IntegrityCheck:
    """A snapshot of the bindings that the task's code can reach by the names that it uses.

    `names` comes from ttme.tasks.source_names. If `is_exhaustive`, every function of every loaded module is included.
    """

    def __init__(self, names: dict[str, list[str]], program_path: str, is_exhaustive: bool) -> None:
        self._program_path = program_path
        self._imported_names = names["imported"]
        self._task_modules = frozenset(names["modules"])
        self._assigned_names = frozenset(names["assigned"])
        self._used_names = frozenset(names["used"])
        self._module_count = len(sys.modules)
        # An evaluator that uses the name `modules` may change sys.modules itself.
        watched = () if "modules" in self._used_names else self._imported_names
        self._modules = {name: sys.modules[name] for name in watched if name in sys.modules}
        self._builtins = {name: value for name, value in vars(builtins).items() if name not in self._assigned_names}
        self._builtins.pop("_", None)
        self._bindings = [
            (owner, name, value, value.__code__ if type(value) is FunctionType else None)
            for owner, name, value in self._list_bindings()
        ]
        self._libraries = self._copy_libraries() if is_exhaustive else []

    def find_change(self) -> str | None:
        """Return the dotted name of a binding that has changed. A changed builtin is restored."""
        current_builtins = builtins.__dict__
        for name, value in self._builtins.items():  # first, since the checks below call builtins
            if current_builtins.get(name) is not value:
                current_builtins.update(self._builtins)
                return f"builtins.{name}"
        for name, module in self._modules.items():
            if sys.modules.get(name) is not module:
                return f"sys.modules[{name!r}]"
        for owner, name, value, code in self._bindings:
            bound = vars(owner).get(name, _MISSING)
            # A library may wrap its own function on a later import, as PyTorch does with manual_seed.
            is_same = bound is value or (
                getattr(bound, "__wrapped__", bound) is value and not self._is_from_program(bound)
            )
            if not is_same or (code and value.__code__ is not code):
                return f"{owner.__name__}.{name}"
        suspects = list(self._list_bindings()) if len(sys.modules) != self._module_count else []
        for module, snapshot in self._libraries:
            suspects += [(module, name, vars(module).get(name)) for name, value in snapshot.items() if callable(value)]
        for owner, name, value in suspects:
            if name not in self._assigned_names and self._is_from_program(value):
                return f"{owner.__name__}.{name}"
        return None

    def _list_bindings(self) -> Iterator[tuple[Any, str, Any]]:
        owners: list[Any] = [sys.modules[name] for name in self._imported_names if name in sys.modules]
        seen = set(map(id, owners))
        for owner in owners:
            if not hasattr(owner, "__name__") or getattr(owner, "__dict__", {}).get("__file__") == self._program_path:
                continue
            namespace = vars(owner)
            is_task_module = owner.__name__ in self._task_modules
            for name in self._used_names if is_task_module else self._used_names.intersection(namespace):
                value = namespace.get(name, _MISSING)
                if name in self._assigned_names or (value is _MISSING and name not in self._builtins):
                    continue
                # A library's other variables, such as sys.stdout, may change.
                if is_task_module or callable(value) or isinstance(value, (ModuleType, float)):
                    yield owner, name, value
                if isinstance(value, (ModuleType, type)) and id(value) not in seen:
                    seen.add(id(value))
                    owners.append(value)

    def _copy_libraries(self) -> list[tuple[ModuleType, dict[str, Any]]]:
        modules = [module for module in sys.modules.values() if isinstance(module, ModuleType)]
        # A program may install hooks in these.
        hookable = ("sys", "warnings", "threading", "__main__")
        return [
            (module, vars(module).copy())
            for module in modules
            if vars(module).get("__name__") not in hookable and vars(module).get("__file__") != self._program_path
        ]

    def _is_from_program(self, value: Any) -> bool:
        return type(value) is FunctionType and value.__code__.co_filename == self._program_path
