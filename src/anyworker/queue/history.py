"""Reads and extends the history of a job, under its lease."""

import asyncio
from collections.abc import Sequence

from anyworker.errors import Fail, StoreUnavailable, WorkflowError
from anyworker.queue.attempt import Attempt
from anyworker.queue.steps import StepRecord, encode_record
from anyworker.stores.records import MAX_HISTORY_LENGTH, HistoryEntry
from anyworker.stores.requests import Children, HistoryPage, SyncHistory

MAX_HISTORY_BYTES = 512 * 2**20
RETRY_SECONDS = 0.5


class History:
    """A position in one job's history. It stays valid from one attempt to the next."""

    def __init__(self) -> None:
        self.length = self.size = 0  # Of what has been read.
        self._step_count = 0

    async def read(self, attempt: Attempt) -> list[HistoryEntry]:
        """The entries that have not been read yet."""
        return await self._sync(attempt, None, ())

    async def append(
        self, attempt: Attempt, record: StepRecord, children: Sequence[Children] = ()
    ) -> list[HistoryEntry]:
        """Commits `record` with `children`, and then reads."""
        if self.length >= MAX_HISTORY_LENGTH:
            raise _create_limit_error(f"{MAX_HISTORY_LENGTH:,} entries")
        return await self._sync(attempt, encode_record(record), children)

    async def _sync(
        self, attempt: Attempt, step: str | None, children: Sequence[Children]
    ) -> list[HistoryEntry]:
        entries: list[HistoryEntry] = []
        end = None
        while end is None or self.length < end:
            name = attempt.client.encoded_name
            request = SyncHistory(name, attempt.lease, self.length, step, self._step_count, children)
            page = await _submit_until_answered(attempt, request)
            if end is None:
                end, step, children = page.length, None, ()
            if not page.entries and self.length < end:
                raise Fail(f"Its history is damaged: entry {self.length} of {end} is missing")
            for entry in page.entries:
                self._step_count += entry.kind == "step"
                self.size += len(entry.text)
            if self.size > MAX_HISTORY_BYTES:
                raise _create_limit_error(f"{MAX_HISTORY_BYTES:,} bytes")
            entries += page.entries
            self.length += len(page.entries)
        attempt.history_length = self.length
        return entries


async def _submit_until_answered(attempt: Attempt, request: SyncHistory) -> HistoryPage:
    """Waits out an outage: a later step must not be recorded without this one."""
    while True:
        try:
            page = await attempt.client.store.submit(request)
        except StoreUnavailable:
            await asyncio.sleep(RETRY_SECONDS)
        else:
            if page is not None:
                return page
            attempt.is_revoked = True
            raise Fail("The job has been cancelled, or has lost its lease")


def _create_limit_error(limit: str) -> WorkflowError:
    return WorkflowError(
        f"Its history has reached the limit of {limit}. Divide the work among child workflows, or end by "
        "enqueuing the next run."
    )
