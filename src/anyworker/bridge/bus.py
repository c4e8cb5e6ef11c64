"""The handles of a `Bus` and its subscriptions."""

from collections.abc import Callable
from typing import Any

from anyworker.bridge.streams import Batch
from anyworker.bus.bus import Bus
from anyworker.bus.messages import Message, Messages
from anyworker.errors import AnyworkerError, Closed
from anyworker.promise.promise import Promise, add_consumer, get_rejection, mark_handled, read_outcome

MAX_BATCH_SIZE = 256


class BusHandle:
    def __init__(self, bus: Bus, register: Callable[[object], int]) -> None:
        self._bus = bus
        self._register = register
        self.publish, self.close = bus.publish, bus.close

    def subscribe(self, pattern: str) -> Promise[int]:
        messages = self._bus.subscribe(pattern)
        opened = messages.ready.then(lambda _: self._register(SubscriptionHandle(messages)))
        add_consumer(opened, lambda _: messages.close() if get_rejection(opened) else None)
        return opened


class SubscriptionHandle:
    """JavaScript reads it as a stream, so unread messages stay in the subscription's bounded buffer."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._next = self._request_message()
        self.close = messages.close

    async def read(self) -> Batch:
        values: list[dict[str, Any]] = []
        try:
            await self._next
            while self._next.done() and len(values) < MAX_BATCH_SIZE:
                message = read_outcome(self._next)
                values.append(
                    {"channel": message.channel, "data": message.data, "afterGap": message.after_gap}
                )
                self._next = self._request_message()
        except AnyworkerError as error:
            return Batch(values, None if isinstance(error, Closed) else error, is_last=True)
        return Batch(values, None, is_last=False)

    def _request_message(self) -> Promise[Message]:
        mark_handled(promise := self._messages.next())
        return promise
