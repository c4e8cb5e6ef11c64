"""How an object is identified in another process: by an importable name, or else by a token."""

import os
import sys
import weakref
from collections.abc import Callable
from functools import cache
from itertools import count, repeat
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

IMMUTABLE_TYPE = 1 << 8  # The flag of a class that is written in C.
MAX_RETAINED = 1024

list_by_value_modules: Callable[[], set[str]] = cloudpickle.list_registry_pickle_by_value


class Identity:
    """What this process knows about an object that has a token."""

    digest = b""  # Of a cached function and its globals, when its entries were computed.
    is_empty = False  # Created by decoding, and its state has not arrived yet.
    is_from_caller = False
    is_frozen = False  # The caller's state for it is ignored.
    owned_slots: frozenset[tuple[int, Any]] = frozenset()  # The caller's values for these are ignored.

    def __init__(self, value: object, token: str) -> None:
        self.token = token
        self._id = id(value)
        self.get_object: Callable[[], Any]
        try:
            self.get_object = weakref.ref(value, self.unregister)
        except TypeError:
            self.get_object = lambda: value
            _track_without_weak_reference(self)

    def unregister(self, _reference: object = None) -> None:
        if _by_id and _by_token:  # They are None while the interpreter shuts down.
            _by_id.pop(self._id, None)
            _by_token.pop(self.token, None)


_by_id: dict[int, Identity] = {}
_by_token: dict[str, Identity] = {}
_strong: list[Identity] = []
_sweep_size = 0
_retained: dict[int, object] = {}
_counter = count()
_exports: tuple[int, dict[int, ModuleType]] = 0, {}


@cache
def _get_token_prefix() -> str:
    """Not computed on import, since a browser's workers are restored from one snapshot."""
    return os.urandom(8).hex()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_token_prefix.cache_clear)


def _track_without_weak_reference(identity: Identity) -> None:
    global _sweep_size
    if len(_strong) >= _sweep_size:
        unreferenced = {each for each in _strong if sys.getrefcount(each.get_object()) <= 2}
        _strong[:] = [each for each in _strong if each not in unreferenced]
        _sweep_size = 2 * len(_strong) + MAX_RETAINED
        for each in unreferenced:
            each.unregister()
    _strong.append(identity)


def find_identity(value: object) -> Identity | None:
    return _by_id.get(id(value))


def create_token() -> str:
    return f"{_get_token_prefix()}{next(_counter)}"


def register(value: object, token: str | None = None) -> Identity:
    if (identity := _by_id.get(id(value))) is None:
        identity = _by_id.setdefault(id(value), Identity(value, token or create_token()))
        _by_token[identity.token] = identity
    return identity


def get_object(token: str) -> Any:
    return _by_token[token].get_object()


def get_or_create(token: str, create: Callable[..., Any], *args: Any) -> Any:
    identity = _by_token.get(token)
    if identity is None or (value := identity.get_object()) is None:
        register(value := create(*args), token).is_empty = True
    return value


def retain(value: object) -> None:
    """Keep it alive for a while: a result may refer to a class that the caller has redefined meanwhile."""
    _retained[id(value)] = _retained.pop(id(value), value)
    if len(_retained) > MAX_RETAINED:
        for key in list(_retained)[: MAX_RETAINED // 4]:
            _retained.pop(key, None)


def is_module_importable(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return False
    by_value = list_by_value_modules()
    return not by_value or not any(f"{name}.".startswith(f"{package}.") for package in by_value)


def is_importable(definition: Any) -> bool:
    """Whether a worker can get it by name. A lambda, or anything from `__main__`, is copied instead."""
    if isinstance(definition, type) and definition.__flags__ & IMMUTABLE_TYPE:
        return True
    module = definition.__module__
    return is_module_importable(module) and _has_name_in(sys.modules[module], definition)


def is_named(definition: Any) -> bool:
    """Whether its qualified name leads to it, which is not so for a lambda or a local definition."""
    return _has_name_in(sys.modules.get(definition.__module__), definition) or (
        type(definition) is FunctionType and definition.__globals__.get(definition.__qualname__) is definition
    )


def _has_name_in(owner: object, definition: Any) -> bool:
    name = getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "<")
    if "<" in name:
        return False
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return owner is definition


def find_export(value: object) -> tuple[ModuleType, str] | None:
    """An importable module that has this very object as an attribute, and the attribute's name."""
    global _exports
    if _exports[0] != len(sys.modules):
        index: dict[int, ModuleType] = {}
        for name, each in reversed(sys.modules.copy().items()):  # A module precedes those that import it.
            is_own_name = type(each) is ModuleType and vars(each).get("__name__") == name
            if is_own_name and name not in ("builtins", "sys") and is_module_importable(name):
                index.update(zip(map(id, vars(each).copy().values()), repeat(each)))
        _exports = len(sys.modules), index
    if module := _exports[1].get(id(value)):
        return next(((module, name) for name, each in vars(module).copy().items() if each is value), None)
    return None
