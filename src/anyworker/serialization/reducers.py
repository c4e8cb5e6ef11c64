"""Reducers for standard types that pickle refuses, or of which a plain copy would behave differently."""

import contextvars
import functools
import re
import sys
import threading
import typing
from collections.abc import Callable
from operator import setitem
from typing import Any

from anyworker.serialization import identity

Reducer = Callable[[Any], Any]
LOCK_FACTORIES = {type(create()): create for create in (threading.Lock, threading.RLock)}
CACHED_FUNCTION = type(functools.cache(len))
DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]

# If set, a worker runs each job in a copy of its context, which would otherwise keep every copied variable.
has_context_variables = False


class Reduction:
    """A stand-in that is pickled as the result of this call."""

    def __init__(self, function: Callable[..., object], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def call_with_keywords(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


def is_sentinel_type(kind: Any) -> bool:
    """Its instances are compared by identity, and have neither public methods nor state in C or in slots."""
    return (
        kind.__eq__ is object.__eq__
        and kind.__basicsize__ <= Reduction.__basicsize__
        and not getattr(kind, "__slots__", None)
        and all(name.startswith("_") for name in dir(kind))
    )


def is_library_sentinel(value: object) -> bool:
    """Whether this instance of a sentinel type is a module's attribute, and holds at most its own name."""
    state = getattr(value, "__dict__", {})
    if len(state) > 2 or not all(type(each) is str or each is None for each in state.values()):
        return False
    export = identity.find_export(value)
    return bool(export and (not state or export[1].strip("_").lower() in str([*state.values()]).lower()))


def _reduce_unique(value: Any, create: Callable[..., Any], *args: Any) -> Any:
    """An immutable object that is compared by identity."""
    if (known := identity.find_identity(value)) is None and (export := identity.find_export(value)):
        return getattr, export
    return identity.get_or_create, ((known or identity.register(value)).token, create, *args)


def _create_in_module(kind: type, module: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """These constructors read `__module__` from the calling frame."""
    return eval(
        "kind(*args, **keywords)", {"__name__": module, "kind": kind, "args": args, "keywords": keywords}
    )


def _reduce_typing_name(value: Any) -> Any:
    """A type variable, a `NewType` or a `sentinel`."""
    args, keywords = [value.__name__], {}
    try:
        args += (
            [value.__supertype__]
            if hasattr(value, "__supertype__")
            else getattr(value, "__constraints__", ())
        )
        for name in "bound", "covariant", "contravariant", "infer_variance":
            if option := getattr(value, f"__{name}__", None):
                keywords[name] = option
        if getattr(value, "has_default", bool)():
            keywords["default"] = value.__default__
    except NameError:
        pass  # A lazy bound names what only a type checker imports.
    return _reduce_unique(value, _create_in_module, type(value), value.__module__, tuple(args), keywords)


def _reduce_type_alias(alias: Any) -> Any:
    """Its value follows as state, since it may contain the alias."""
    if identity.is_importable(alias):
        return getattr, (sys.modules[alias.__module__], alias.__name__)
    stars = {typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
    parameters = ", ".join(stars.get(type(each), "") + each.__name__ for each in alias.__type_params__)
    scope = {"__name__": alias.__module__}
    reduced = _reduce_unique(alias, _create_type_alias, alias.__name__, parameters, scope)
    try:
        return *reduced, Reduction(setitem, scope, "value", alias.__value__), None, None, ignore_state
    except NameError:
        return reduced


def _create_type_alias(name: str, parameters: str, scope: dict[str, Any]) -> Any:
    def get_value() -> Any:
        own = {each.__name__: each for each in namespace[name].__type_params__}
        free = getattr(scope["value"], "__parameters__", ()) if own else ()
        return (
            scope["value"][tuple(own.get(each.__name__, each) for each in free)] if free else scope["value"]
        )

    namespace: dict[str, Any] = {"__name__": scope["__name__"], "_get_value": get_value}
    exec(f"type {name}{f'[{parameters}]' if parameters else ''} = _get_value()", namespace)
    return namespace[name]


def ignore_state(_value: object, _state: object) -> None:
    """For a state whose decoding is its whole effect."""


def _reduce_generic_alias(alias: Any) -> Any:
    """Not by subscription, which fails while the class is still a skeleton."""
    if isinstance(alias.__origin__, type) and not identity.is_importable(alias.__origin__):
        return type(alias), (alias.__origin__, alias.__args__)
    return NotImplemented


def _reduce_forward_reference(value: Any) -> Any:
    return call_with_keywords, (type(value), (value.__forward_arg__,), {"module": value.__forward_module__})


def _reduce_context_variable(variable: contextvars.ContextVar[Any]) -> Any:
    if export := identity.find_export(variable):
        return getattr, export
    try:
        keywords = {"default": variable.get()}
    except LookupError:
        keywords = {}
    return _create_context_variable, (variable.name, keywords)


def _create_context_variable(name: str, keywords: dict[str, Any]) -> contextvars.ContextVar[Any]:
    global has_context_variables
    has_context_variables = True
    return contextvars.ContextVar(name, **keywords)


def _reduce_thread_local(local: threading.local) -> Any:
    """With the values of the submitting thread."""
    if export := identity.find_export(local):
        return getattr, export
    return threading.local.__new__, (type(local),), dict(vars(local)), None, None, _update_attributes


def _update_attributes(owner: object, attributes: dict[str, Any]) -> None:
    vars(owner).update(attributes)


def _reduce_weak_container(container: Any) -> Any:
    items = list(container.items() if hasattr(container, "items") else container)
    return type(container), (), items, None, None, _fill_weak_container


def _fill_weak_container(container: Any, items: list[Any]) -> None:
    container.update(items)
    container._copied_items = items  # What keeps them alive in the caller may not have been copied.


def _reduce_weak_reference(reference: Any) -> Any:
    return _create_weak_reference, (type(reference), reference())


def _create_weak_reference(kind: type, target: object) -> Any:
    if target is None:
        return kind(set())  # A dead reference.
    identity.retain(target)
    return kind(target)


def _reduce_count(counter: Any) -> Any:
    """From 3.14, only its repr shows its position."""
    numbers = re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(counter))
    return (type(counter), (int(numbers[1]), int(numbers[2] or 1))) if numbers else NotImplemented


def reduce_dispatcher(dispatcher: Any) -> Any:
    registry = dict(dispatcher.registry)
    return functools.singledispatch, (registry.pop(object),), registry, None, None, _register_overloads


def _register_overloads(dispatcher: Any, registry: dict[type, object]) -> None:
    for cls, function in registry.items():
        dispatcher.register(cls, function)


def create_cached_function(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def reduce_method(method: Any) -> Any:
    """`from random import random` gives a method of a hidden generator, and each worker must use its own."""
    module_name = type(method.__self__).__module__
    if module_name != "builtins" and identity.is_module_importable(module_name):
        module = sys.modules[module_name]
        if vars(module).get(name := getattr(method, "__name__", "")) is method:
            return getattr, (module, name)
    return (
        NotImplemented
        if not hasattr(method, "__func__")
        else (type(method), (method.__func__, method.__self__))
    )


# By the names of the types, so that none has to be imported.
REDUCERS: dict[str, Reducer] = {
    "builtins.object": lambda value: _reduce_unique(value, object),
    "builtins.sentinel": _reduce_typing_name,
    "builtins.method": reduce_method,
    "builtins.builtin_function_or_method": reduce_method,
    "typing.TypeVar": _reduce_typing_name,
    "typing.ParamSpec": _reduce_typing_name,
    "typing.TypeVarTuple": _reduce_typing_name,
    "typing.NewType": _reduce_typing_name,
    "typing.ParamSpecArgs": lambda value: (getattr, (value.__origin__, "args")),
    "typing.ParamSpecKwargs": lambda value: (getattr, (value.__origin__, "kwargs")),
    "typing.TypeAliasType": _reduce_type_alias,
    "typing._GenericAlias": _reduce_generic_alias,
    "typing.ForwardRef": _reduce_forward_reference,
    "annotationlib.ForwardRef": _reduce_forward_reference,
    "functools.cached_property": lambda value: (type(value), (value.func,), {"attrname": value.attrname}),
    "functools.singledispatchmethod": lambda value: (
        type(value),
        (value.func,),
        {"dispatcher": value.dispatcher},
    ),
    "functools.partialmethod": lambda value: (type(value), (value.func,), vars(value)),
    "itertools.count": _reduce_count,
    "random.SystemRandom": lambda value: (type(value), ()),
    "_struct.Struct": lambda value: (type(value), (value.format,)),
    "_contextvars.ContextVar": _reduce_context_variable,
    "_thread._local": _reduce_thread_local,
    "_weakrefset.WeakSet": _reduce_weak_container,
    "weakref.WeakKeyDictionary": _reduce_weak_container,
    "weakref.WeakValueDictionary": _reduce_weak_container,
    "weakref.ReferenceType": _reduce_weak_reference,
    "weakref.WeakMethod": _reduce_weak_reference,
}


def find_reducer(kind: type) -> Reducer | None:
    if issubclass(kind, threading.local) and kind.__reduce__ is object.__reduce__:
        return _reduce_thread_local
    return REDUCERS.get(f"{kind.__module__}.{kind.__qualname__}")
