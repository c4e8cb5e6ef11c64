"""Finding the value that could not be encoded, to name it in the error."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from anyworker.errors import SerializationError
from anyworker.serialization.definitions import Predicate, get_name, read_state
from anyworker.serialization.identity import is_importable

MAX_DEPTH = 12
MAX_BREADTH = 100_000
REMEDY = "Create it in the job or in an initializer, or leave it out with __getstate__."

Labelled = tuple[str, Any]


def explain_failure(
    values: Iterable[Labelled], can_encode: Predicate, error: Exception, remedy: str = REMEDY
) -> SerializationError:
    """`values` failed together. The search descends for as long as one part fails alone."""
    candidates = list(values)
    path, culprit = candidates[0]
    visited: set[int] = set()
    is_too_large = isinstance(error, RecursionError | MemoryError)
    for _ in range(1 if is_too_large else MAX_DEPTH):
        failing = (each for each in candidates if id(each[1]) not in visited and not can_encode(each[1]))
        if (found := next(failing, None)) is None:
            break
        path, culprit = found
        visited.add(id(culprit))
        try:
            candidates = list(islice(_list_parts(path, culprit), MAX_BREADTH))
        except Exception:  # A proxy or a mock may refuse to be inspected.
            break
    suffix = "" if is_too_large or path.startswith("the result") else f". {remedy}"
    return SerializationError(f"Cannot send {path}, of type {type(culprit).__name__}: {error}{suffix}")


def _list_parts(path: str, value: Any) -> Iterator[Labelled]:
    if isinstance(value, dict):
        yield from ((f"{path}[{key!r:.40}]", each) for key, each in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", each) for index, each in enumerate(value))
    elif type(value) is FunctionType:
        user, (attributes, members, cells, values) = get_name(value), read_state(value, lambda _: False)
        variables = value.__code__.co_freevars
        yield from ((f"the global {name!r} that {user} uses", each) for name, each in values.items())
        yield from ((f"the variable {variables[at]!r} that {user} uses", each) for at, each in cells.items())
        defaults = [*(attributes["__defaults__"] or ()), *(attributes["__kwdefaults__"] or {}).values()]
        yield from ((f"a default argument of {user}", each) for each in defaults)
        yield from ((f"{user}.{name}", each) for name, each in members.items())
    elif isinstance(value, type):
        yield from ((f"the class {base.__name__}", base) for base in value.__bases__)
        yield from ((f"{value.__name__}.{name}", each) for name, each in read_state(value)[1].items())
    elif isinstance(value, MethodType):
        yield f"the `self` of {get_name(value)}", value.__self__
        yield path, value.__func__
    elif isinstance(value, partial):
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, classmethod | staticmethod | property):
        yield path, value.fget if isinstance(value, property) else value.__func__
    elif not type(value).__module__.startswith("pyodide"):
        if not is_importable(type(value)):
            yield f"the class {type(value).__name__}", type(value)
        yield from ((f"{path}.{name}", each) for name, each in getattr(value, "__dict__", {}).items())
