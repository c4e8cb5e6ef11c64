"""`@query` and `@command`. They only mark a method, so the class still works by itself."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from anyworker.promise.promise import Promise
from anyworker.state.methods import MARK
from anyworker.validation import validate_callable, validate_flag

P = ParamSpec("P")
R = TypeVar("R")
Direct_co = TypeVar("Direct_co", covariant=True)
Remote_co = TypeVar("Remote_co", covariant=True)
Async = Coroutine[Any, Any, R]


class Marked(Protocol[P, Direct_co, Remote_co]):
    """For type checkers. `StateWorker.typed` is typed as the class, so there a method returns a promise."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[P, Promise[Remote_co]]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[P, Direct_co]: ...


class Marker(Protocol):
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], Async[R]], /) -> Marked[P, Async[R], R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> Marked[P, R, R]: ...


@overload
def query(method: Callable[Concatenate[Any, P], Async[R]], /) -> Marked[P, Async[R], R]: ...
@overload
def query(method: Callable[Concatenate[Any, P], R], /) -> Marked[P, R, R]: ...
@overload
def query(*, supersede: bool = True) -> Marker: ...
def query(method: Any = None, /, *, supersede: bool = True) -> Any:
    """A method that only reads the state. With `supersede=False`, a later command lets it finish."""
    mark = partial(_mark_method, "query", validate_flag("supersede", supersede))
    return mark if method is None else mark(method)


@overload
def command(method: Callable[Concatenate[Any, P], Async[R]], /) -> Marked[P, Async[R], R]: ...
@overload
def command(method: Callable[Concatenate[Any, P], R], /) -> Marked[P, R, R]: ...
@overload
def command(*, replay: bool = False) -> Marker: ...
def command(method: Any = None, /, *, replay: bool = False) -> Any:
    """A method that changes the state.

    `replay=True` promises that it is deterministic and has no outside effects. Then the call is sent
    to other workers, instead of the whole state.
    """
    mark = partial(_mark_method, "command", validate_flag("replay", replay))
    return mark if method is None else mark(method)


def _mark_method(kind: str, option: bool, method: Any) -> Any:
    function = getattr(method, "__func__", method)
    validate_callable(f"What @{kind} decorates", function)
    if getattr(function, MARK, (kind,))[0] != kind:
        raise TypeError(f"{function.__name__} cannot be both a query and a command")
    setattr(function, MARK, (kind, option))
    return method
