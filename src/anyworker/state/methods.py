"""Finding the queries and commands of a class or a script."""

from collections.abc import Callable, Mapping
from inspect import getdoc, signature
from types import MethodType
from typing import Any, NamedTuple

# The attribute in which the decorators store ("query", supersede) or ("command", replay).
MARK = "_anyworker_method"
DEFAULT_OPTIONS = {"query": True, "command": False}
RESERVED_NAMES = ("close", "stats", "terminate", "typed")


class Method(NamedTuple):
    name: str
    kind: str
    option: bool
    doc: str | None


def find_class_methods(cls: type) -> list[Method]:
    found: dict[str, Method] = {}
    for base in reversed(cls.__mro__):  # An override is of the same kind, unless it is marked itself.
        for name, member in vars(base).items():
            if isinstance(member, property) and _get_mark(member.fget):
                raise TypeError(f"{name} is a property, and a query or a command must be a method")
            if mark := _get_mark(function := _unwrap_method(member)):
                found[name] = _describe_method(name, mark[0], function)
    if not found:
        raise TypeError(f"{cls.__name__} has no method that is marked with @aw.query or @aw.command")
    return list(found.values())


def _unwrap_method(member: Any) -> object:
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _get_mark(function: object) -> tuple[str, bool] | None:
    return getattr(function, "__dict__", {}).get(MARK)


def find_script_methods(namespace: dict[str, Any]) -> list[Method]:
    found: dict[str, Method] = {}
    for kind, table_name in ("query", "queries"), ("command", "commands"):
        table = namespace.get(table_name, {})
        if not isinstance(table, Mapping):
            raise TypeError(
                f"`{table_name}` must be a dict of functions by name, not a {type(table).__name__}"
            )
        for name, function in table.items():
            if name in found:
                raise ValueError(f"{name!r} is in both `queries` and `commands`")
            if not isinstance(name, str) or not _takes_self(function):
                raise TypeError(
                    f"{table_name}[{name!r}] must be a function, by name, that takes `self` first"
                )
            found[name] = _describe_method(name, kind, function)
    return list(found.values())


def _takes_self(function: Callable[..., object]) -> bool:
    try:
        signature(MethodType(function, object()))
    except (TypeError, ValueError):
        return False
    return True


def _describe_method(name: str, kind: str, function: object) -> Method:
    if name in RESERVED_NAMES or name.startswith("_"):
        raise ValueError(
            f"A {kind} cannot be named {name!r}: a StateWorker itself uses {', '.join(RESERVED_NAMES)} "
            "and the names that start with an underscore"
        )
    marked_as, option = getattr(function, MARK, (kind, DEFAULT_OPTIONS[kind]))
    if marked_as != kind:
        raise ValueError(f"{name!r} is listed as a {kind}, but marked as a {marked_as}")
    return Method(name, kind, option, getdoc(function))
