"""Executes requests in SQLite, for files and for memory. The caller holds the transaction."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice, takewhile
from typing import Any

from anyworker.stores.codec import to_json
from anyworker.stores.records import (
    MAX_HISTORY_LENGTH,
    RELEASED,
    STATES,
    UNFINISHED_STATES,
    Event,
    HistoryEntry,
    JobOptions,
    Position,
    State,
)
from anyworker.stores.requests import (
    AddJobs,
    AddResult,
    CancelJob,
    CountJobs,
    GetJobs,
    HistoryPage,
    ListJobs,
    ListQueues,
    PruneJobs,
    PurgeJobs,
    QueueStatus,
    RemoveJob,
    RenewLeases,
    Request,
    RetryJob,
    SendSignal,
    SetPaused,
    SettleAndClaim,
    SignalStatus,
    SwapMetadata,
    SyncHistory,
    UpdateJob,
)
from anyworker.stores.sqlite import claims, history, queries, transitions
from anyworker.stores.sqlite.schema import MAX_INLINE_DATA_BYTES, Subset
from anyworker.stores.sqlite.transaction import IN_ARRAY, JobRow, QueueTransaction


def read_clock(offset_ms: int) -> int:
    return time.time_ns() // 1_000_000 + offset_ms


def execute_requests(
    connection: sqlite3.Connection, requests: Sequence[Request[Any]], clock_offset_ms: int = 0
) -> tuple[list[Any], dict[str, list[Event]]]:
    """Returns the result of each request, and the events by queue."""
    now = read_clock(clock_offset_ms)
    transactions: dict[str, QueueTransaction] = {}
    results = []
    for request in requests:
        if (transaction := transactions.get(request.queue)) is None:
            transaction = transactions[request.queue] = QueueTransaction(connection, request.queue, now)
        if type(request) is ListQueues:
            for each in transactions.values():
                each.write_status()
        results.append(_HANDLERS[type(request)](transaction, request))
        transitions.update_parents(transaction)
    events_by_queue = {}
    for queue, transaction in transactions.items():
        transaction.write_status()
        if transaction.events:
            events_by_queue[queue] = transaction.events
    return results, events_by_queue


def is_read_only(request: Request[Any]) -> bool:
    if type(request) is SyncHistory:
        return request.step is None
    return type(request) in (GetJobs, ListJobs, ListQueues)


@lru_cache(256)
def _prepare_insert(options: JobOptions, parent_id: str | None) -> tuple[str, tuple[Any, ...]]:
    """Returns the statement and its last parameters. It omits NULLs, which sqlite3 is slow to bind."""
    values = options._asdict() | {"state": "delayed" if options.delay_ms else "waiting", "delay_ms": None}
    values["parent_id"] = parent_id
    values = {name: value for name, value in values.items() if value is not None and value is not False}
    columns = ("id", "data", "is_blocked", "queue", "created_at", "due_at", *values)
    statement = f"INSERT OR IGNORE INTO job ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
    return statement, tuple(values.values())


def add_jobs(transaction: QueueTransaction, request: AddJobs) -> AddResult:
    return AddResult(transaction.now, list(_insert_jobs(transaction, request)))


def _insert_jobs(
    transaction: QueueTransaction, request: AddJobs, parent: JobRow | None = None
) -> Iterator[str]:
    """Yields each id that is not added, before it goes on to the next. No child of `parent` is replaced."""
    options, execute, now = request.options, transaction.execute, transaction.now
    key = options.concurrency_key
    insert, option_values = _prepare_insert(options, parent and parent.id)
    shared_values = (transaction.queue, now, now + options.delay_ms, *option_values)
    added_count = len(request.data_by_id)
    for job_id, data in request.data_by_id.items():
        inline_data = data if len(data) <= MAX_INLINE_DATA_BYTES else None
        is_blocked = 0 if key is None else int(transaction.has_owner(key))
        cursor = execute(insert, (job_id, inline_data, is_blocked, *shared_values))
        replaced = None
        if not cursor.rowcount:
            replaced = transaction.find_row(job_id) if request.may_replace else None
            if (
                replaced is None
                or replaced.state not in ("failed", "cancelled")
                or (parent and replaced.is_child_of(parent))
            ):
                added_count -= 1
                yield job_id
                continue
            transaction.delete_rows([replaced], assigns_owners=False)
            is_blocked = 0 if key is None else int(transaction.has_owner(key))
            cursor = execute(insert, (job_id, inline_data, is_blocked, *shared_values))
        if inline_data is None:
            execute("INSERT OR REPLACE INTO job_data VALUES (?, ?)", (cursor.lastrowid, data))
        transaction.events.append(Event("created", job_id, options.type))
        if replaced and replaced.token:
            _transfer_lease(transaction, replaced)
    transaction.add_to_status("delayed" if options.delay_ms else "waiting", added_count)


def _transfer_lease(transaction: QueueTransaction, replaced: JobRow) -> None:
    added = transaction.find_row(replaced.id)
    assert added
    leased = replace(added, state="running", token=replaced.token, lease_end=replaced.lease_end, is_revoked=1)
    transaction.update_row(added, leased, None)
    transaction.assign_owner(replaced.concurrency_key)


def sync_history(transaction: QueueTransaction, request: SyncHistory) -> HistoryPage | None:
    if not (row := transaction.find_leased_row(request.lease)):
        return None
    if request.step is not None and request.step_count == row.step_count:
        entries = [HistoryEntry("step", request.step)]
        for options, data_by_id in request.children:
            entries += _add_children(transaction, row, AddJobs(transaction.queue, options, data_by_id, True))
        history.append_entries(transaction, row, entries)
        transaction.write_counters(row)
        if row.expiry_count or row.is_isolated:
            statement = "UPDATE job SET expiry_count = 0, is_isolated = 0 WHERE sequence = ?"
            transaction.execute(statement, (row.sequence,))
    return history.read_page(transaction, row, request.start)


def _add_children(transaction: QueueTransaction, parent: JobRow, request: AddJobs) -> list[HistoryEntry]:
    """Returns the entries for the ids that other jobs have."""
    entries = []
    added_count = len(request.data_by_id)
    for job_id in _insert_jobs(transaction, request, parent):
        added_count -= 1
        existing = transaction.find_row(job_id)
        assert existing
        if existing.is_child_of(parent):
            transitions.retry_row(transaction, existing)
        elif existing.state == "completed":
            (record,) = queries.read_records(transaction, [existing.sequence], ["result"])
            entries.append(history.create_child_entry(job_id, "completed", record.result))
        else:
            entries.append(history.create_child_entry(job_id, "taken"))
    transitions.add_child_progress(transaction, parent, added_count, 0)
    return entries


def send_signal(transaction: QueueTransaction, request: SendSignal) -> SignalStatus:
    if not (row := transaction.find_row(request.id)):
        return "missing"
    if row.state not in UNFINISHED_STATES:
        return "finished"
    if row.history_length >= MAX_HISTORY_LENGTH:
        return "full"
    history.append_entries(transaction, row, [HistoryEntry("signal", request.text)])
    transaction.write_counters(row)
    return "sent"


def cancel_job(transaction: QueueTransaction, request: CancelJob) -> bool:
    row = transaction.find_row(request.id)
    if row is None or not transitions.cancel_row(transaction, row):
        return False
    transitions.cancel_descendants(transaction, row)
    return True


def retry_job(transaction: QueueTransaction, request: RetryJob) -> bool:
    row = transaction.find_row(request.id)
    return row is not None and transitions.retry_row(transaction, row)


def remove_job(transaction: QueueTransaction, request: RemoveJob) -> bool:
    if row := transaction.find_row(request.id):
        transaction.events.append(Event("cancelled", row.id, row.type))
        transitions.remove_rows(transaction, [row])
        transitions.cancel_descendants(transaction, row)
    return row is not None


def purge_jobs(transaction: QueueTransaction, request: PurgeJobs) -> int:
    if request.state == "running":
        condition = "INDEXED BY job_lease WHERE lease_end IS NOT NULL"
    else:
        condition = "INDEXED BY job_order WHERE state != 'running'"
    rows = transaction.select_rows(
        f"{condition} AND queue = ? AND state = ? LIMIT ?", (transaction.queue, request.state, request.limit)
    )
    transitions.remove_rows(transaction, rows)
    return len(rows)


def prune_jobs(transaction: QueueTransaction, request: PruneJobs) -> int:
    queue, now = transaction.queue, transaction.now
    transaction.execute("DELETE FROM rate_window WHERE queue = ? AND expires_at <= ?", (queue, now))
    rows = transaction.select_rows(
        """INDEXED BY job_retention WHERE queue = ? AND finished_at + keep_ms <= ? AND keep_ms IS NOT NULL
        AND finished_at IS NOT NULL AND state != 'failed' AND token IS NULL LIMIT ?""",
        (queue, now, request.limit),
    )
    transaction.delete_rows(rows)
    remaining_count = request.limit - len(rows)
    states: tuple[State, ...] = ("completed", "cancelled")
    if request.keep_ms is not None:
        latest_time = now - request.keep_ms
        for state in states:
            positions = queries.scan_positions(transaction, state, [Subset.DEFAULT])
            expired = takewhile(lambda position: position.rank <= latest_time, positions)
            remaining_count -= _delete_at(transaction, list(islice(expired, remaining_count)))
    if request.keep_count is not None:
        for state in states:
            transaction.write_status()
            query = f"SELECT total({state} - {state}_exempt) FROM queue_status WHERE queue = ?"
            (job_count,) = transaction.execute(query, (queue,)).fetchone()
            surplus_count = max(0, min(remaining_count, int(job_count) - request.keep_count))
            positions = queries.scan_positions(transaction, state, [Subset.DEFAULT, Subset.OWN_KEEP])
            remaining_count -= _delete_at(transaction, list(islice(positions, surplus_count)))
    return request.limit - remaining_count


def _delete_at(transaction: QueueTransaction, positions: list[Position]) -> int:
    sequences = to_json([position.sequence for position in positions])
    transaction.delete_rows(transaction.select_rows(f"WHERE sequence {IN_ARRAY}", (sequences,)))
    return len(positions)


def count_jobs(transaction: QueueTransaction, request: CountJobs) -> QueueStatus:
    claims.end_delays(transaction)
    transaction.write_status()
    query = f"SELECT is_paused, {', '.join(STATES)} FROM queue_status WHERE queue = ?"
    is_paused, *counts = transaction.execute(query, (transaction.queue,)).fetchone() or [0] * (
        len(STATES) + 1
    )
    return QueueStatus(dict(zip(STATES, counts, strict=True)), bool(is_paused))


def set_paused(transaction: QueueTransaction, request: SetPaused) -> None:
    transaction.execute(
        """INSERT INTO queue_status (queue, is_paused) VALUES (?, ?)
        ON CONFLICT (queue) DO UPDATE SET is_paused = excluded.is_paused""",
        (transaction.queue, request.is_paused),
    )
    transaction.events.append(Event(RELEASED))


def list_queues(transaction: QueueTransaction, request: ListQueues) -> list[str]:
    return [queue for (queue,) in transaction.execute("SELECT queue FROM queue_status")]


def swap_metadata(transaction: QueueTransaction, request: SwapMetadata) -> str | None:
    key = (transaction.queue, request.kind, request.name)
    condition = "WHERE queue = ? AND kind = ? AND name = ?"
    value: str | None = next(
        chain(*transaction.execute(f"SELECT value FROM metadata {condition}", key)), None
    )
    if value != request.expected or value == request.value:
        return value
    if request.value is None:
        transaction.execute(f"DELETE FROM metadata {condition}", key)
    else:
        transaction.execute("INSERT OR REPLACE INTO metadata VALUES (?, ?, ?, ?)", (*key, request.value))
    return request.value


_HANDLERS: dict[type, Callable[[QueueTransaction, Any], Any]] = {
    AddJobs: add_jobs,
    CancelJob: cancel_job,
    CountJobs: count_jobs,
    GetJobs: queries.get_jobs,
    ListJobs: queries.list_jobs,
    ListQueues: list_queues,
    PruneJobs: prune_jobs,
    PurgeJobs: purge_jobs,
    RemoveJob: remove_job,
    RenewLeases: claims.renew_leases,
    RetryJob: retry_job,
    SendSignal: send_signal,
    SetPaused: set_paused,
    SettleAndClaim: claims.settle_and_claim,
    SwapMetadata: swap_metadata,
    SyncHistory: sync_history,
    UpdateJob: claims.update_job,
}
