"""Waiting for promises without becoming their consumer."""

from collections.abc import Iterable
from typing import Any

from anyworker.promise.promise import Promise, Resolver, add_listener


def wait_for_all(promises: Iterable[Promise[Any]], resolver: Resolver[None] | None = None) -> Promise[None]:
    """Fulfills `resolver`, by default a new one, once all `promises` are settled.

    It marks no rejection as handled, and cancelling it cancels none of `promises`.
    """
    barrier: Resolver[None] = Resolver() if resolver is None else resolver
    pending = set(promises)

    def remove_settled(promise: Promise[Any]) -> None:
        pending.discard(promise)
        if not pending:
            barrier.fulfill(None)

    if not pending:
        barrier.fulfill(None)
    for promise in list(pending):
        add_listener(promise, remove_settled)
    return barrier.promise
