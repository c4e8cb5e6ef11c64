"""A task's `map` outside a workflow: it adds the jobs that are missing, and collects all results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from anyworker.errors import Cancelled, JobFailed
from anyworker.promise.executors import internal_executor
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, Resolver, add_consumer, read_outcome
from anyworker.queue.client import QueueClient
from anyworker.queue.job import Job, JobWatcher
from anyworker.stores import codec
from anyworker.stores.records import JobOptions, JobRecord
from anyworker.stores.requests import AddJobs, AddResult
from anyworker.tasks.replay import MAX_RECORD_BYTES, MAX_RECORD_COUNT

DIGEST_HEADER = "anyworker-map"
MAX_WAIT_COUNT = 2000  # A watcher polls each job that is awaited.


def add_batches(
    client: QueueClient, options: JobOptions, data_by_id: dict[str, str]
) -> Promise[list[AddResult]]:
    batches: list[dict[str, str]] = [{}]
    size = 0
    for job_id, text in data_by_id.items():
        size += len(text)
        if batches[-1] and (size > MAX_RECORD_BYTES or len(batches[-1]) >= MAX_RECORD_COUNT):
            batches.append({})
            size = len(text)
        batches[-1][job_id] = text
    return Promise.all(
        [client.submit(AddJobs(client.encoded_name, options, each, True)) for each in batches if each]
    )


def add_missing(
    client: QueueClient, options: JobOptions, data_by_id: dict[str, str], map_id: str, digest: str
) -> Promise[Any]:
    """Rejects with `ValueError` if a job with one of these ids has another `digest` in its headers."""

    def check_records(records: Sequence[JobRecord | None]) -> set[str]:
        for record in {record.headers: record for record in records if record}.values():
            if Job.from_record(record).headers.get(DIGEST_HEADER) != digest:
                raise ValueError(
                    f"The id {map_id!r} has been used for a map over other items. Give this one its own."
                )
        return {record.id for record in records if record and record.state not in ("failed", "cancelled")}

    def check_races(results: list[AddResult]) -> Promise[Any] | None:
        ids = [job_id for result in results for job_id in result.existing_ids]
        return client.read_jobs(ids, (), check_records) if ids else None

    def add(records: Sequence[JobRecord | None]) -> Promise[Any]:
        present_ids = check_records(records)
        missing = {job_id: text for job_id, text in data_by_id.items() if job_id not in present_ids}
        return add_batches(client, options, missing).then(check_races)

    return client.read_jobs(list(data_by_id), (), add)


class ResultCollector(Resolver[list[Any]]):
    """Waits for the first unfinished jobs, a window at a time. Its methods run on `internal_executor`."""

    _watcher: JobWatcher

    def __init__(self, ids: list[str], stops_at_failure: bool, added: Promise[JobWatcher]) -> None:
        super().__init__()
        self._stops_at_failure = stops_at_failure
        self._remaining = enumerate(ids)
        self._results: list[Any] = [None] * len(ids)
        self._waits: dict[int, Promise[Any]] = {}
        self._done_count = 0
        add_consumer(
            added, lambda _: internal_executor.post(self, partial(self._handle_outcome, None, added))
        )

    def handle_settle(self) -> None:
        internal_executor.post(self, lambda: [wait.cancel() for wait in self._waits.values()])

    def _post_outcome(self, index: int, wait: Promise[Any]) -> None:
        internal_executor.post(self, partial(self._handle_outcome, index, wait))

    def _handle_outcome(self, index: int | None, source: Promise[Any]) -> None:
        if self.promise.done():
            return
        try:
            try:
                value = read_outcome(source)
            except (Cancelled, JobFailed) as error:
                if self._stops_at_failure or index is None:
                    raise
                value = error
            if index is None:
                self._watcher = value
            else:
                self._results[index] = value
                self._done_count += 1
                del self._waits[index]
            self.report_progress(Progress(self._done_count, len(self._results)))
            self._fill_window()
        except Exception as error:
            self.reject(error)

    def _fill_window(self) -> None:
        while len(self._waits) < MAX_WAIT_COUNT and (item := next(self._remaining, None)):
            index, job_id = item
            self._waits[index] = wait = self._watcher.wait(codec.decode_name(job_id))
            add_consumer(wait, partial(self._post_outcome, index))
        if not self._waits:
            self.fulfill(self._results)
