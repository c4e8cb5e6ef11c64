"""`Job`: a stored job, as it was when it was read."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

from anyworker.errors import AnyworkerError, SerializationError
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, mark_handled
from anyworker.queue.client import QueueClient
from anyworker.stores import codec
from anyworker.stores.records import NEVER, JobRecord

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")  # A default needs Python 3.13.

MAX_TRACEBACK_COUNT = 20
_SUMMARY_LENGTH = JobRecord._fields.index("data")
_EMPTY_SUMMARY = (None,) * _SUMMARY_LENGTH
_EPOCH = datetime.fromtimestamp(0, UTC)


class JobWatcher(Protocol):
    client: QueueClient

    def wait(self, job_id: str) -> Promise[Any]: ...


class ManualAttempt(Protocol):
    """An attempt that `async with job` runs."""

    def enter(self) -> None: ...
    async def exit(self, error: BaseException | None) -> bool: ...


@dataclass(eq=False)
class Job(Generic[T]):
    id: str
    type: str
    data: Any
    state: str
    attempts: int = 0
    errors: list[str] = field(default_factory=list)
    progress: Progress | None = None
    value: T = None  # type: ignore[assignment]
    priority: int = 0
    tracebacks: list[str] = field(default_factory=list, repr=False)  # Of the last errors.
    queue_name: str = field(default="", repr=False)
    # The record's fields before `data`. Few callers need them, so they are converted on demand.
    _summary: tuple[Any, ...] = field(default=_EMPTY_SUMMARY, repr=False)
    _watcher: JobWatcher | None = field(default=None, repr=False)
    _attempt: ManualAttempt | None = field(default=None, repr=False)

    @classmethod
    def from_record(cls, record: JobRecord, watcher: JobWatcher | None = None) -> Job:
        """If the data or the result is damaged, the last of `errors` says so."""
        try:
            return decode_job(record, watcher)
        except DamagedRecord as error:
            job = decode_job(record._replace(data=None, result=None), watcher)
            job.errors.append(str(error))
            return job

    @property
    def _record(self) -> JobRecord:
        return JobRecord(*self._summary)

    @cached_property
    def run_count(self) -> int:
        """How often the job has started, including the runs that `attempts` does not count."""
        return self._record.run_count or 0

    @property
    def max_attempts(self) -> int:
        return self._record.max_attempts

    @cached_property
    def headers(self) -> dict[str, Any]:
        headers = _parse_leniently(codec.decode, self._record.headers)
        return headers if isinstance(headers, dict) else {}

    @property
    def concurrency_key(self) -> str | None:
        return (key := self._record.concurrency_key) and codec.decode_name(key)

    @property
    def parent_id(self) -> str | None:
        return (parent_id := self._record.parent_id) and codec.decode_name(parent_id)

    @property
    def is_running(self) -> bool:
        """Also true for a cancelled job whose handler has not returned yet."""
        return bool(self._record.is_leased)

    @property
    def created_at(self) -> datetime | None:
        return _to_datetime(self._record.created_at)

    @property
    def due_at(self) -> datetime | None:
        """The end of its latest delay or backoff, or else `created_at`. None if it waits with no timer."""
        return None if (due_at := self._record.due_at) == NEVER else _to_datetime(due_at)

    @property
    def started_at(self) -> datetime | None:
        """The start of its latest run."""
        return _to_datetime(self._record.started_at)

    @property
    def finished_at(self) -> datetime | None:
        return _to_datetime(self._record.finished_at)

    def __copy__(self) -> Self:
        duplicate = replace(self, _attempt=None)
        vars(duplicate).update(vars(self) | {"_attempt": None})  # With what middleware has set on it.
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watcher": None, "_attempt": None}

    def wait(self) -> Promise[T]:
        """Its value, or `JobFailed` or `Cancelled`. Giving up on this promise does not affect the job."""
        return self._require_watcher().wait(self.id)

    def cancel(self) -> Promise[bool]:
        """Resolves to False if it had already finished."""
        return self._require_watcher().client.cancel_job(self.id)

    def send_signal(self, name: str, value: Any = None) -> Promise[bool]:
        """For a workflow's `wait_for_signal`. Resolves to False if the job has finished."""
        return self._require_watcher().client.send_signal(self.id, name, value)

    def on_progress(self, fn: Callable[[Progress], object]) -> Self:
        mark_handled(self.wait().on_progress(fn))
        return self

    async def __aenter__(self) -> Self:
        if self._attempt is None:
            raise RuntimeError("`async with job` is for a job from `async for job in queue`")
        self._attempt.enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> bool:
        assert self._attempt
        return await self._attempt.exit(error)

    def _require_watcher(self) -> JobWatcher:
        if self._watcher is None:
            raise AnyworkerError("This is a copy of the job, which has no connection to its queue")
        return self._watcher


class DamagedRecord(Exception):
    def __init__(self, cause: object) -> None:
        super().__init__(f"The record cannot be read: {cause!s:.200}")


def decode_job(record: JobRecord, watcher: JobWatcher | None) -> Job:
    """Raises `DamagedRecord`."""
    job_id, job_type, data, result = record.id, record.type, record.data, record.result
    try:
        job: Job = Job(
            codec.decode_name(job_id) if "%" in job_id else job_id,
            codec.decode_name(job_type) if "%" in job_type else job_type,
            None if data is None else codec.decode(data),
            record.state,
            record.attempts,
            [],
            None if record.progress is None and not record.child_count else get_job_progress(record),
            None if result is None else codec.decode(result),
            record.priority,
            [],
            watcher.client.name if watcher else "",
            record[:_SUMMARY_LENGTH],
            watcher,
        )
        if result is not None and watcher and (load := watcher.client.result_loaders.get(job_type)):
            job.value = load(job.value)
    except (RecursionError, SerializationError, TypeError, ValueError) as error:
        raise DamagedRecord(repr(error)) from None
    if record.errors:
        errors = [_decode_error(text) for text in record.errors]
        job.errors = [message for message, _ in errors]
        job.tracebacks = [traceback for _, traceback in errors[-MAX_TRACEBACK_COUNT:]]
        while job.tracebacks and not job.tracebacks[0]:
            del job.tracebacks[0]
    return job


def get_job_progress(record: JobRecord) -> Progress | None:
    """Its own latest report, plus one unit for each child."""
    own = decode_progress(record.progress)
    if not record.child_count:
        return own
    done, total, message = own or Progress(0)
    whole_count, permille = divmod(record.child_permille, 1000)
    children_done = record.child_permille / 1000 if permille else whole_count
    return Progress(done + children_done, (done if total is None else total) + record.child_count, message)


def decode_progress(text: str | None) -> Progress | None:
    progress: Progress | None = _parse_leniently(lambda text: Progress(*json.loads(text)), text)
    return progress


def _decode_error(text: str) -> tuple[str, str]:
    """Returns the message and the traceback."""
    if not isinstance(error := _parse_leniently(json.loads, text), dict):
        return text, ""
    return str(error.get("message")), str(error.get("traceback") or "")


def _parse_leniently(parse: Callable[[str], Any], text: str | None) -> Any:
    """For texts without which a job can still run. Returns None for one that is absent or damaged."""
    try:
        return None if text is None else parse(text)
    except (RecursionError, TypeError, ValueError):
        return None


def _to_datetime(time_ms: int | None) -> datetime | None:
    return None if time_ms is None else _EPOCH + timedelta(milliseconds=time_ms)
