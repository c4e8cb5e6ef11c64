"""Patching a module when it is imported, so that `patch()` need not import it or find it installed."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def call_after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Calls `callback` with the module, immediately if it is already imported."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _HookFinder(name, callback))


class _HookFinder:
    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # The modules of a zip file share a loader.
                self._callback(module)

        loader.exec_module = execute_and_call_back
        return spec
