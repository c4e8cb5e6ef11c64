"""The event loop of one workflow. It has no I/O and no clock, and runs only when it is given an outcome."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from traceback import walk_stack
from typing import Any, NoReturn

from anyworker.errors import WorkflowError
from anyworker.promise.dispatch import private_loops, refuse_on_private_loop, register_private_loop
from anyworker.promise.executors import log
from anyworker.promise.promise import Promise

MAX_CALLBACK_COUNT = 5_000_000  # In one `run_until_idle`.
MAX_CANCEL_ROUNDS = 1000


def _refuse_io(*_: object, **__: object) -> NoReturn:
    refuse_on_private_loop("use sockets, threads or subprocesses")
    raise RuntimeError("This event loop belongs to a workflow")


def _is_called_by_as_completed() -> bool:
    for frame, _ in walk_stack(sys._getframe(2)):
        if frame.f_globals is not vars(asyncio.tasks):
            break
        if frame.f_code.co_qualname.startswith(("as_completed", "_AsCompletedIterator")):
            return True
    return False


class WorkflowLoop(asyncio.AbstractEventLoop):
    run_in_executor = getaddrinfo = create_connection = create_unix_connection = _refuse_io
    sock_connect = subprocess_exec = subprocess_shell = _refuse_io

    def __init__(self, sleep: Callable[[float], Promise[None]]) -> None:
        """`sleep` starts a stored timer, which also serves `asyncio.sleep` and `asyncio.timeout`."""
        self.sleep = sleep
        self._ready: deque[tuple[asyncio.Handle, Context, Callable[..., object], tuple[Any, ...]]] = deque()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        register_private_loop(self)

    def run_until_idle(self) -> None:
        if not self._ready:
            return
        outer_loop, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        if outer_task := outer_loop and asyncio.current_task():
            asyncio._leave_task(outer_task.get_loop(), outer_task)  # Since 3.14 a thread has only one.
        asyncio._set_running_loop(self)
        # The outer loop would finalize an abandoned async generator as if it were no part of the workflow.
        sys.set_asyncgen_hooks(None, lambda _: None)
        private_loops.add(self)
        try:
            self._run_callbacks()
        finally:
            private_loops.discard(self)
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(outer_loop)
            if outer_task:
                asyncio._enter_task(outer_task.get_loop(), outer_task)

    def _run_callbacks(self) -> None:
        ready = self._ready
        for _ in range(MAX_CALLBACK_COUNT):
            if not ready:
                return
            handle, context, callback, args = ready.popleft()
            if not handle.cancelled():
                try:
                    context.run(callback, *args)
                except Exception:
                    log.exception("Exception in a workflow's callback")
        raise WorkflowError("The workflow polls in a loop that waits for none of its operations")

    def cancel_tasks(self) -> None:
        for task in list(self._tasks):
            task.cancel()

    def close(self) -> None:
        """Cancels its tasks, so that their `finally` blocks run here and not in the garbage collector."""
        for _ in range(MAX_CANCEL_ROUNDS):
            if not self._tasks:
                return
            self.cancel_tasks()
            self.run_until_idle()
        import ctypes

        log.error("A workflow ignores its cancellation, as with a bare `except:`, so it cannot leave memory")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Its finalizer would loop for ever, even at exit.

    # What asyncio's tasks, futures and timeouts use

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        context = copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append((handle, context, callback, args))
        return handle

    call_soon_threadsafe: Any = call_soon

    def call_later(self, delay: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        """Returns a promise, which has a handle's `cancel`."""
        run = (copy_context() if context is None else context).run
        return self.sleep(max(delay, 0)).then(lambda _: run(callback, *args) and None)

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return self.call_later(when, callback, *args, context=context)

    def time(self) -> float:
        return 0.0  # So a deadline is its own delay.

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if _is_called_by_as_completed():
            coro.close()
            raise WorkflowError(
                "asyncio.as_completed starts its arguments in an order that differs in a replay. "
                "Pass it tasks from asyncio.create_task."
            )
        task = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        log.error("In a workflow: %s", context["message"], exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return self in private_loops

    def is_closed(self) -> bool:
        return False
