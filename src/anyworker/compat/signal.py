"""Waiting in a browser, where a real lock would stop the only thread that could release it."""

from anyworker.promise import blocking
from anyworker.promise.promise import Resolver


class Signal:
    """As much of a `threading.Event`, and of a lock, as the standard library's own waiting uses."""

    def __init__(self, is_set: bool = True) -> None:
        self._resolver: Resolver[None] = Resolver()
        if is_set:
            self.set()

    def set(self) -> None:
        self._resolver.fulfill(None)

    def clear(self) -> None:
        if self._resolver.promise.done():
            self._resolver = Resolver()

    def wait(self, timeout: float | None = None) -> bool:
        return blocking.wait(self._resolver.promise, timeout)

    def acquire(self, blocks: bool = True, timeout: float = -1) -> bool:
        if acquired := self.wait(0 if not blocks else None if timeout < 0 else timeout):
            self.clear()
        return acquired

    def release(self) -> None:
        self.set()
