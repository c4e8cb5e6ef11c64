"""What becomes of a pool that is dropped, that is copied by a fork, or that outlives the program."""

import atexit
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from opcode import opname
from types import TracebackType
from typing import Any

from anyworker.pool.engine import Engine, engines
from anyworker.promise.awaitables import running_adapters
from anyworker.promise.executors import callback_executor, exit_blockers, internal_executor
from anyworker.promise.promise import Promise
from anyworker.promise.unhandled import log_outstanding
from anyworker.runtime import IN_BROWSER

EXIT_TIMEOUT_SECONDS = 10

_was_interrupted = False


class Owner:
    """Held by all that can submit to the engine."""

    def __init__(self, engine: Engine[Any]) -> None:
        weakref.finalize(self, _close_dropped, engine).atexit = False


def _close_dropped(engine: Engine[Any]) -> None:
    if not engine.is_closed:
        internal_executor.post(engine, engine.close)


def _is_busy() -> bool:
    has_callbacks = callback_executor.busy or any(each.loop.is_running() for each in list(running_adapters))
    for engine in list(engines):
        if engine.generator_jobs and not has_callbacks:
            if any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate()):
                continue  # That thread may read a stream. `_stop_workers` runs after it has ended.
            engine.stop_generators()
        if engine.unfinished:
            engine.release_held_jobs()
            return True
    if any(each.busy for each in list(exit_blockers)):
        return True
    return has_callbacks or internal_executor.busy


def _has_crashed() -> bool:
    """Whether the main program ended with an uncaught exception.

    Libraries set `sys.last_traceback` too. But only an uncaught exception's begins at the outermost frame,
    and that frame ended where the exception arose or by raising it again.
    """
    traceback = getattr(sys, "last_traceback", None)
    if (
        not isinstance(traceback, TracebackType)
        or hasattr(sys, "ps1")
        or (frame := traceback.tb_frame).f_back
    ):
        return False
    last_operation = opname[frame.f_code.co_code[frame.f_lasti]]
    return frame.f_lasti == traceback.tb_lasti or last_operation in ("RERAISE", "RAISE_VARARGS")


def _finish_work() -> None:
    """After an uncaught exception, or at Ctrl-C, nobody is left to want the results."""
    global _was_interrupted
    if _was_interrupted or _has_crashed():
        _terminate_all()
        return
    try:
        idle_count = 0
        while idle_count < 2:  # Twice, since work may be on its way from one place to another.
            idle_count = 0 if _is_busy() else idle_count + 1
            time.sleep(0.001 if idle_count else 0.005)
    except KeyboardInterrupt:
        _was_interrupted = True
        _terminate_all()
        raise  # Or the program would seem to have finished its work.


def _terminate_all() -> list[Promise[None]]:
    return [engine.terminate() for engine in list(engines)]


def _stop_workers() -> None:
    try:
        _finish_work()  # Threads and exit handlers may have added more.
    finally:
        with suppress(KeyboardInterrupt, TimeoutError):
            for ended in _terminate_all():
                ended.result(EXIT_TIMEOUT_SECONDS)
        log_outstanding()
        if backend := sys.modules.get("anyworker.backends.process.backend"):
            backend.stop_servers()


def _reset_after_fork() -> None:
    running_adapters.clear()
    for engine in list(engines):
        engine.reset()
        if engine.is_closed:
            engine.terminate()


if not IN_BROWSER:
    atexit.register(_stop_workers)
    with suppress(RuntimeError):  # Python 3.12 starts no thread in `atexit`, and callbacks need them.
        threading._register_atexit(_finish_work)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_reset_after_fork)
