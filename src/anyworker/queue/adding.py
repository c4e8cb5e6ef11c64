"""Submits an `AddJobs` request, and turns its result into `Job` objects."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anyworker.errors import SerializationError
from anyworker.promise.promise import Promise
from anyworker.queue.client import PUBLIC_PARTS
from anyworker.queue.job import Job, JobWatcher, decode_job
from anyworker.queue.transactions import add_in_transaction
from anyworker.stores.records import JobRecord
from anyworker.stores.requests import AddJobs, AddResult

UNKNOWN_SEQUENCE = 0  # A store does not return the sequence numbers of the jobs that it adds.


def submit_addition(
    watcher: JobWatcher, request: AddJobs, connection: Any, convert: Callable[[JobWatcher, AddResult], Any]
) -> Promise[Any]:
    if connection is None:
        return watcher.client.submit(request, partial(convert, watcher))
    return add_in_transaction(watcher, request, connection, convert)


def refuse_addition(error: SerializationError, connection: Any) -> Promise[Any]:
    """In a transaction it raises, so that the caller cannot commit without its jobs."""
    if connection is not None:
        raise error
    return Promise.reject(error)


def get_added_job(
    request: AddJobs, encoded_id: str, watcher: JobWatcher, result: AddResult
) -> Job | Promise[Job]:
    if not result.existing_ids:
        return _create_job(request, encoded_id, watcher, result.created_at)
    merge = partial(_merge_existing, request, [encoded_id], watcher, result)
    return watcher.client.read_jobs([encoded_id], PUBLIC_PARTS, lambda records: merge(records)[0])


def get_added_jobs(
    request: AddJobs, encoded_ids: list[str], watcher: JobWatcher, result: AddResult
) -> list[Job] | Promise[list[Job]]:
    merge = partial(_merge_existing, request, encoded_ids, watcher, result)
    return (
        watcher.client.read_jobs(result.existing_ids, PUBLIC_PARTS, merge)
        if result.existing_ids
        else merge(())
    )


def _merge_existing(
    request: AddJobs,
    encoded_ids: list[str],
    watcher: JobWatcher,
    result: AddResult,
    records: Sequence[JobRecord | None],
) -> list[Job]:
    existing = {record.id: record for record in records if record}
    return [
        Job.from_record(existing[each], watcher)
        if each in existing
        else _create_job(request, each, watcher, result.created_at)
        for each in encoded_ids
    ]


def _create_job(request: AddJobs, encoded_id: str, watcher: JobWatcher, created_at: int) -> Job:
    options = request.options
    record = JobRecord(
        encoded_id,
        options.type,
        "delayed" if options.delay_ms else "waiting",
        options.priority,
        UNKNOWN_SEQUENCE,
        0,
        options.max_attempts,
        0,
        0,
        options.timeout_ms,
        options.concurrency_key,
        options.headers,
        None,
        created_at,
        created_at + options.delay_ms,
        None,
        None,
        False,
        None,
        data=request.data_by_id[encoded_id],
    )
    return decode_job(record, watcher)
