"""Changes of a job's state, with their effects on its history, its ancestors and its descendants.

Effects on a parent wait in `QueueTransaction.child_changes` until `update_parents`, so that many children
share one update of it. That runs at the end of each request, and before a step that depends on the effects.
"""

from collections.abc import Sequence
from dataclasses import replace

from anyworker.stores.records import UNFINISHED_STATES, Event, HistoryEntry, State
from anyworker.stores.sqlite.history import append_entries, create_child_entry
from anyworker.stores.sqlite.schema import IS_CANCELLABLE_BRANCH
from anyworker.stores.sqlite.transaction import ChildChange, JobRow, QueueTransaction


def report_change(
    transaction: QueueTransaction, row: JobRow, permille_delta: int, entry: HistoryEntry | None = None
) -> None:
    if row.parent_id is not None and (permille_delta or entry):
        transaction.child_changes[row.parent_id].append(ChildChange(row.sequence, permille_delta, entry))


def update_parents(transaction: QueueTransaction) -> None:
    while transaction.child_changes:
        parent_id, changes = transaction.child_changes.popitem()
        if parent := transaction.find_row(parent_id):
            changes = [change for change in changes if change.sequence > parent.sequence]
            entries = [change.entry for change in changes if change.entry]
            if entries and parent.state != "completed":
                append_entries(transaction, parent, entries)
            add_child_progress(transaction, parent, 0, sum(change.permille_delta for change in changes))
            transaction.write_counters(parent)


def add_child_progress(transaction: QueueTransaction, row: JobRow, child_count: int, permille: int) -> None:
    """Changes `row`, which the caller then stores with `write_counters`."""
    previous_permille = row.permille
    row.child_count += child_count
    row.child_permille += permille
    if delta := row.permille - previous_permille:
        transaction.events.append(Event("progress", row.id, row.type))
        report_change(transaction, row, delta)


def finish_row(transaction: QueueTransaction, old: JobRow, new: JobRow, detail: str | None = None) -> None:
    """`new` has a finished state. `detail` is for the entry in its parent's history."""
    new.finished_at = transaction.now
    transaction.update_row(old, new, new.state)
    if new.state != "completed":
        _mark_history(transaction, new, HistoryEntry("stop", ""))
    if new.parent_id is not None:
        report_change(transaction, new, 1000 - old.permille, create_child_entry(new.id, new.state, detail))


def retry_row(transaction: QueueTransaction, old: JobRow) -> bool:
    if old.state not in ("failed", "cancelled"):
        return False
    state: State = "running" if old.token else "waiting"
    new = replace(old, state=state, attempts=0, expiry_count=0, finished_at=None)
    transaction.update_row(old, new, "retrying")
    _mark_history(transaction, new, HistoryEntry("retry", ""))
    report_change(transaction, new, new.permille - 1000)
    return True


def _mark_history(transaction: QueueTransaction, row: JobRow, entry: HistoryEntry) -> None:
    if row.history_length:
        append_entries(transaction, row, [entry])
        transaction.write_counters(row)


def cancel_row(transaction: QueueTransaction, row: JobRow) -> bool:
    if is_unfinished := row.state in UNFINISHED_STATES:
        finish_row(transaction, row, replace(row, state="cancelled", is_revoked=bool(row.token)))
    return is_unfinished


def cancel_descendants(transaction: QueueTransaction, root: JobRow) -> None:
    query = f"""SELECT sequence FROM job INDEXED BY job_parent
        WHERE queue = ? AND parent_id = ? AND sequence > ? AND {IS_CANCELLABLE_BRANCH} ORDER BY sequence"""
    parents = [root] if root.child_count else []
    while parents:
        parent = parents.pop()
        for key in transaction.execute(query, (transaction.queue, parent.id, parent.sequence)).fetchall():
            # Each row is read just before its update, as a sibling may have passed it a concurrency key.
            (child,) = transaction.select_rows("WHERE sequence = ?", key)
            cancel_row(transaction, child)
            if child.child_count:
                parents.append(child)


def remove_rows(transaction: QueueTransaction, rows: Sequence[JobRow]) -> None:
    transaction.delete_rows(rows)
    for row in rows:
        if row.parent_id is not None and row.state in UNFINISHED_STATES:
            report_change(transaction, row, 1000 - row.permille, create_child_entry(row.id, "cancelled"))
