"""`MemoryRunner`, for testing code that uses tasks and workflows."""

from math import inf
from typing import Self

from anyworker.errors import AnyworkerError
from anyworker.promise.promise import Promise
from anyworker.queue.options import Duration, to_milliseconds
from anyworker.queue.worker import Worker
from anyworker.stores.sqlite.memory import MemoryStore
from anyworker.tasks.queue import Queue, get_client

MAX_SKIP_COUNT = 1000


class MemoryRunner:
    """Inside its `with` block, `queue` has an empty store in memory, whose clock this object can advance.

    worker: runs the jobs. The default is one that has all of the queue's tasks.
    """

    def __init__(self, queue: Queue, worker: Worker | None = None) -> None:
        if not isinstance(queue, Queue):
            raise TypeError(f"queue must be a Queue, not {queue!r:.80}")
        self._queue, self._worker = queue, worker
        self._client = get_client(queue)
        self._store = MemoryStore("memory://test")

    def __enter__(self) -> Self:
        self._original_store, self._client.store = self._client.store, self._store
        return self

    def __exit__(self, *_: object) -> None:
        self._client.store = self._original_store

    def run_until_idle(self, skip: Duration | None = None) -> Promise[None]:
        """Run jobs until none is due, skipping sleeps, delays, backoff and the timeouts of signals.

        skip: how far to advance the clock. The default is until no timer is left.
        A workflow is replayed after each skip, which reveals code that is not deterministic.
        """
        if self._client.store is not self._store:
            raise RuntimeError("Call run_until_idle inside `with MemoryRunner(queue) as runner:`")
        return Promise.resolve(self._run(inf if skip is None else to_milliseconds("skip", skip)))

    async def _run(self, remaining_ms: float) -> None:
        if (worker := self._worker) is None:
            worker = Worker()
            worker.register_tasks(self._queue)
        skip_count = delayed_count = 0
        while True:
            await worker.start(self._queue, burst=True)
            await worker.join()
            previous_count, delayed_count = delayed_count, (await self._queue.counts())["delayed"]
            skip_count += delayed_count >= previous_count
            if skip_count > MAX_SKIP_COUNT:
                raise AnyworkerError(
                    f"The queue is not idle after {MAX_SKIP_COUNT:,} timers. For a workflow that never ends, "
                    "pass `skip`."
                )
            if (
                skipped_ms := self._store.skip_to_next_delay(self._client.encoded_name, remaining_ms)
            ) is None:
                return
            remaining_ms -= skipped_ms
