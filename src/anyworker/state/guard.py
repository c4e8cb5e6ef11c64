"""Keeps queries from changing the state: rejects assignments, and records defaultdict insertions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from anyworker.state import defaultdicts

_protected_objects: list[object] = []
_patched_classes: set[type] = set()


def protect_objects(*objects: object) -> None:
    """Replaces the previous set of protected objects."""
    _protected_objects[:] = objects
    defaultdicts.set_recording(True)
    for cls in {type(each) for each in objects} - _patched_classes:
        _patched_classes.add(cls)
        with suppress(TypeError):  # A built-in class, such as dict.
            for name in "__setattr__", "__delattr__":
                setattr(cls, name, _wrap_mutator(getattr(cls, name)))


def allow_changes() -> None:
    _protected_objects.clear()
    defaultdicts.set_recording(False)


def _wrap_mutator(mutator: Callable[..., None]) -> Callable[..., None]:
    def check_and_mutate(self: object, name: str, *value: Any) -> None:
        # A separate function, so that a class that is pickled by value does not capture `_protected_objects`.
        _check_unprotected(self, name)
        mutator(self, name, *value)

    return check_and_mutate


def _check_unprotected(target: object, name: str) -> None:
    for each in _protected_objects:
        if each is target:
            raise AttributeError(f"A query tried to change {name!r} of the state. Make it a command.")
