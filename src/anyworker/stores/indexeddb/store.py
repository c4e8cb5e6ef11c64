"""`indexeddb://name`: the database of that name, shared by the origin's tabs and workers."""

from typing import Any

import js

from anyworker.stores import format1
from anyworker.stores.messages import to_json_value
from anyworker.stores.records import (
    EXPIRY_ERROR,
    MAX_ERROR_COUNT,
    MAX_HISTORY_LENGTH,
    MAX_LEASE_DOUBLINGS,
    NEVER,
    WORK_EVENTS,
    JobOptions,
)
from anyworker.stores.relay.store import RelayStore
from anyworker.stores.requests import MAX_HISTORY_PAGE_LENGTH, MAX_REPLY_BYTES, MAX_TIMER_COUNT, AddJobs
from anyworker.stores.store import PendingRequest

NO_PERSIST_OPTION = "?persist=false"  # Any other text is part of the database's name.

_CONSTANTS = {
    "defaultOptions": JobOptions._field_defaults,
    "expiryError": EXPIRY_ERROR,
    "maxErrorCount": MAX_ERROR_COUNT,
    "maxHistoryLength": MAX_HISTORY_LENGTH,
    "maxHistoryPageLength": MAX_HISTORY_PAGE_LENGTH,
    "maxLeaseDoublings": MAX_LEASE_DOUBLINGS,
    "maxReplyBytes": MAX_REPLY_BYTES,
    "maxTimerCount": MAX_TIMER_COUNT,
    "never": NEVER,
    "workEvents": list(WORK_EVENTS),
}


class IndexedDbStore(RelayStore):
    def __init__(self, url: str) -> None:
        name = url.removeprefix("indexeddb://").removesuffix(NO_PERSIST_OPTION)
        super().__init__(url, "stores/indexeddb/worker.mjs", {"name": name, "constants": _CONSTANTS})
        self._needs_persistence = not url.endswith(NO_PERSIST_OPTION)

    def _send(self, pending: PendingRequest) -> None:
        super()._send(pending)
        if self._needs_persistence and type(pending.request) is AddJobs:
            self._needs_persistence = False
            _request_persistence()

    def _answer_query(self, query: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """`migration.mjs` sends a batch of format 1 jobs."""
        return [_convert_job(values.pop("queue"), format1.Format1Job(**values)) for values in query]


def _request_persistence() -> None:
    """Nothing awaits the answer, since the browser may prompt the user."""
    storage = getattr(getattr(js, "navigator", None), "storage", None)  # Only in a secure context.
    if hasattr(storage, "persist"):  # Only in a page.
        js.navigator.storage.persist().add_done_callback(lambda answer: answer.exception())


def _convert_job(queue: str, job: format1.Format1Job) -> dict[str, Any]:
    if queue.endswith(format1.SCHEDULES_SUFFIX):
        schedule = format1.convert_schedule(job.meta)
        return {"queue": queue.removesuffix(format1.SCHEDULES_SUFFIX), "schedule": schedule}
    if queue.endswith(format1.RATES_SUFFIX):
        rate = None if job.state == "waiting" else job.type
        return {"queue": queue.removesuffix(format1.RATES_SUFFIX), "rate": rate}
    return {"queue": queue, "job": to_json_value(format1.convert_job(job))}
