"""The loop of a running `Worker`: it fills its slots from its queues, from `start` until it has stopped."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from anyworker.promise.awaitables import get_background_loop
from anyworker.promise.barrier import wait_for_all
from anyworker.promise.executors import log
from anyworker.promise.promise import LoopResolver, Promise, Resolver, shield
from anyworker.queue import lifecycle
from anyworker.queue.attempt import Attempt
from anyworker.queue.claimer import Claimer, settle_and_forget
from anyworker.queue.execution import HandlerRunner, Middleware, PoolClosed, Registration
from anyworker.queue.job import JobWatcher
from anyworker.queue.wakeup import Wakeup
from anyworker.stores.records import APPENDED, LEASE_ENDED, Event
from anyworker.worker import progress

GRACE_SECONDS = 30
CLEANUP_SECONDS = 1.0  # For the `finally` blocks of cancelled handlers.
FINAL_WRITE_SECONDS = 5.0
MAX_DEFERRAL_SECONDS = 3.0
SLOW_EXCHANGE_SECONDS = 1.0

Registrations = dict[str, Registration]  # By encoded type.

_tasks: set[object] = set()  # A loop holds its tasks only weakly.


class ConsumerOptions(NamedTuple):
    concurrency: int
    middleware: Sequence[Middleware]
    lifespan: Callable[[], AbstractAsyncContextManager[Any]] | None
    is_burst: bool


class DeferredAttempt(NamedTuple):
    """A job that waits for more slots than are free. Nothing is claimed meanwhile."""

    attempt: Attempt
    claimer: Claimer
    deadline: float


class ConsumerLoop:
    def __init__(
        self, watchers: Sequence[JobWatcher], registrations: Registrations, options: ConsumerOptions
    ) -> None:
        self._watchers = watchers
        self._registrations = registrations
        self._options = options
        self._claimers: list[Claimer] = []
        self._running: dict[Attempt, tuple[asyncio.Task[None], Claimer]] = {}
        self._free_slot_count = options.concurrency
        self._slots_per_job = 1  # As for the last job that was claimed.
        self._deferred: DeferredAttempt | None = None
        self._long_attempts: set[Attempt] = set()  # Those that outlasted a deferral.
        self._slow_exchanges: dict[Claimer, asyncio.Task[list[Attempt]]] = {}
        self._has_several_stores = len({watcher.client.store for watcher in watchers}) > 1
        self.error: Exception | None = None  # What stopped it, once it had connected.
        self._stop_at = inf
        self._is_stopping = False
        self._wakeup = Wakeup()
        self._final_timeout: asyncio.Timeout | None = None
        self._loop = asyncio._get_running_loop() or get_background_loop()
        self._connection: Resolver[None] = LoopResolver(self._loop)
        self._completion: Resolver[None] = Resolver()
        self.connected, self.stopped = self._connection.promise, self._completion.promise
        shield(self.stopped)
        self._loop.call_soon_threadsafe(self._create_task)

    # These three may be called from any thread.

    def set_registrations(self, registrations: Registrations) -> None:
        self._registrations = registrations
        self._loop.call_soon_threadsafe(self._apply_changes)

    def stop(self, grace: float) -> Promise[None]:
        self._is_stopping, self._stop_at = True, min(self._stop_at, monotonic() + grace)
        with suppress(RuntimeError):  # The loop is closed, and has ended the task.
            self._loop.call_soon_threadsafe(self._apply_changes)
        return self.join()

    def join(self) -> Promise[None]:
        return wait_for_all([self.stopped], LoopResolver(self._loop))

    def _create_task(self) -> None:
        self._task = task = self._loop.create_task(self._run())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(lambda _: (self.connected.cancel(), self._completion.fulfill(None)))

    def _apply_changes(self) -> None:
        types = list(self._registrations)
        rates = [registration.rate for registration in self._registrations.values() if registration.rate]
        for claimer in self._claimers:
            claimer.types, claimer.rates = types, rates
        if self._stop_at < inf and self._final_timeout and not self._final_timeout.expired():
            remaining_seconds = self._stop_at - monotonic()
            self._final_timeout.reschedule(self._loop.time() + remaining_seconds + FINAL_WRITE_SECONDS)
        self._wakeup.set()

    async def _run(self) -> None:
        try:
            async with AsyncExitStack() as lifespan:
                try:
                    async with asyncio.timeout(None) as self._final_timeout:
                        await self._connect_and_consume(lifespan)
                except TimeoutError:
                    if not self._final_timeout or not self._final_timeout.expired():
                        raise
                finally:
                    self._final_timeout = None
                    cancelled_tasks = self._release_all()
                    for claimer in self._claimers:
                        claimer.close()
                    if cancelled_tasks and self._loop.is_running():  # They may still use the lifespan.
                        await asyncio.wait(cancelled_tasks, timeout=CLEANUP_SECONDS)
        except Exception as error:
            if not self._connection.reject(error):
                self.error = error
                log.exception("The worker has stopped")

    async def _connect_and_consume(self, lifespan: AsyncExitStack) -> None:
        self._claimers = [Claimer(each, self._wakeup.set, self._handle_job_event) for each in self._watchers]
        self._apply_changes()
        for claimer in self._claimers:
            await claimer.connect()
        if self._options.lifespan:
            await lifespan.enter_async_context(self._options.lifespan())
        self._runner = HandlerRunner(self._options.middleware, lambda: self._is_stopping)
        lifespan.enter_context(closing(self._runner))
        queues = ", ".join(repr(claimer.client) for claimer in self._claimers)
        log.info("Working on %s, for the types %s", queues, list(self._registrations))
        if not self._connection.fulfill(None):  # It has been cancelled.
            return
        while not self._is_finished():
            await self._fill_slots()
            await self._wait_for_change()
        if cancelled_tasks := self._release_all():
            await asyncio.wait(cancelled_tasks, timeout=CLEANUP_SECONDS)
        for claimer in self._claimers:
            await claimer.exchange(0)

    def _has_settlements(self) -> bool:
        return any(claimer.settlements or claimer.failed_settlements for claimer in self._claimers)

    def _is_finished(self) -> bool:
        if not self._is_stopping:
            for claimer in self._claimers:
                if claimer.client.is_closed:
                    self.stop(GRACE_SECONDS)
            if not self._is_stopping:
                return False
        is_idle = not self._running and not self._slow_exchanges and not self._has_settlements()
        return is_idle or monotonic() >= self._stop_at

    async def _fill_slots(self) -> None:
        self._wakeup.is_set = False
        was_idle = not self._running and not self._deferred
        may_claim = bool(self._registrations)
        exchange = self._exchange_with_timeout if self._has_several_stores else Claimer.exchange
        for claimer in self._claimers:
            # A result that cannot be written keeps its slot, so that such results do not accumulate.
            limit = self._free_slot_count - len(claimer.failed_settlements)
            if limit <= 0 or self._is_stopping or self._deferred or not may_claim:
                limit = 0
            for attempt in await exchange(claimer, limit and max(1, limit // self._slots_per_job)):
                self._admit(attempt, claimer)
            may_claim &= not claimer.has_more
        if self._deferred and not self._is_stopping:
            self._try_deferred(self._deferred)
        if self._options.is_burst and was_idle and self._is_drained():
            self.stop(GRACE_SECONDS)

    async def _exchange_with_timeout(self, claimer: Claimer, limit: int) -> list[Attempt]:
        """A store that does not answer must not stall the queues of the others."""
        if is_late := claimer in self._slow_exchanges:
            task = self._slow_exchanges[claimer]
        else:
            task = self._slow_exchanges[claimer] = self._loop.create_task(claimer.exchange(limit))
            await asyncio.wait([task], timeout=0 if claimer.is_failing else SLOW_EXCHANGE_SECONDS)
            if not task.done():
                task.add_done_callback(lambda _: self._wakeup.set())
        if not task.done():
            return []
        if is_late:
            self._wakeup.set()  # Events may have been consumed meanwhile.
        return self._slow_exchanges.pop(claimer).result()

    def _is_drained(self) -> bool:
        return not self._registrations or all(claimer.is_drained for claimer in self._claimers)

    async def _wait_for_change(self) -> None:
        await asyncio.sleep(0)  # New jobs start, and those that finish at once share the next request.
        await self._runner.threads.wait_for_batch()
        if self._wakeup.is_set or (self._is_stopping and self._is_finished()):
            return
        deadline = self._deferred.deadline if self._deferred and not self._is_stopping else self._stop_at
        for claimer in self._claimers:
            has_work = self._free_slot_count > 0 or claimer.settlements or claimer.failed_settlements
            if has_work and claimer not in self._slow_exchanges:
                deadline = min(deadline, claimer.poll_at)
        await self._wakeup.wait(deadline)

    def _admit(self, attempt: Attempt, claimer: Claimer) -> None:
        expiry_count, concurrency = attempt.record.expiry_count, self._options.concurrency
        self._slots_per_job = slot_count = lifecycle.compute_slot_count(expiry_count, concurrency)
        if self._is_stopping or self._deferred or not self._free_slot_count:
            claimer.settlements.append(attempt.end("unclaim"))
            self._wakeup.set()
        elif slot_count > self._free_slot_count or (
            expiry_count and lifecycle.is_isolated(expiry_count, concurrency)
        ):
            self._deferred = DeferredAttempt(attempt, claimer, monotonic() + MAX_DEFERRAL_SECONDS)
        else:
            self._start(attempt, claimer, slot_count)

    def _try_deferred(self, deferred: DeferredAttempt) -> None:
        attempt, claimer, deadline = deferred
        expiry_count, concurrency = attempt.record.expiry_count, self._options.concurrency
        slot_count = lifecycle.compute_slot_count(expiry_count, concurrency)
        self._long_attempts &= self._running.keys()
        if slot_count <= self._free_slot_count and not self._has_settlements():
            self._start(attempt, claimer, slot_count, lifecycle.is_isolated(expiry_count, concurrency))
        elif self._free_slot_count and (self._long_attempts or monotonic() >= deadline):
            # To wait for a long job would stop all work. So it runs beside that, and a crash does not count.
            self._long_attempts = self._long_attempts or set(self._running)
            self._start(attempt, claimer, 1)
        else:
            return
        self._deferred = None
        self._wakeup.set()

    def _start(self, attempt: Attempt, claimer: Claimer, slot_count: int, is_isolated: bool = False) -> None:
        self._free_slot_count -= slot_count
        task = self._loop.create_task(self._run_attempt(attempt, claimer, slot_count, is_isolated))
        self._running[attempt] = task, claimer

    async def _run_attempt(
        self, attempt: Attempt, claimer: Claimer, slot_count: int, is_isolated: bool
    ) -> None:
        value = failure = None
        attempt.has_started = True
        try:
            function, _, backoff = self._registrations[attempt.record.type]
            if is_isolated:
                await attempt.mark_isolated()
            if not attempt.is_revoked:
                try:
                    progress.sink.set(attempt.report_progress)
                    value = await self._runner.run(attempt, function)
                except BaseException as error:
                    if self._is_interruption(error):
                        raise
                    failure = error
                if not attempt.is_settled and not attempt.is_revoked:
                    claimer.settlements.append(attempt.settle(value, failure, backoff))
        except PoolClosed:
            if not self._is_stopping:
                log.error("The worker is stopping, as the pool for %r has been closed", attempt.job.type)
                self.stop(GRACE_SECONDS)
        finally:
            failure = None  # Its traceback refers to this frame.
            if not attempt.is_settled:  # Its lease was revoked, or its loop or its pool has ended.
                claimer.settlements.append(attempt.end("release"))
            del self._running[attempt]
            self._free_slot_count += slot_count
            self._wakeup.set()

    def _is_interruption(self, error: BaseException) -> bool:
        """Any other error counts against the job, or a handler that raises it would run for ever."""
        if isinstance(error, asyncio.CancelledError):
            return self._task.cancelling() > 0
        if isinstance(error, KeyboardInterrupt):
            return threading.current_thread() is threading.main_thread()
        return isinstance(error, PoolClosed) or not self._loop.is_running()

    def _handle_job_event(self, claimer: Claimer, event: Event) -> None:
        deferred = [self._deferred.attempt] if self._deferred else []
        for attempt in *self._running, *deferred:
            if attempt.record.id != event.id or attempt.client is not claimer.client:
                continue
            if event.name == APPENDED:
                if attempt.on_append:
                    attempt.on_append()
            elif event.name != LEASE_ENDED:  # The event may be about an earlier job with this id.
                attempt.update().then(partial(self._revoke, attempt), bool)
            elif event.detail == attempt.token:
                self._revoke(attempt)

    def _revoke(self, attempt: Attempt, is_lease_valid: bool = False) -> None:
        if not is_lease_valid and not attempt.is_revoked:
            attempt.is_revoked = True
            if attempt.has_started and attempt in self._running:  # Else its `finally` would not run.
                self._running[attempt][0].cancel()

    def _release_all(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that it has cancelled."""
        if self._deferred:
            self._deferred.claimer.settlements.append(self._deferred.attempt.end("unclaim"))
            self._deferred = None
        while self._slow_exchanges:
            claimer, exchange = self._slow_exchanges.popitem()
            if not exchange.cancel() and not exchange.cancelled():
                claimer.settlements += [attempt.end("unclaim") for attempt in exchange.result()]
        cancelled_tasks = []
        for attempt, (task, claimer) in self._running.items():
            if not attempt.is_settled:
                settlement = attempt.end("release")
                if attempt.thread_call and attempt.record.concurrency_key:  # It keeps its key while it runs.
                    attempt.thread_call.call_on_return(
                        partial(settle_and_forget, claimer.client, [settlement])
                    )
                else:
                    claimer.settlements.append(settlement)
                task.cancel()
                cancelled_tasks.append(task)
        return cancelled_tasks
