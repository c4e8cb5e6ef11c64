"""One run of a job: what its consumer writes under the lease, and how the run ends."""

import logging
import random
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from typing import Any

from anyworker.errors import Fail, Retry, SerializationError, StoreError, WorkflowError
from anyworker.promise.executors import internal_executor, log
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, add_consumer
from anyworker.queue import lifecycle
from anyworker.queue.job import DamagedRecord, JobWatcher, decode_job
from anyworker.queue.threads import ThreadCall
from anyworker.stores import codec
from anyworker.stores.records import MAX_DURATION_MS, JobRecord, Lease, Outcome, Settlement
from anyworker.stores.requests import UpdateJob
from anyworker.validation import validate_range

MAX_MESSAGE_LENGTH, MAX_TRACEBACK_LENGTH = 2_000, 10_000

Backoff = Callable[[int], Any]

_progress_lock = threading.RLock()  # A handler may report progress from any thread.
_create_tuple = tuple.__new__


class Attempt:
    # Class-level defaults, since most attempts never assign most of these.
    is_settled = False
    is_revoked = False
    has_started = False
    thread_call: ThreadCall | None = None  # The latest call of a plain handler.
    step_name = ""  # The step of a composed job that is running.
    is_history_obsolete = False  # It is deleted however the attempt ends.
    is_history_spent = False  # It is deleted if the job completes.
    suspension: Settlement | None = None  # Replaces the completion, if the handler returns.
    on_append: Callable[[], object] | None = None  # Called when the history may have a new entry.
    _is_writing_progress = _has_unwritten_progress = False

    def __init__(self, watcher: JobWatcher, record: JobRecord, token: str) -> None:
        """Raises `DamagedRecord`."""
        if record.data is None:
            raise DamagedRecord("it has no data")
        self.client = watcher.client
        self.record = record
        self.token = token
        self.claimed_at = time.monotonic()
        self.history_length = record.history_length
        self.job = decode_job(record, watcher)

    @property
    def lease(self) -> Lease:
        return Lease(self.record.id, self.token)

    def update(self, **changes: Any) -> Promise[bool]:
        """Takes the fields of `UpdateJob`. Resolves to whether the lease is valid."""
        return self.client.store.submit(UpdateJob(self.client.encoded_name, self.lease, **changes))

    async def mark_isolated(self) -> None:
        job, count = self.job, self.record.expiry_count
        log.warning("Job %r of type %r runs alone, as %s of its leases have expired", job.id, job.type, count)
        with suppress(StoreError):  # Then a crash does not count, which errs in the job's favour.
            self.is_revoked |= not await self.update(is_isolated=True)

    def report_progress(self, report: tuple[float, float | None, str], may_coalesce: bool = True) -> None:
        """One write is in flight at a time. Of the reports that arrive meanwhile, the latest is written."""
        with _progress_lock:
            done, total, message = report
            self.job.progress = Progress(done, total, message[:MAX_MESSAGE_LENGTH])
            self._has_unwritten_progress = True
            if not self._is_writing_progress or not may_coalesce:
                self._write_progress()

    def _write_progress(self) -> None:
        with _progress_lock:
            self._is_writing_progress = self._has_unwritten_progress and not self.is_settled
            if self._is_writing_progress:
                self._has_unwritten_progress = False
                report = self.job.progress
                permille = _to_permille(report) if report and self.record.parent_id else None
                written = self.update(progress=codec.to_json(report), permille=permille)
                add_consumer(written, lambda _: internal_executor.post(self, self._write_progress))

    def complete(self, value: Any) -> Settlement:
        """Raises `SerializationError`."""
        if self.suspension:
            self.end("suspend")
            return self.suspension
        result = None if value is None else codec.encode(value, "the result", self.client.limits)
        if self._has_unwritten_progress:
            self._write_progress()
        self.is_settled = True
        fields = (
            self.record.id,
            self.token,
            "complete",
            result,
            None,
            None,
            self.is_history_spent,
            None,
            None,
        )
        return _create_tuple(Settlement, fields)

    def fail(
        self, error: BaseException, backoff: Backoff | None = None, is_logged: bool = True
    ) -> Settlement:
        """`error` may also be a `Retry` or a `Drop`."""
        outcome = lifecycle.classify_error(error)
        if outcome != "fail":
            return self.end(outcome, delay_ms=ceil(error.delay * 1000) if isinstance(error, Retry) else None)
        record, job = self.record, self.job
        is_final = lifecycle.is_final_failure(error, record.attempts, record.max_attempts)
        message, traceback_text = describe_error(error)
        message = (f"In step {self.step_name}: {message}" if self.step_name else message)[:MAX_MESSAGE_LENGTH]
        if is_logged:
            log.log(
                logging.ERROR if is_final else logging.WARNING,
                "Attempt %s at job %r of type %r failed%s. %s",
                *(record.attempts, job.id, job.type, ", and it is not retried" if is_final else "", message),
                exc_info=(type(error), error, error.__traceback__),
            )
        job.errors = [*job.errors, message]
        delay_ms = None if is_final else compute_delay_ms(backoff, record.attempts, job.type)
        return self.end("fail", encode_error(message, traceback_text, record), delay_ms)

    def settle(self, value: Any, error: BaseException | None, backoff: Backoff | None) -> Settlement:
        if error is None:
            try:
                return self.complete(value)
            except SerializationError as failure:
                error = failure
        return self.fail(error, backoff)

    def end(self, outcome: Outcome, error: str | None = None, delay_ms: int | None = None) -> Settlement:
        if self._has_unwritten_progress:
            self._write_progress()
        self.is_settled = True
        return Settlement(
            self.record.id, self.token, outcome, None, error, delay_ms, self.is_history_obsolete
        )


def _to_permille(report: Progress) -> int:
    fraction = report.done / report.total if report.total else 0
    return int(min(fraction, 1) * 1000) if fraction > 0 else 0  # Also for NaN.


def compute_delay_ms(backoff: Backoff | None, attempts: int, name: str) -> int:
    if backoff is not None:
        try:
            seconds = validate_range("backoff's result", backoff(attempts), 0, float("inf"))
            return ceil(min(seconds * 1000, MAX_DURATION_MS))
        except Exception:
            log.exception("backoff(%s) failed for %r, so the default applies", attempts, name)
    return ceil(lifecycle.compute_backoff(attempts, random.random()) * 1000)


def describe_error(error: BaseException) -> tuple[str, str]:
    """Returns the message and the traceback."""
    try:
        described = traceback.TracebackException.from_exception(error)
        is_reason = isinstance(error, Fail) and not isinstance(error, WorkflowError)
        message = str(described) if is_reason else f"{type(error).__name__}: {described}"
        lines = list(described.format())
    except Exception:  # As with a `__getattr__` that raises KeyError.
        message, lines = f"{type(error).__name__}: <unprintable>", traceback.format_tb(error.__traceback__)
    return message[:MAX_MESSAGE_LENGTH], "".join(lines)[-MAX_TRACEBACK_LENGTH:]


def encode_error(message: str, traceback_text: str, record: JobRecord | None = None) -> str:
    times = {"started_at": record and record.started_at, "finished_at": time.time_ns() // 1_000_000}
    return codec.to_json({"message": message, "traceback": traceback_text} | times)
