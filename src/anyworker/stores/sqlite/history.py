"""A job's history, and the suspension that new entries end."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from anyworker.stores.records import APPENDED, RELEASED, Event, HistoryEntry
from anyworker.stores.requests import MAX_HISTORY_PAGE_LENGTH, MAX_REPLY_BYTES, HistoryPage
from anyworker.stores.sqlite.transaction import JobRow, QueueTransaction

SELECT_HISTORY = """SELECT kind, coalesce(CAST(text AS TEXT), '') FROM job_history
    WHERE sequence = ? AND entry_index >= ? ORDER BY entry_index"""
INSERT_HISTORY = "INSERT OR REPLACE INTO job_history VALUES (?, ?, ?, ?)"


def create_child_entry(job_id: str, state: str, detail: str | None = None) -> HistoryEntry:
    return HistoryEntry("child", f"{job_id} {state} {detail or ''}")


def _is_urgent(entry: HistoryEntry) -> bool:
    kind, text = entry
    return kind == "signal" or (kind == "child" and not text.startswith(" completed ", text.index(" ")))


def append_entries(transaction: QueueTransaction, row: JobRow, entries: Sequence[HistoryEntry]) -> None:
    """Changes the history's fields in `row`, which the caller then stores with `write_counters`."""
    values = []
    for entry in entries:
        values.append((row.sequence, row.history_length, *entry))
        row.history_length += 1
        row.step_count += entry.kind == "step"
        if _is_urgent(entry):
            row.urgent_length = row.history_length
    transaction.execute_many(INSERT_HISTORY, values)
    if row.state == "running":
        if any(entry.kind in ("child", "signal") for entry in entries):
            transaction.events.append(Event(APPENDED, row.id, row.type))
    elif row.state == "delayed" and row.should_wake:
        transaction.update_row(row, replace(row, state="waiting", due_at=transaction.now), RELEASED)


def clear_history(transaction: QueueTransaction, row: JobRow) -> None:
    if row.history_length:
        transaction.execute("DELETE FROM job_history WHERE sequence = ?", (row.sequence,))
        row.history_length = row.step_count = row.urgent_length = 0
        transaction.write_counters(row)


def read_page(transaction: QueueTransaction, row: JobRow, start: int) -> HistoryPage:
    entries: list[HistoryEntry] = []
    size = 0
    with closing(transaction.execute(SELECT_HISTORY, (row.sequence, start))) as cursor:
        for kind, text in cursor:
            entries.append(HistoryEntry(kind, text))
            if (size := size + len(text)) > MAX_REPLY_BYTES or len(entries) == MAX_HISTORY_PAGE_LENGTH:
                break
    return HistoryPage(entries, row.history_length)
