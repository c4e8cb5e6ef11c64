"""Async queries, which may release their worker while they wait.

Each is a task of its own. A job runs it until it ends or is released, and a later job resumes it.
"""

import asyncio
import marshal
from collections.abc import Awaitable, Coroutine
from contextvars import copy_context
from itertools import count
from typing import Any, TypeVar

from anyworker.state import defaultdicts, frames
from anyworker.worker import progress
from anyworker.worker.port import get_port
from anyworker.worker.protocol import Suspended

T = TypeVar("T")

# Event loop iterations from a ready timer or socket to the query that awaits it.
POLL_ITERATION_COUNT = 4

_handles = count(1)
_queries_by_task: dict[object, "Query"] = {}
released: dict[int, "Query"] = {}


class Query:
    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.handle = next(_handles)
        self.is_cancelled = False
        self._has_worker = asyncio.Event()
        self._stopped = asyncio.Event()
        self._outcome: tuple[Any, BaseException | None] = None, None
        self._task = asyncio.ensure_future(self._run(coroutine))
        _queries_by_task[self._task] = self

    async def _run(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        try:
            self._outcome = await coroutine, None
        except BaseException as error:
            self._outcome = None, error
        del _queries_by_task[self._task]
        self._stopped.set()

    async def run_until_suspended(self) -> Any:
        self._stopped.clear()
        self._has_worker.set()
        await self._stopped.wait()
        defaultdicts.undo_insertions()
        value, error = self._outcome
        await poll_released_queries()
        if error is not None:
            raise error
        return value

    def cancel(self) -> None:
        self.is_cancelled = True
        self._task.cancel()

    async def release(self, awaitable: Awaitable[T]) -> T:
        context = copy_context()
        context.run(progress.sink.set, bool)  # Its progress would be attributed to another query.
        waiting = context.run(asyncio.ensure_future, awaitable)
        released[self.handle] = self
        self._outcome = Suspended(self.handle), None
        self._has_worker.clear()
        self._stopped.set()
        try:
            return await waiting
        finally:
            await self._reacquire_worker()

    async def _reacquire_worker(self) -> None:
        if not self.is_cancelled:
            get_port().send(frames.RESUMABLE, marshal.dumps(self.handle))
        interruption = None
        while not self._has_worker.is_set():
            try:
                await self._has_worker.wait()
            except asyncio.CancelledError as error:  # Even `asyncio.timeout` must wait for the worker.
                interruption = error
        if interruption:
            raise interruption


async def release(awaitable: Awaitable[T]) -> T:
    """In a query: let the worker run other queries until `awaitable` is done. Elsewhere: a plain `await`."""
    query = _queries_by_task.get(asyncio.current_task())
    return await (query.release(awaitable) if query and not query.is_cancelled else awaitable)


async def poll_released_queries(value: Any = None) -> Any:
    """Reports the resumable queries to the caller before the result that marks this worker as idle."""
    for _ in range(POLL_ITERATION_COUNT if released else 0):
        await asyncio.sleep(0)
    return value


async def start_query(coroutine: Coroutine[Any, Any, Any]) -> Any:
    return await Query(coroutine).run_until_suspended()


async def resume_query(handle: int) -> Any:
    return await released.pop(handle).run_until_suspended()


async def cancel_query(handle: int) -> None:
    query = released.pop(handle)
    query.cancel()
    await query.run_until_suspended()
