"""Adds jobs inside the caller's transaction, and waits for jobs that may not be committed yet."""

from collections.abc import Callable, Sequence
from typing import Any

from anyworker.errors import AnyworkerError, Cancelled, StoreUnavailable
from anyworker.promise.dispatch import refuse_on_private_loop
from anyworker.promise.executors import internal_executor
from anyworker.promise.promise import Promise, Resolver, add_consumer, get_rejection, read_outcome
from anyworker.queue.client import QueueClient
from anyworker.queue.connections import adapt_connection
from anyworker.queue.job import JobWatcher
from anyworker.stores import codec
from anyworker.stores.records import Event, Feed
from anyworker.stores.requests import AddJobs, AddResult, GetTransactionStatus, TransactionStatus


def add_in_transaction(
    watcher: JobWatcher, request: AddJobs, connection: Any, convert: Callable[[JobWatcher, AddResult], Any]
) -> Promise[Any]:
    """With a plain connection an error is raised, so that the caller cannot commit without its jobs."""
    refuse_on_private_loop("use a queue")
    client = watcher.client
    client.require_open()
    if (prepare_staging := getattr(client.store, "prepare_staging", None)) is None:
        raise ValueError(
            f"connection needs a postgresql:// store, and this queue's is {client.store.label}. "
            "Add the job after the commit instead."
        )
    from anyworker.stores.postgres.store import decode_staging_result

    call_function, is_async = adapt_connection(connection)

    def finish(text: str) -> Any:
        result, transaction_id = decode_staging_result(text)
        return convert(TransactionWatcher(watcher, transaction_id, result.existing_ids), result)

    async def stage() -> Any:
        return finish(await call_function(*await prepare_staging(request)))

    return Promise.resolve(stage() if is_async else finish(call_function(*prepare_staging(request).result())))


class TransactionWatcher:
    """Until the transaction has ended, the store has no record of its jobs, or has that of a replaced one."""

    def __init__(self, watcher: JobWatcher, transaction_id: str, existing_ids: Sequence[str]) -> None:
        self.client = watcher.client
        self._watcher = watcher
        self._existing_ids = set(map(codec.decode_name, existing_ids))  # The transaction has not added these.
        self._request = GetTransactionStatus(self.client.encoded_name, transaction_id)
        self._commit: Promise[None] | None = None

    def wait(self, job_id: str) -> Promise[Any]:
        self.client.require_open()
        if job_id in self._existing_ids:
            return self._watcher.wait(job_id)
        if self._commit is None or get_rejection(self._commit):
            self._commit = _CommitWaiter(self.client, self._request).promise
        return self._commit.then(lambda _: self._watcher.wait(job_id))


class _CommitWaiter(Resolver[None]):
    """It checks at each of the queue's events and polls. One check is in flight at a time."""

    def __init__(self, client: QueueClient, request: GetTransactionStatus) -> None:
        super().__init__()
        self._client, self._store, self._request = client, client.store, request
        self._is_checking = self._is_stale = False
        listening = self._store.listen(Feed("jobs", request.queue), self._handle_events)
        add_consumer(listening, lambda _: self._handle_events(()))

    def handle_settle(self) -> None:
        self._store.unlisten(self._handle_events)

    def _handle_events(self, _: Sequence[Event]) -> None:
        internal_executor.post(self, self._check)

    def _check(self) -> None:
        self._is_stale = self._is_checking
        if not self._is_checking and not self.promise.done():
            self._is_checking = True
            status = self._client.submit(self._request)
            add_consumer(status, lambda _: internal_executor.post(self, lambda: self._handle_status(status)))

    def _handle_status(self, status: Promise[TransactionStatus]) -> None:
        self._is_checking = False
        try:
            if read_outcome(status) == "committed":
                self.fulfill(None)
            elif read_outcome(status) == "aborted":
                self.reject(Cancelled("The transaction that added the job has been rolled back"))
        except StoreUnavailable:
            pass  # The next poll checks again.
        except AnyworkerError as error:
            self.reject(error)
        if self._is_stale:
            self._check()
