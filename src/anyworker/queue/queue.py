"""`JobQueue`: jobs that are kept in a store until a consumer has run them."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import partial
from typing import Any, cast

from anyworker.errors import SerializationError
from anyworker.promise.closing import Closeable
from anyworker.promise.executors import internal_executor
from anyworker.promise.promise import Promise, add_listener
from anyworker.queue import options as job_options
from anyworker.queue.adding import get_added_job, get_added_jobs, refuse_addition, submit_addition
from anyworker.queue.client import MAX_DELETE_COUNT, PUBLIC_PARTS, QueueClient, create_token
from anyworker.queue.cron import CronExpression
from anyworker.queue.iteration import JobIterator
from anyworker.queue.job import Job
from anyworker.queue.options import Duration, Headers, encode_type, to_milliseconds
from anyworker.queue.schedules import Schedule, ScheduleDefinition
from anyworker.queue.watcher import Subscription, Watcher
from anyworker.stores import codec
from anyworker.stores.records import (
    DEFAULT_KEEP_MS,
    GAP,
    JOB_EVENTS,
    MAX_DURATION_MS,
    STATES,
    Event,
    Feed,
    JobRecord,
    Position,
    State,
)
from anyworker.stores.remote.protocol import MAX_VALUE_BYTES
from anyworker.stores.requests import (
    AddJobs,
    CountJobs,
    ListJobs,
    PurgeJobs,
    RemoveJob,
    RetryJob,
    SetPaused,
)
from anyworker.stores.urls import open_store
from anyworker.validation import validate_callable, validate_choice, validate_flag, validate_integer

DEFAULT_LIMITS = codec.Limits()
MAX_PAGE_SIZE = 10_000


class _Default(Enum):
    KEEP = "one day"


class JobQueue(Closeable):
    """store: a URL. The default is `ANYWORKER_STORE`, else `anyworker.db` here, or IndexedDB in a browser.

    token: for a manager. The default is `ANYWORKER_TOKEN`.
    lease: the time from a consumer's death until its jobs go to another.
    keep, keep_count: for how long, and how many, completed and cancelled jobs are kept. None: no limit.
        A `keep` that is given is stored with each job that this object adds.
    headers: default headers for each job, or a function that returns them at each `add`.
    max_bytes, max_depth: the maximum size and nesting of a job's data, and of its result.
    """

    def __init__(
        self,
        name: str = "default",
        store: str | None = None,
        *,
        token: str | None = None,
        lease: Duration = 10,
        keep: Duration | _Default | None = _Default.KEEP,
        keep_count: int | None = None,
        headers: Headers | Callable[[], Headers] | None = None,
        max_bytes: int = DEFAULT_LIMITS.max_bytes,
        max_depth: int = DEFAULT_LIMITS.max_depth,
    ) -> None:
        self._encoded_name = codec.encode_name("name", name)
        self.name = name
        lease_ms = to_milliseconds("lease", lease, 0.1)
        self.lease = lease_ms / 1000
        keep_count = None if keep_count is None else validate_integer("keep_count", keep_count, 0, 2**46)
        keep_ms: int | None = DEFAULT_KEEP_MS
        retention: tuple[int | None, bool] = (None, False)  # As in JobOptions.
        if keep is not _Default.KEEP:
            keep_ms = None if keep is None else to_milliseconds("keep", keep)
            retention = (MAX_DURATION_MS if keep_ms is None else keep_ms, keep_count is None)
        headers = headers if callable(headers) else job_options.validate_headers(headers)
        opened = open_store(store, token)
        limits = codec.Limits(
            validate_integer("max_bytes", max_bytes, 1, 2**28),
            validate_integer("max_depth", max_depth, 1, 200),
            MAX_VALUE_BYTES if opened.is_remote else DEFAULT_LIMITS.max_message_bytes,
        )
        self._client = QueueClient(
            name, self._encoded_name, opened, limits, lease_ms, keep_ms, keep_count, retention, headers
        )
        self._watcher = Watcher(self._client)
        self._schedules: set[Schedule] = set()

    @property
    def store(self) -> str:
        """The store's URL, with no password."""
        return self._client.store.label

    def __repr__(self) -> str:
        return repr(self._client)

    def add(
        self,
        type: str,
        data: Any = None,
        id: str | None = None,
        *,
        delay: Duration = 0,
        priority: int = 0,
        attempts: int = 3,
        timeout: Duration | None = None,
        concurrency_key: str | None = None,
        headers: Headers | None = None,
        connection: Any = None,
    ) -> Promise[Job]:
        """Resolves once the job is committed.

        If a job with this `id` is unfinished or completed, that job is the result, and nothing is added.
        Jobs with one `concurrency_key` run one at a time, in the order in which they were added.
        With a PostgreSQL `connection` or session, the job exists exactly if its current transaction commits,
        and the promise resolves before that.
        """
        encoded_id = create_token() if id is None else codec.encode_name("id", id)
        try:
            options = self._client.build_options(
                type, delay, priority, attempts, timeout, concurrency_key, headers
            )
            text = codec.encode(data, "data", self._client.limits)
        except SerializationError as error:
            return refuse_addition(error, connection)
        request = AddJobs(self._encoded_name, options, {encoded_id: text}, id is not None)
        return submit_addition(
            self._watcher, request, connection, partial(get_added_job, request, encoded_id)
        )

    def add_many(
        self,
        type: str,
        datas: Iterable[Any],
        ids: Iterable[str] | None = None,
        *,
        delay: Duration = 0,
        priority: int = 0,
        attempts: int = 3,
        timeout: Duration | None = None,
        concurrency_key: str | None = None,
        headers: Headers | None = None,
        connection: Any = None,
    ) -> Promise[list[Job]]:
        """As `add` for each, but all or nothing."""
        for name, value in ("datas", datas), ("ids", ids):
            if isinstance(value, str | bytes | dict):
                raise TypeError(f"{name} must be a list with one entry for each job, not {value!r:.80}")
        datas, prefix = list(datas), create_token()
        if ids is None:
            width = len(f"{len(datas):x}")
            encoded_ids = [f"{prefix}{index:0{width}x}" for index in range(len(datas))]
        elif len(encoded_ids := [codec.encode_name("id", each) for each in ids]) != len(datas):
            raise ValueError(f"ids has {len(encoded_ids)} entries, and datas has {len(datas)}")
        data_by_id: dict[str, str] = {}
        try:
            options = self._client.build_options(
                type, delay, priority, attempts, timeout, concurrency_key, headers
            )
            for index, (encoded_id, data) in enumerate(zip(encoded_ids, datas, strict=True)):
                data_by_id.setdefault(encoded_id, codec.encode(data, f"datas[{index}]", self._client.limits))
        except SerializationError as error:
            return refuse_addition(error, connection)
        request = AddJobs(self._encoded_name, options, data_by_id, ids is not None)
        return submit_addition(
            self._watcher, request, connection, partial(get_added_jobs, request, encoded_ids)
        )

    def schedule(
        self,
        type: str,
        data: Any = None,
        *,
        cron: str,
        tz: str = "UTC",
        priority: int = 0,
        attempts: int = 3,
        timeout: Duration | None = None,
        concurrency_key: str | None = None,
        headers: Headers | None = None,
    ) -> Promise[Schedule]:
        """Add such a job at each tick, until this queue is closed. Resolves once the schedule is stored.

        Each tick adds one job, however many processes declare it. Ticks missed while none ran add one in all.
        """
        expression = CronExpression(cron, tz)
        self._client.require_open()
        try:
            options = self._client.build_options(
                type, 0, priority, attempts, timeout, concurrency_key, headers
            )
            definition = ScheduleDefinition(
                options, codec.encode(data, "data", self._client.limits), cron, tz
            )
        except SerializationError as error:
            return Promise.reject(error)
        return Schedule(self._client, definition, expression, self._schedules).declared

    def get(self, id: str) -> Promise[Job | None]:
        encoded_ids = [codec.encode_name("id", id)]
        return self._client.read_jobs(encoded_ids, PUBLIC_PARTS, lambda records: self._to_jobs(records)[0])

    def _to_jobs(self, records: Sequence[JobRecord | None]) -> list[Any]:
        return [record and Job.from_record(record, self._watcher) for record in records]

    def counts(self) -> Promise[dict[str, int]]:
        request = CountJobs(self._encoded_name)
        return self._client.submit(request, lambda status: {state: status.counts[state] for state in STATES})

    def jobs(
        self,
        state: str = "failed",
        limit: int = 50,
        after: Job | str | None = None,
        *,
        type: str | None = None,
        newest_first: bool = False,
    ) -> Promise[list[Job]]:
        """A page of the jobs in one state. For the next, pass the last of them, or its id, as `after`."""
        request = ListJobs(
            self._encoded_name,
            _validate_state(state),
            validate_integer("limit", limit, 1, MAX_PAGE_SIZE),
            type=None if type is None else encode_type(type),
            is_descending=validate_flag("newest_first", newest_first),
            parts=PUBLIC_PARTS,
        )

        def list_after(position: Position | None) -> Promise[list[Job]]:
            request.after = position
            return self._client.list_jobs(request, self._to_jobs)

        def list_after_record(records: Sequence[JobRecord | None]) -> Promise[list[Job]]:
            (record,) = records
            if record is None or record.state != state:
                raise ValueError(f"after: that job is no longer {state}. Pass the job itself, not its id.")
            return list_after(record.position)

        if after is None or (isinstance(after, Job) and after._record.sequence):
            return list_after(after._record.position if after else None)
        encoded_id = codec.encode_name("after", after.id if isinstance(after, Job) else after)
        return self._client.read_jobs([encoded_id], (), list_after_record)

    def cancel(self, id: str) -> Promise[bool]:
        """Resolves to False if the job is unknown or has finished."""
        return self._client.cancel_job(id)

    def send_signal(self, job_id: str, name: str, value: Any = None) -> Promise[bool]:
        """For a workflow's `wait_for_signal`. Resolves to False if the job is unknown or has finished."""
        return self._client.send_signal(job_id, name, value)

    def retry(self, id: str) -> Promise[bool]:
        """Queue a failed or cancelled job again, with all its attempts. Resolves to False for any other."""
        return self._client.submit(RetryJob(self._encoded_name, codec.encode_name("id", id)))

    def remove(self, id: str) -> Promise[bool]:
        """Delete a job in any state. Resolves to False if it is unknown."""
        return self._client.submit(RemoveJob(self._encoded_name, codec.encode_name("id", id)))

    def purge(self, state: str) -> Promise[int]:
        """Delete every job in that state. Resolves to how many there were."""
        purged = self._client.delete_jobs(
            PurgeJobs(self._encoded_name, _validate_state(state), MAX_DELETE_COUNT)
        )
        add_listener(purged, lambda _: internal_executor.post(self, self._watcher.poll))  # It has no event.
        return purged

    def pause(self) -> Promise[None]:
        """No consumer, in any process, claims a job until `resume`."""
        return self._client.submit(SetPaused(self._encoded_name, True))

    def resume(self) -> Promise[None]:
        return self._client.submit(SetPaused(self._encoded_name, False))

    def on(self, event: str, fn: Callable[[Job], object], type: str | None = None) -> Promise[Subscription]:
        """Call `fn(job)` at each such event, from any process or tab. Resolves once it is listening."""
        validate_callable("fn", fn)
        self._client.require_open()
        encoded_type = None if type is None else encode_type(type)
        return self._watcher.subscribe(validate_choice("event", event, JOB_EVENTS), encoded_type, fn)

    def __aiter__(self) -> JobIterator:
        return JobIterator(self._watcher)

    def close(self) -> Promise[None]:
        """Ends subscriptions, waits and schedules. Resolves once earlier calls are done."""
        self._client.is_closed = True
        self._watcher.close()
        for schedule in self._schedules.copy():
            schedule.close()
        self._client.store.deliver(Feed("work", self._encoded_name), [Event(GAP)])  # Wakes its consumers.
        return self._client.store.flush()


def _validate_state(state: str) -> State:
    return cast(State, validate_choice("state", state, STATES))
