"""Telling, much faster than by pickling it again, that a definition has not changed."""

import abc
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter, call, is_, itemgetter
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from anyworker.serialization import identity, reducers
from anyworker.serialization.buffers import ATOMS
from anyworker.serialization.definitions import (
    ATTRIBUTES,
    CELLS,
    GLOBALS,
    MEMBERS,
    Slot,
    State,
    get_namespace,
)

MAX_CONSTANT_SIZE = 16 * 1024  # Characters, bytes and objects. Caches must not keep larger values alive.
ABSENT = object()
NO_SLOT: Slot = GLOBALS, ""
Getter = Callable[[], object]
_read_cell = attrgetter("cell_contents")

# Containers that Python itself puts in a class. Unlike a user's, no argument is an alias of one.
INTERNAL_MEMBERS = frozenset({
    "__dataclass_fields__", "__protocol_attrs__",
    "__non_callable_proto_members__", "_field_defaults", "_member_names_", "_member_map_",
    "_value2member_map_", "_hashable_values_", "_unhashable_values_", "_unhashable_values_map_",
})  # fmt: skip
IMMUTABLE_TYPES = frozenset({
    "builtins.object", "builtins.sentinel", "builtins.ellipsis", "builtins.NotImplementedType",
    "builtins.method_descriptor", "builtins.wrapper_descriptor", "builtins.getset_descriptor",
    "collections._tuplegetter", "_collections._tuplegetter", "datetime.date", "datetime.timedelta",
    "decimal.Decimal", "logging.Logger", "logging.RootLogger", "numpy.ufunc", "re.Pattern", "_struct.Struct",
    "annotationlib.ForwardRef",
})  # fmt: skip
WRAPPED_FUNCTIONS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    cached_property: ("func",),
    property: ("fget", "fset", "fdel"),
}


class Fingerprint:
    """Getters of tuples, and the objects in them. Comparing those runs hardly any Python code."""

    def __init__(self) -> None:
        self._getters: list[Callable[[], Iterable[object]]] = []
        self._values: list[object] = []

    def is_current(self) -> bool:
        try:
            return all(map(is_, chain.from_iterable(map(call, self._getters)), self._values))
        except (AttributeError, LookupError, NameError, ValueError):  # Something was deleted.
            return False

    def add_definition(self, definition: Any, state: State, variables: Collection[Slot]) -> None:
        """Covers all of `state` except the values of `variables`."""
        constants = [
            [key for key in slots if (table, key) not in variables] for table, slots in enumerate(state)
        ]
        for table, keys in enumerate(constants):
            for key in keys:
                for mutable in find_mutable_parts(state[table][key], (table, key)) or ():
                    self._add_contents(mutable)
        names = ["__class__", *(name for name in constants[ATTRIBUTES] if name[0] == "_")]
        is_function = type(definition) is FunctionType
        self._add_attributes(definition, [*names, "__code__", "__dict__"] if is_function else names)
        self._add_items(vars(definition), constants[MEMBERS], has_fixed_length=True)
        self._add_items(namespace := get_namespace(definition), constants[GLOBALS])
        if absent := state[ATTRIBUTES].get("absent"):
            self._add(partial(map, namespace.__contains__, absent))
        if "registry" in state[ATTRIBUTES]:
            token = abc.get_cache_token()
            self._add(lambda: [abc.get_cache_token() == token])
        if is_function and definition.__closure__:
            cells = [
                (index, cell)
                for index, cell in enumerate(definition.__closure__)
                if (CELLS, index) not in variables
            ]
            self._add(partial(map, _read_cell, [cell for index, cell in cells if index in state[CELLS]]))
            if empty := [cell for index, cell in cells if index not in state[CELLS]]:
                self._add(partial(map, CellType().__eq__, empty))

    def _add(self, getter: Callable[[], Iterable[object]]) -> None:
        self._values += getter()
        self._getters.append(getter)

    def _add_attributes(self, owner: object, names: list[str]) -> None:
        if names:
            self._add(partial(attrgetter(*_repeat_single(names)), owner))

    def _add_items(self, container: Any, keys: Sequence[Any], has_fixed_length: bool = False) -> None:
        if keys:
            self._add(partial(itemgetter(*_repeat_single(keys)), container))
        if has_fixed_length:
            length = len(container)  # Only small integers are singletons.
            self._add(partial(map, len, [container]) if length <= 256 else lambda: [len(container) == length])

    def _add_contents(self, mutable: Any) -> None:
        if type(mutable) is set:
            self._add(partial(map, mutable.copy().__eq__, [mutable]))
        elif type(mutable) in (list, dict):
            self._add_items(mutable, list(mutable) if type(mutable) is dict else range(len(mutable)), True)
        else:
            self._add_attributes(mutable, _get_attribute_names(mutable))


