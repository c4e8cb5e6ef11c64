"""Logging of unhandled promise rejections."""

import os
import weakref

from anyworker.promise.executors import internal_executor, log

_outstanding: weakref.WeakSet["UnhandledRejection"] = weakref.WeakSet()


class UnhandledRejection:
    """Owned by a rejected promise. Logs the failure when finalized, unless it was dismissed."""

    def __init__(self, failure: BaseException | str) -> None:
        self._failure: BaseException | str | None = failure
        _outstanding.add(self)

    def dismiss(self) -> None:
        self._failure = None

    def pop_failure(self) -> BaseException | str | None:
        failure, self._failure = self._failure, None
        return failure

    def __del__(self) -> None:
        if (failure := self.pop_failure()) is not None:
            # A finalizer runs on an arbitrary thread, where log handlers must not.
            internal_executor.post(UnhandledRejection, lambda: _log_rejection(failure))


def log_outstanding() -> None:
    for unhandled in list(_outstanding):
        if (failure := unhandled.pop_failure()) is not None:
            _log_rejection(failure)


def _dismiss_inherited() -> None:
    for unhandled in list(_outstanding):
        unhandled.dismiss()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_dismiss_inherited)


def _log_rejection(failure: BaseException | str) -> None:
    if isinstance(failure, str):
        log.error("Unhandled promise rejection:\n%s", failure.rstrip())
    else:
        # A tuple, because `logging` ignores an exception that is falsy.
        exc_info = type(failure), failure, failure.__traceback__
        log.error("Unhandled promise rejection: %r", failure, exc_info=exc_info)
