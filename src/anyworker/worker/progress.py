"""`progress()`, for use inside a job."""

import marshal
import threading
from collections.abc import Callable
from contextvars import ContextVar
from math import inf
from time import perf_counter

from anyworker.worker import protocol
from anyworker.worker.port import Port

# A burst goes out whole: in a browser, nothing could send a report that is held back before a long step.
BURST_SIZE = 16
REPORTS_PER_SECOND = 50


class Reporter:
    def __init__(self, port: Port, before_report: Callable[[], object] | None) -> None:
        self._before_report = before_report
        self._port = port
        self._lock = threading.RLock()
        self._credit = float(BURST_SIZE)
        self._credit_time = (
            -inf
        )  # Not the current time: a worker that is restored from a snapshot has a new clock.
        self.pending: tuple[float, float | None, str] | None = None

    def report(self, report: tuple[float, float | None, str]) -> None:
        if self._before_report:
            self._before_report()
        with self._lock:
            now = perf_counter()
            self._credit = min(BURST_SIZE, self._credit + (now - self._credit_time) * REPORTS_PER_SECOND)
            self._credit_time = now
            was_pending, self.pending = self.pending, report
            if self._credit >= 1:
                self._credit -= 1
                self.flush()
            elif not was_pending:
                self._port.call_in_background(self.flush)

    def flush(self) -> bool:
        with self._lock:
            if self.pending:
                self._port.send(protocol.PROGRESS, marshal.dumps(self.pending))
                self.pending = None
        return False


reporter: Reporter | None = None
# Takes the reports of this task or thread, in place of the worker's reporter.
sink: ContextVar[Callable[[tuple[float, float | None, str]], object] | None] = ContextVar(
    "sink", default=None
)


def progress(done: float, total: float | None = None, message: str = "") -> None:
    """Report how far this job is. Cheap enough for any loop; outside a job it does nothing."""
    report = sink.get() or (reporter.report if reporter else None)
    if report is not None:
        report((_to_number(done), None if total is None else _to_number(total), str(message)))


def _to_number(value: float) -> float:
    return int(value) if hasattr(value, "__index__") else float(value)
