"""Progress reports, and their delivery to one callback."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from anyworker.promise.dispatch import get_current_dispatcher


class Progress(NamedTuple):
    done: float
    total: float | None = None
    message: str = ""


class ProgressObserver:
    """Delivers reports to `callback`. Undelivered reports are coalesced into the latest."""

    def __init__(self, key: Hashable, callback: Callable[[Progress], object]) -> None:
        self.dispatcher = get_current_dispatcher()
        self._key = key
        self._callback = callback
        self._latest: dict[None, Progress] = {}  # Set and popped atomically, so it needs no lock.
        self._posted = False

    def __call__(self, report: Progress) -> None:
        self._latest[None] = report
        if not self._posted:
            self._posted = True
            self.dispatcher.post(self._key, self._deliver)

    def _deliver(self) -> None:
        self._posted = False
        if report := self._latest.pop(None, None):
            self._callback(report)
