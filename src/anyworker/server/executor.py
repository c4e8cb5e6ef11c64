"""Executes one client's requests, and records which jobs it holds and whether it has a free slot."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from anyworker.errors import StoreError, StoreUnavailable, Unauthorized
from anyworker.promise.promise import Promise, mark_handled
from anyworker.server.client import Client
from anyworker.server.dispatcher import Consumer
from anyworker.server.manager import Manager
from anyworker.server.permissions import authorize_request
from anyworker.server.schemas import ClientRequest, Subscribe, Unsubscribe, decode_request
from anyworker.stores.codec import decode_name, to_json
from anyworker.stores.messages import to_json_value
from anyworker.stores.records import Claim, Feed, LeaseStatus
from anyworker.stores.remote.protocol import MAX_JOB_COUNT
from anyworker.stores.requests import (
    MAX_REPLY_BYTES,
    AddJobs,
    ClaimResult,
    GetJobs,
    ListJobs,
    ListQueues,
    PruneJobs,
    PurgeJobs,
    RenewLeases,
    Request,
    SettleAndClaim,
    SwapMetadata,
    SyncHistory,
)
from anyworker.stores.store import RequestRefused

MAX_BATCH_COST = 1000
SYNC_HISTORY_COST = 50  # Its result is rarely large, and concurrent workflows should share commits.
MAX_RECORD_COUNT = 1000  # In a result. `MAX_REPLY_BYTES` does not count names, headers or progress.
MAX_CONSUMER_COUNT = 256


class RequestExecutor:
    def __init__(self, manager: Manager, client: Client, send: Callable[[str], Awaitable[None]]) -> None:
        self._manager, self._client, self._send = manager, client, send
        self._submitted: list[tuple[Request[Any], Promise[Any]]] = []
        self._entries: list[str] = []  # Of the reply, not yet sent.
        self._entry_bytes = 0

    async def execute_all(self, values: list[Any]) -> None:
        """Cheap requests share a commit. Other clients' requests can follow each expensive one."""
        cost = 0
        for value in values:
            try:
                request = decode_request(value)
                authorize_request(request, self._client.grant)
            except RequestRefused as refusal:
                await self._collect_results()
                await self._add_entry(refusal.status, str(refusal))
                continue
            await self._manager.slicer.yield_if_due()
            if isinstance(request, Subscribe | Unsubscribe):
                await self._collect_results()
                await self._change_subscription(request)
                continue
            self._submit(request)
            if (cost := cost + _estimate_cost(request)) >= MAX_BATCH_COST:
                await self._collect_results()
                cost = 0
        await self._collect_results()
        await self._send_entries()

    async def _change_subscription(self, request: Subscribe | Unsubscribe) -> None:
        try:
            if isinstance(request, Subscribe):
                await self._manager.subscriptions.subscribe(self._client, request.feed)
            else:
                self._manager.subscriptions.unsubscribe(self._client, request.feed)
        except StoreError as error:
            await self._add_entry(_get_status(error), str(error))
        else:
            await self._add_entry(200, None)

    def _submit(self, request: Request[Any]) -> None:
        submitted = request
        if isinstance(request, SettleAndClaim) and (claim := request.claim):
            self._mark_idle(request.queue, claim)
            limited = claim._replace(limit=min(claim.limit, MAX_RECORD_COUNT), auto_renew=False)
            submitted = SettleAndClaim(request.queue, request.settlements, limited)
        elif isinstance(request, GetJobs):
            submitted = replace(request, ids=request.ids[:MAX_RECORD_COUNT])  # A reply may cover a prefix.
            self._record_known_ids(submitted.ids)
        elif isinstance(request, ListJobs):
            submitted = replace(request, limit=min(request.limit, MAX_RECORD_COUNT))
        promise = self._manager.store.submit(submitted)
        mark_handled(promise)  # The connection may close first.
        self._submitted.append((request, promise))

    async def _collect_results(self) -> None:
        submitted, self._submitted = self._submitted, []
        for request, promise in submitted:
            try:
                result = await promise
            except StoreError as error:
                await self._add_entry(_get_status(error), str(error))
                continue
            if isinstance(request, SettleAndClaim):
                result = self._record_claim(request, result)
            elif isinstance(request, RenewLeases):
                self._record_renewal(request, result)
            elif isinstance(request, SyncHistory) and result is not None:
                # After a reconnection, the job's events must reach this client before its next renewal.
                self._client.leases[request.queue][request.lease.id] = request.lease.token
            elif isinstance(request, ListJobs) and request.limit > len(result.jobs) == MAX_RECORD_COUNT:
                result = result._replace(is_truncated=True)
            elif isinstance(request, ListQueues):
                result = [queue for queue in result if self._client.grant.has_queue(decode_name(queue))]
            await self._manager.slicer.yield_if_due()
            await self._add_entry(200, to_json_value(result))

    async def _add_entry(self, status: int, value: Any) -> None:
        if self._entry_bytes > MAX_REPLY_BYTES:
            await self._send_entries()
        self._entries.append(text := to_json([status, value]))
        self._entry_bytes += len(text)
        await self._manager.slicer.yield_if_due()

    async def _send_entries(self) -> None:
        entries, self._entries, self._entry_bytes = self._entries, [], 0
        await self._send(f"[{','.join(entries)}]")

    def _record_known_ids(self, ids: Sequence[str]) -> None:
        if not self._client.grant.allows("work"):
            known_ids = self._client.known_ids
            known_ids.update(dict.fromkeys(ids))
            for job_id in list(islice(known_ids, max(0, len(known_ids) - MAX_JOB_COUNT))):
                del known_ids[job_id]

    def _create_consumer(self, claim: Claim) -> Consumer:
        return Consumer(self._client, None if claim.types is None else frozenset(claim.types))

    def _mark_idle(self, queue: str, claim: Claim) -> None:
        client, dispatchers = self._client, self._manager.subscriptions.dispatchers
        if Feed("work", queue) in client.feeds:
            consumer = self._create_consumer(claim)
            client.consumers[queue, consumer.types] = None
            dispatchers[queue].mark_idle(consumer)
            if len(client.consumers) > MAX_CONSUMER_COUNT:
                oldest_queue, oldest_types = next(iter(client.consumers))
                del client.consumers[oldest_queue, oldest_types]
                dispatchers[oldest_queue].mark_busy(Consumer(client, oldest_types))

    def _record_claim(self, request: SettleAndClaim, result: ClaimResult) -> ClaimResult:
        queue, claim = request.queue, request.claim
        tokens = self._client.leases[queue]
        for settlement in request.settlements:
            if tokens.get(settlement.id) == settlement.token:
                del tokens[settlement.id]
        if claim and result.jobs:
            tokens.update({job.id: claim.token for job in result.jobs})
            is_full = len(result.jobs) >= claim.limit
            if is_full and (dispatcher := self._manager.subscriptions.dispatchers.get(queue)):
                dispatcher.mark_busy(consumer := self._create_consumer(claim))
                dispatcher.wake_consumers(consumer.types)  # There may be more jobs.
            elif not is_full and len(result.jobs) == MAX_RECORD_COUNT:
                result = result._replace(wait_ms=0)
        if not tokens:
            del self._client.leases[queue]
        return result

    def _record_renewal(self, request: RenewLeases, statuses: Sequence[LeaseStatus]) -> None:
        """The client may have claimed these jobs through an earlier connection."""
        tokens = self._client.leases[request.queue]
        for lease, status in zip(request.leases, statuses, strict=True):
            if status != "lost":
                tokens[lease.id] = lease.token
            elif tokens.get(lease.id) == lease.token:
                del tokens[lease.id]
        if not tokens:
            del self._client.leases[request.queue]


def _estimate_cost(request: ClientRequest) -> int:
    """About how many jobs it touches. One whose result can be large fills a batch."""
    if isinstance(request, AddJobs):
        return max(1, len(request.data_by_id))
    if isinstance(request, SyncHistory):
        return SYNC_HISTORY_COST + sum(len(group.data_by_id) for group in request.children)
    if isinstance(request, RenewLeases):
        return max(1, len(request.leases))
    if isinstance(request, SettleAndClaim):
        return MAX_BATCH_COST if request.claim else max(1, len(request.settlements))
    is_expensive = isinstance(request, GetJobs | ListJobs | ListQueues | PruneJobs | PurgeJobs | SwapMetadata)
    return MAX_BATCH_COST if is_expensive else 1


def _get_status(error: StoreError) -> int:
    """The manager's own credentials are no fault of the client's, so their rejection is an outage."""
    if isinstance(error, StoreUnavailable | Unauthorized):
        return 503
    return error.status if isinstance(error, RequestRefused) else 500
