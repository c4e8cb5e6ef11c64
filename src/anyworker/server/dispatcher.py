"""Delivers a queue's "work" feed, so that no more consumers wake up than there are jobs."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from anyworker.server.client import Client, TypeFilter
from anyworker.server.event_buffer import encode_events
from anyworker.stores.records import APPENDED, RELEASED, WAKING_EVENTS, Event, Feed

CLAIM_TIMEOUT_SECONDS = 0.25


class Consumer(NamedTuple):
    client: Client
    types: TypeFilter


class Dispatcher:
    def __init__(self, queue: str) -> None:
        self.clients: set[Client] = set()
        self._feed = Feed("work", queue)
        self._wake_message = encode_events(self._feed, [Event(RELEASED)])
        self._idle: dict[Consumer, None] = {}  # Those with a free slot, longest idle first.
        self._woken: dict[Consumer, asyncio.TimerHandle] = {}  # Those that have yet to claim.

    def remove_client(self, client: Client) -> None:
        self.clients.discard(client)
        for queue, types in list(client.consumers):
            if queue == self._feed.name:
                del client.consumers[queue, types]
                self.mark_busy(Consumer(client, types))

    def mark_idle(self, consumer: Consumer) -> None:
        """Call it before the claim, or a job that is added meanwhile would wake no consumer."""
        self._idle[consumer] = None
        if timer := self._woken.pop(consumer, None):
            timer.cancel()

    def mark_busy(self, consumer: Consumer) -> None:
        self._idle.pop(consumer, None)

    def wake_consumers(self, types: TypeFilter, count: int = 1) -> None:
        matching = (
            each
            for each in self._idle
            if types is None or each.types is None or not types.isdisjoint(each.types)
        )
        for consumer in list(islice(matching, count)):
            del self._idle[consumer]
            consumer.client.events.append(self._wake_message)
            self._woken[consumer] = asyncio.get_running_loop().call_later(
                CLAIM_TIMEOUT_SECONDS, self._handle_claim_timeout, consumer, types
            )

    def _handle_claim_timeout(self, consumer: Consumer, types: TypeFilter) -> None:
        """That consumer is busy, frozen or disconnected."""
        del self._woken[consumer]
        self.wake_consumers(types)

    def handle_events(self, events: Sequence[Event]) -> None:
        if len(self.clients) == 1:  # There is no choice to make.
            next(iter(self.clients)).events.append(encode_events(self._feed, events))
            return
        for job_type, count in Counter(each.type for each in events if each.name in WAKING_EVENTS).items():
            if job_type:
                self.wake_consumers(frozenset([job_type]), count)
            else:
                self.wake_consumers(None, len(self._idle))
        for name in "cancelled", APPENDED:
            if events_by_id := {event.id: event for event in events if event.name == name}:
                self._send_to_lease_holders(events_by_id)

    def _send_to_lease_holders(self, events_by_id: dict[str, Event]) -> None:
        for client in self.clients:
            if ids := events_by_id.keys() & client.leases.get(self._feed.name, {}).keys():
                client.events.append(encode_events(self._feed, [events_by_id[each] for each in ids]))
