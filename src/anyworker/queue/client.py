"""One queue's settings, and its requests that take more than one reply."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from anyworker.errors import Closed, SerializationError
from anyworker.promise.dispatch import private_loops, refuse_on_private_loop
from anyworker.promise.executors import internal_executor
from anyworker.promise.promise import Promise, Resolver
from anyworker.queue import options
from anyworker.queue.options import Duration, Headers
from anyworker.queue.steps import Signal, encode_signal
from anyworker.stores import codec
from anyworker.stores.records import MAX_HISTORY_LENGTH, JobOptions, JobRecord, Part
from anyworker.stores.requests import (
    CancelJob,
    GetJobs,
    JobPage,
    ListJobs,
    PruneJobs,
    PurgeJobs,
    Request,
    SendSignal,
    SignalStatus,
)
from anyworker.stores.store import RequestRefused, Store

T = TypeVar("T")
Converter = Callable[[Sequence[Any]], Any]

MAX_READ_COUNT = 500
MAX_DELETE_COUNT = 1000
MAX_SIGNAL_BYTES = 2**20
PUBLIC_PARTS: tuple[Part, ...] = ("data", "result", "errors")


def create_token() -> str:
    """Also a job id. They increase with time, which keeps a store's index compact."""
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(8).hex()}"


@dataclass(eq=False, repr=False)
class QueueClient:
    name: str
    encoded_name: str
    store: Store
    limits: codec.Limits
    lease_ms: int
    keep_ms: int | None
    keep_count: int | None
    retention: tuple[int | None, bool]  # The `keep_ms` and `is_count_exempt` of the jobs that it adds.
    headers: Headers | Callable[[], Headers]
    # By encoded type: converts a task's stored result to its annotated type.
    result_loaders: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    is_closed: bool = False

    def __repr__(self) -> str:
        return f"<Queue {self.name!r} in {self.store.label}{', closed' if self.is_closed else ''}>"

    def require_open(self) -> None:
        if self.is_closed:
            raise Closed("The queue is closed")

    def submit(self, request: Request[Any], convert: Any = None) -> Promise[Any]:
        if private_loops:
            refuse_on_private_loop("use a queue")
        if self.is_closed:
            return Promise.reject(Closed("The queue is closed"))
        return self.store.submit(request, convert)

    def build_options(
        self,
        job_type: str,
        delay: Duration,
        priority: int,
        attempts: int,
        timeout: Duration | None,
        concurrency_key: str | None,
        headers: Headers | None,
    ) -> JobOptions:
        """Raises `SerializationError` for headers that cannot be stored."""
        built = options.build_options(job_type, delay, priority, attempts, timeout, *self.retention)
        if concurrency_key is None and headers is None and not self.headers:
            return built
        defaults = options.validate_headers(self.headers()) if callable(self.headers) else self.headers
        key = None if concurrency_key is None else codec.encode_name("concurrency_key", concurrency_key)
        text = options.encode_headers({**defaults, **options.validate_headers(headers)})
        return built._replace(concurrency_key=key, headers=text)

    def send_signal(self, job_id: str, name: str, value: Any, signal_id: str | None = None) -> Promise[bool]:
        encoded_id = codec.encode_name("job_id", job_id)
        codec.encode_name("name", name)
        try:
            text = codec.encode(value, "value", self.limits)
            if len(text) > MAX_SIGNAL_BYTES:
                raise SerializationError(
                    f"Cannot store value: a signal has at most {MAX_SIGNAL_BYTES:,} bytes of JSON"
                )
        except SerializationError as error:
            return Promise.reject(error)

        def check_status(status: SignalStatus) -> bool:
            if status == "full":
                message = f"The history of job {job_id!r} is full, at {MAX_HISTORY_LENGTH:,} entries"
                raise RequestRefused(message, 409)
            return status == "sent"

        signal = encode_signal(Signal(signal_id or create_token(), name, text))
        return self.submit(SendSignal(self.encoded_name, encoded_id, signal), check_status)

    def cancel_job(self, job_id: str) -> Promise[bool]:
        return self.submit(CancelJob(self.encoded_name, codec.encode_name("id", job_id)))

    def read_jobs(self, ids: Sequence[str], parts: Sequence[Part], convert: Converter = list) -> Promise[Any]:
        """Resolves with `convert(records)`, which has a record or None for each id."""
        records: list[JobRecord | None] = []

        def get_next(reply: Sequence[JobRecord | None]) -> GetJobs | None:
            records.extend(reply)
            remaining_ids = ids[len(records) : len(records) + MAX_READ_COUNT]
            return GetJobs(self.encoded_name, remaining_ids, parts) if remaining_ids else None

        first = GetJobs(self.encoded_name, ids[:MAX_READ_COUNT], parts)
        return self._submit_series(first, get_next, lambda: convert(records))

    def list_jobs(self, request: ListJobs, convert: Converter) -> Promise[Any]:
        records: list[JobRecord] = []

        def get_next(page: JobPage) -> ListJobs | None:
            records.extend(page.jobs)
            if not page.is_truncated or len(records) >= request.limit:
                return None
            return replace(request, after=records[-1].position, limit=request.limit - len(records))

        return self._submit_series(request, get_next, lambda: convert(records))

    def delete_jobs(self, request: PurgeJobs | PruneJobs) -> Promise[int]:
        """Repeats `request` until it deletes fewer jobs than its limit. Resolves with the total."""
        counts: list[int] = []

        def get_next(count: int) -> PurgeJobs | PruneJobs | None:
            counts.append(count)
            is_abandoned = self.is_closed and isinstance(request, PruneJobs)
            return request if count >= request.limit and not is_abandoned else None

        return self._submit_series(request, get_next, lambda: sum(counts))

    def _submit_series(
        self, first: Request[Any], get_next: Callable[[Any], Request[Any] | None], get_result: Callable[[], T]
    ) -> Promise[T]:
        """Later requests go through `internal_executor`, as a store in memory would otherwise recurse."""

        def handle_reply(reply: Any) -> T | Promise[T]:
            if (request := get_next(reply)) is None:
                return get_result()
            resolver: Resolver[T] = Resolver()
            internal_executor.post(self, lambda: resolver.resolve(self.store.submit(request, handle_reply)))
            return resolver.promise

        return self.submit(first, handle_reply)