def _repeat_single(keys: Sequence[Any]) -> Sequence[Any]:
    """With one key, `itemgetter` and `attrgetter` would return no tuple."""
    return keys if len(keys) > 1 else [*keys, *keys]


def create_getter(definition: Any, slot: Slot, value: object) -> Getter:
    """It raises if the slot has been deleted."""
    table, key = slot
    if table == ATTRIBUTES:
        return partial(getattr, definition, key) if key[0] == "_" else lambda: value
    if table == CELLS:
        return partial(getattr, definition.__closure__[key], "cell_contents")
    return partial((get_namespace if table == GLOBALS else vars)(definition).__getitem__, key)


def find_mutable_parts(
    value: object, slot: Slot = NO_SLOT, max_size: float = MAX_CONSTANT_SIZE
) -> list[Any] | None:
    """The internal objects in a constant that could change in place, or None if it is no constant.

    A definition counts as a constant, since its own state is covered separately.
    """
    parts, mutable = [value], []
    is_internal = slot[0] == ATTRIBUTES or (slot[0] == MEMBERS and slot[1] in INTERNAL_MEMBERS)
    if is_internal and type(value) in (dict, list, set):
        parts, mutable = [*value, *(value.values() if type(value) is dict else ())], [value]  # type: ignore[misc]
    for part in parts:  # The list grows during the loop.
        max_size -= len(part) if type(part) in (str, bytes) else 1  # type: ignore[arg-type]
        if max_size < 0 or (children := _get_children(part, mutable)) is None:
            return None
        parts += children
    return mutable


def is_mutable(value: object, slot: Slot = NO_SLOT) -> bool:
    """A cached function does not count, since it has a rule of its own."""
    is_constant = find_mutable_parts(value, slot, float("inf")) is not None
    return not is_constant and type(value) not in (reducers.CACHED_FUNCTION, FunctionType)


def _get_children(value: Any, mutable: list[Any]) -> Iterable[object] | None:
    kind = type(value)
    if kind in ATOMS or isinstance(value, type | PurePath):
        return ()
    if kind is FunctionType:
        return (
            None if value.__code__ is reducers.DISPATCHER_CODE and not identity.is_importable(value) else ()
        )
    if kind is tuple or kind is frozenset:
        return value  # type: ignore[no-any-return]
    if isinstance(value, ModuleType):
        return () if identity.is_module_importable(value.__name__) else None
    if isinstance(value, Enum):  # Decoding any other member calls the class, which must be complete by then.
        return (
            ()
            if kind.__members__.get(value._name_) is value or value._name_ is None or "|" in value._name_
            else None
        )
    if kind in WRAPPED_FUNCTIONS:
        return [getattr(value, name) for name in WRAPPED_FUNCTIONS[kind]]
    if kind is BuiltinFunctionType or kind is types.MethodType:
        is_exported = reducers.reduce_method(value)
        return () if is_exported is not NotImplemented and is_exported[0] is getattr else (value.__self__,)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if name in IMMUTABLE_TYPES or (reducers.is_sentinel_type(kind) and reducers.is_library_sentinel(value)):
        return ()
    if kind is MappingProxyType or name == "builtins.frozendict":  # A field's default metadata.
        return None if value else ()
    if kind.__module__ == "typing" or kind in (types.GenericAlias, types.UnionType):
        return getattr(value, "__metadata__", ())
    if kind.__module__ in ("dataclasses", "enum"):
        mutable.append(value)
        return [getattr(value, name) for name in _get_attribute_names(value)]
    return None


def _get_attribute_names(value: object) -> list[str]:
    return [
        *getattr(value, "__dict__", ()),
        *(name for name in getattr(value, "__slots__", ()) if hasattr(value, name)),
    ]
