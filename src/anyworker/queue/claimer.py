"""A consumer's link to one queue: it settles and claims jobs, and knows when to try again."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from anyworker.errors import StoreError, StoreUnavailable, Unauthorized
from anyworker.promise.executors import internal_executor, log
from anyworker.promise.promise import Promise, add_consumer, get_rejection, read_outcome
from anyworker.queue.attempt import Attempt, encode_error
from anyworker.queue.client import MAX_DELETE_COUNT, QueueClient, create_token
from anyworker.queue.job import DamagedRecord, JobWatcher
from anyworker.stores import codec
from anyworker.stores.records import (
    APPENDED,
    DEFAULT_KEEP_MS,
    GAP,
    LEASE_ENDED,
    WAKING_EVENTS,
    Claim,
    Event,
    Feed,
    Lease,
    Rate,
    Settlement,
)
from anyworker.stores.requests import MAX_REPLY_BYTES, ClaimResult, GetJobs, PruneJobs, SettleAndClaim
from anyworker.stores.store import RequestRefused

MAX_POLL_SECONDS = 5.0
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.05, 2.0
PRUNE_SECONDS = 10.0
MAX_BATCH_SIZE = 1000  # Of a claim, and of settlements.
SETTLEMENT_OVERHEAD_BYTES = 200


class Claimer:
    """For use on one event loop. Its callbacks run there."""

    def __init__(
        self,
        watcher: JobWatcher,
        wake: Callable[[], object],
        on_job_event: Callable[["Claimer", Event], object],
    ) -> None:
        self.client = watcher.client
        self.types: Sequence[str] | None = None
        self.rates: Sequence[Rate] = ()
        self.settlements: list[Settlement] = []  # They go with the next claim, in one transaction.
        self.failed_settlements: list[Settlement] = []  # Each is sent again alone.
        self.is_drained = False  # Whether the last claim has shown that no job is due.
        self.has_more = False  # Whether the last claim may have left due jobs behind.
        self.poll_at = 0.0  # By `monotonic`: when to claim again, unless an event arrives first.
        self._watcher, self._wake, self._on_job_event = watcher, wake, on_job_event
        self._loop = asyncio.get_running_loop()
        self._needs_events = False
        self._unconfirmed_token: str | None = None  # Of a claim whose reply was lost.
        self._retry_seconds = self._retry_at = self._prune_at = 0.0
        self._is_claiming_suspended = False
        self._prune_request = PruneJobs(
            self.client.encoded_name, self.client.keep_ms, self.client.keep_count, MAX_DELETE_COUNT
        )
        # No longer than a lease, so that it learns of other consumers' leases before they expire.
        self._poll_seconds = min(MAX_POLL_SECONDS, self.client.lease_ms / 1000)

    @property
    def is_failing(self) -> bool:
        return self._retry_seconds > 0

    async def connect(self) -> None:
        try:
            await self.client.store.listen(Feed("work", self.client.encoded_name), self._handle_events)
            await self.client.submit(GetJobs(self.client.encoded_name, []))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.client.store.unlisten(self._handle_events)
        settlements = self.failed_settlements + self.settlements
        self.failed_settlements, self.settlements = [], []
        while settlements:
            settle_and_forget(self.client, _take_batch(settlements))  # Nobody waits, so a failure is logged.

    def _handle_events(self, events: Sequence[Event]) -> None:
        types = self.types
        with suppress(RuntimeError):  # The loop is closed.
            should_wake = False
            for event in events:
                if event.name in ("cancelled", LEASE_ENDED, APPENDED):
                    self._loop.call_soon_threadsafe(self._on_job_event, self, event)
                elif event.name == GAP:
                    should_wake = True
                elif self._needs_events and event.name in WAKING_EVENTS:
                    should_wake |= types is None or not event.type or event.type in types
            if should_wake:
                self._needs_events = False
                self._loop.call_soon_threadsafe(self._wake)

    async def exchange(self, limit: int) -> list[Attempt]:
        """Writes the settlements, and claims up to `limit` jobs. It survives every `StoreError`."""
        self.is_drained, self.has_more, self.poll_at = False, False, inf
        if self._retry_seconds and not await self._recover():
            return []
        attempts: list[Attempt] = []
        while self.settlements or limit:
            settlements = _take_batch(self.settlements)
            claim = None
            if limit and not self.settlements:
                claim, limit = self._create_claim(limit), 0
            submitted = self.client.store.submit(SettleAndClaim(self.client.encoded_name, settlements, claim))
            try:
                result = await submitted
            except StoreError as error:
                self._handle_failure(error, settlements, claim)
                break
            except asyncio.CancelledError:
                add_consumer(submitted, self._create_unclaimer(claim))
                raise
            if result.refused_ids:
                log.info(
                    "These jobs have lost their leases, so their outcomes are dropped: %s", result.refused_ids
                )
            if claim:
                attempts = self._accept_claim(claim, result)
                break
        if self._retry_seconds:
            self._finish_recovery()
        return attempts

    def _create_claim(self, limit: int) -> Claim:
        self._needs_events = True  # Before the claim, or a job that is added meanwhile would wake nobody.
        token, lease_ms = self._unconfirmed_token, self.client.lease_ms
        limit = min(limit, MAX_BATCH_SIZE)
        return Claim(token or create_token(), self.types, limit, lease_ms, self.rates, token is not None)

    def _accept_claim(self, claim: Claim, result: ClaimResult) -> list[Attempt]:
        self._unconfirmed_token = None
        now = monotonic()
        self.has_more = len(result.jobs) >= claim.limit or result.wait_ms == 0
        if self.has_more:
            self._needs_events, self.poll_at = False, now
        else:
            wait_seconds = inf if result.wait_ms is None else result.wait_ms / 1000
            self.poll_at = now + min(wait_seconds, self._poll_seconds)
            self.is_drained = not result.jobs and not result.is_rate_limited
        if now >= self._prune_at:
            self._prune()
        attempts = []
        for record in result.jobs:
            try:
                attempts.append(Attempt(self._watcher, record, claim.token))
            except DamagedRecord as error:
                self._fail_permanently(Lease(record.id, claim.token), str(error))
        return attempts

    def _fail_permanently(self, lease: Lease, message: str) -> None:
        log.error("Job %r has failed. %s", codec.decode_name(lease.id), message)
        self.settlements.append(Settlement(*lease, "fail", error=encode_error(message, "")))
        self._wake()

    def _create_unclaimer(self, claim: Claim | None) -> Callable[[Promise[ClaimResult]], object]:
        def unclaim(submitted: Promise[ClaimResult]) -> None:
            if claim and get_rejection(submitted) is None and (jobs := read_outcome(submitted).jobs):
                settle_and_forget(self.client, [Settlement(job.id, claim.token, "unclaim") for job in jobs])

        return lambda submitted: internal_executor.post(self, lambda: unclaim(submitted))

    # Store failures

    def _handle_failure(self, error: StoreError, settlements: list[Settlement], claim: Claim | None) -> None:
        if claim:
            self._unconfirmed_token = claim.token
        if isinstance(error, StoreUnavailable | Unauthorized):
            self.settlements[:0] = settlements
            self._is_claiming_suspended = True
        else:  # One of them may be the cause, and must not hold up the others.
            self.failed_settlements += settlements
            self._is_claiming_suspended = not settlements
        self._schedule_retry(error)

    def _schedule_retry(self, error: StoreError) -> None:
        if not self._retry_seconds:
            log.warning("The store has failed, and will be tried until it works: %s", error)
        self._retry_seconds = min(self._retry_seconds * 2 or MIN_RETRY_SECONDS, MAX_RETRY_SECONDS)
        self._retry_at = self.poll_at = monotonic() + self._retry_seconds

    async def _recover(self) -> bool:
        """Returns whether ordinary requests may be sent now."""
        if monotonic() < self._retry_at:
            self.poll_at = self._retry_at
            return not self._is_claiming_suspended
        self._is_claiming_suspended = False
        last_error = None
        for settlement in self.failed_settlements.copy():
            try:
                await self.client.store.submit(SettleAndClaim(self.client.encoded_name, [settlement]))
            except StoreError as error:
                if type(error) is not RequestRefused or settlement.result is None:
                    last_error = error
                    continue
                self._fail_permanently(
                    Lease(settlement.id, settlement.token), f"Cannot store the result: {error}"
                )
            self.failed_settlements.remove(settlement)
        if last_error:
            self._schedule_retry(last_error)
        return True

    def _finish_recovery(self) -> None:
        if self.failed_settlements or self._is_claiming_suspended:
            self.poll_at = min(self.poll_at, self._retry_at)
        else:
            self._retry_seconds = 0
            log.warning("The store %s works again", self.client.store.label)

    # Retention

    def _prune(self) -> None:
        self._prune_at = inf
        pruning = self.client.delete_jobs(self._prune_request)
        add_consumer(pruning, lambda _: internal_executor.post(self, lambda: self._finish_prune(pruning)))

    def _finish_prune(self, pruning: Promise[int]) -> None:
        self._prune_at = monotonic() + PRUNE_SECONDS
        error, request = get_rejection(pruning), self._prune_request
        keep_ms = None if request.keep_ms is None else max(request.keep_ms, DEFAULT_KEEP_MS)
        allowed_request = PruneJobs(request.queue, keep_ms, None, request.limit)
        if isinstance(error, Unauthorized) and request != allowed_request:
            log.warning("keep and keep_count cannot remove jobs that are less than a day old: %s", error)
            self._prune_request = allowed_request
            self._prune()


def settle_and_forget(client: QueueClient, settlements: list[Settlement]) -> Promise[Any]:
    """If the write fails, the leases expire."""
    leases = [Lease(settlement.id, settlement.token) for settlement in settlements]
    written = client.store.submit(SettleAndClaim(client.encoded_name, settlements))
    client.store.stop_renewing(client.encoded_name, leases)
    return written


def _take_batch(settlements: list[Settlement]) -> list[Settlement]:
    """Removes and returns a prefix that fits in one request."""
    size = count = 0
    for settlement in settlements[:MAX_BATCH_SIZE]:
        size += len(settlement.result or settlement.error or "") + SETTLEMENT_OVERHEAD_BYTES
        if count and size > MAX_REPLY_BYTES:
            break
        count += 1
    batch = settlements[:count]
    del settlements[:count]
    return batch
