"""What a manager's connections share."""

import asyncio
import os

from anyworker.bus.bus import Bus
from anyworker.errors import StoreError
from anyworker.queue.queue import JobQueue
from anyworker.server.access import Keeper
from anyworker.server.client import Client
from anyworker.server.counters import EventCounters
from anyworker.server.subscriptions import Subscriptions
from anyworker.server.time_slices import TimeSlicer
from anyworker.stores.requests import GetJobs
from anyworker.stores.urls import SETTING, open_store


class Manager:
    def __init__(self, store: str | None, token: str) -> None:
        self.keeper = Keeper(token)
        self.store = open_store(store)
        if self.store.is_remote:
            raise ValueError(f"A manager's store cannot be another manager, as {self.store.label} is")
        self.clients: dict[Client, None] = {}  # Oldest first.
        self.slicer = TimeSlicer()
        self.subscriptions = Subscriptions(self.store, self.slicer)
        self.counters = EventCounters(self.store)
        # The label has a file's absolute path, but not a server's password.
        is_file = self.store.label.startswith("sqlite")
        self._url = self.store.label if is_file else store or os.environ[SETTING]
        self.bus = Bus(self._url)
        self._health_check: asyncio.Task[bool] | None = None

    def open_queue(self, name: str) -> JobQueue:
        """It shares the manager's store, and needs no closing."""
        return JobQueue(name, self._url)

    def check_health(self) -> asyncio.Task[bool]:
        """Whether the store replies. Callers share a request, so none accumulate while the store hangs."""
        if self._health_check is None or self._health_check.done():
            self._health_check = asyncio.create_task(self._ping_store())
        return self._health_check

    async def _ping_store(self) -> bool:
        try:
            await self.store.submit(GetJobs("health", ["health"]))
        except StoreError:
            return False
        return True
