"""What the standard pools share: their options, their chunks, and where their callbacks run."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from anyworker.pool.pool import MAX_WORKERS
from anyworker.promise.dispatch import LoopDispatcher, get_current_dispatcher
from anyworker.promise.executors import Callback, callback_executor
from anyworker.promise.promise import Resolver
from anyworker.runtime import IN_BROWSER
from anyworker.validation import validate_integer


def check_context(name: str, context: Any) -> None:
    """Workers are not forks of the caller, which is what "spawn" and "forkserver" ask for."""
    if context is not None and context.get_start_method() == "fork":
        raise ValueError(
            f"{name} cannot be 'fork': workers inherit no memory. Leave it out; globals are copied."
        )


def validate_worker_count(name: str, count: int | None) -> int | None:
    return None if count is None else validate_integer(name, operator.index(count), 1, MAX_WORKERS)


def validate_initializer(initializer: object) -> None:
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")


def make_callable(function: Any) -> Any:
    """As in the standard pools, an object that is not callable fails in the job, with Python's own error."""
    return function if callable(function) else partial(operator.call, function)


def in_chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def run_chunk(function: Callable[..., Any], chunk: Iterable[Any], spread: bool) -> list[Any]:
    """Not by `map`, which would take a job's StopIteration for the end."""
    return [function(*item) for item in chunk] if spread else [function(item) for item in chunk]


def flatten_chunks(chunks: Iterable[list[Any]]) -> Iterator[Any]:
    """Unlike `chain.from_iterable`, it keeps no reference to an item that it has yielded."""
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


class Lane:
    """One pool's callbacks, in order. They wait for no event loop, except on a page, which has no thread."""

    def __init__(self) -> None:
        self._dispatcher = get_current_dispatcher() if IN_BROWSER else callback_executor
        self.post: Callable[[Callback], None] = partial(self._dispatcher.post, self)

    def finish(self) -> None:
        """Block until those that have been posted are done, unless this is one of them."""
        if isinstance(self._dispatcher, LoopDispatcher) and self not in dict(self._dispatcher.queue):
            return  # With nothing to wait for, it needs no JSPI.
        if not callback_executor.owns_current_thread():
            reached: Resolver[None] = Resolver()
            self.post(partial(reached.fulfill, None))
            reached.promise.result()
