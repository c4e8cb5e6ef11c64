"""One queue's rows within a transaction. Every change keeps the counters and key ownership consistent."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from anyworker.stores.codec import to_json
from anyworker.stores.records import (
    MAX_ERROR_COUNT,
    RELEASED,
    UNFINISHED_STATES,
    Event,
    HistoryEntry,
    Lease,
    State,
)

IN_ARRAY = "IN (SELECT value FROM json_each(?))"
_IN_KEY_QUEUE = "queue = ? AND concurrency_key = ? AND (finished_at IS NULL OR token IS NOT NULL)"


@dataclass(slots=True)
class JobRow:
    """The columns that decide a transition. Those from `history_length` on may change."""

    sequence: int
    id: str
    type: str
    max_attempts: int
    concurrency_key: str | None
    is_count_exempt: int
    parent_id: str | None
    # `write_counters` stores these.
    history_length: int
    step_count: int
    urgent_length: int
    child_count: int
    child_permille: int
    own_permille: int
    # `update_row` stores these.
    state: State
    attempts: int
    run_count: int
    expiry_count: int
    token: str | None
    lease_end: int | None
    is_revoked: int
    is_isolated: int
    is_blocked: int
    due_at: int | None
    finished_at: int | None
    read_length: int | None
    wake_length: int | None

    @property
    def needs_key(self) -> bool:
        return self.concurrency_key is not None and (self.state in UNFINISHED_STATES or bool(self.token))

    @property
    def permille(self) -> int:
        if self.state not in UNFINISHED_STATES:
            return 1000
        return self.child_permille // self.child_count if self.child_count else self.own_permille

    @property
    def should_wake(self) -> bool:
        if self.read_length is None:
            return False
        is_long_enough = self.wake_length is not None and self.history_length >= self.wake_length
        return is_long_enough or self.urgent_length > self.read_length

    def is_child_of(self, parent: "JobRow") -> bool:
        return self.parent_id == parent.id and self.sequence > parent.sequence


class ChildChange(NamedTuple):
    sequence: int  # Of the child.
    permille_delta: int
    entry: HistoryEntry | None


def _build_update(columns: Sequence[str]) -> str:
    return f"UPDATE job SET {', '.join(f'{name} = ?' for name in columns)} WHERE sequence = ?"


_COLUMNS = [field.name for field in fields(JobRow)]
_COUNTER_COLUMNS = _COLUMNS[_COLUMNS.index("history_length") : _COLUMNS.index("state")]
_STATE_COLUMNS = _COLUMNS[_COLUMNS.index("state") :]
# Arithmetic makes a number of whatever a damaged row holds.
_NUMBERS = (
    "max_attempts",
    "attempts",
    "run_count",
    "expiry_count",
    "read_length",
    "wake_length",
    *_COUNTER_COLUMNS,
)
_SELECT = f"SELECT {', '.join(f'{name} + 0' if name in _NUMBERS else name for name in _COLUMNS)} FROM job"
_UPDATE = _build_update(_STATE_COLUMNS)
_get_update_parameters = attrgetter(*_STATE_COLUMNS, "sequence")
_UPDATE_COUNTERS = _build_update(_COUNTER_COLUMNS)
_get_counter_parameters = attrgetter(*_COUNTER_COLUMNS, "sequence")


class QueueTransaction:
    def __init__(self, connection: sqlite3.Connection, queue: str, now: int) -> None:
        self.execute = connection.execute
        self.execute_many = connection.executemany
        self.queue = queue
        self.now = now
        self.events: list[Event] = []
        self.child_changes: defaultdict[str, list[ChildChange]] = defaultdict(list)  # By parent id.
        self._deltas: dict[str, int] = {}  # For the columns of queue_status.

    def add_to_status(self, column: str, delta: int) -> None:
        self._deltas[column] = self._deltas.get(column, 0) + delta

    def write_status(self) -> None:
        if deltas := {column: delta for column, delta in self._deltas.items() if delta}:
            self.execute(_get_status_upsert(*deltas), (self.queue, *deltas.values()))
            self._deltas = {}

    def execute_for(self, statement: str, parameters: Sequence[Any], keys: Sequence[Any]) -> sqlite3.Cursor:
        """Completes a `statement` that ends in a column name, so that it matches `keys`.

        A single key is compared directly, which takes half the time.
        """
        if len(keys) == 1:
            return self.execute(statement + " = ?", (*parameters, keys[0]))
        return self.execute(f"{statement} {IN_ARRAY}", (*parameters, to_json(keys)))

    def select_rows(self, condition: str, parameters: Sequence[Any]) -> list[JobRow]:
        return [JobRow(*row) for row in self.execute(f"{_SELECT} {condition}", parameters)]

    def find_row(self, job_id: str) -> JobRow | None:
        rows = self.select_rows("WHERE queue = ? AND id = ?", (self.queue, job_id))
        return rows[0] if rows else None

    def find_leased_row(self, lease: Lease) -> JobRow | None:
        """Returns None unless the lease is valid."""
        row = self.find_row(lease.id)
        return row if row and row.token == lease.token and not row.is_revoked else None

    def write_counters(self, row: JobRow) -> None:
        self.execute(_UPDATE_COUNTERS, _get_counter_parameters(row))

    def update_row(self, old: JobRow, new: JobRow, event: str | None) -> None:
        if new.needs_key and not old.needs_key:
            new.is_blocked = self.has_owner(new.concurrency_key)
        self.execute(_UPDATE, _get_update_parameters(new))
        self._count_row(old, -1)
        self._count_row(new, 1)
        if event:
            self.events.append(Event(event, new.id, new.type))
        if old.needs_key and not new.needs_key:
            self.assign_owner(old.concurrency_key)

    def delete_rows(self, rows: Sequence[JobRow], assigns_owners: bool = True) -> None:
        self.execute_many("DELETE FROM job WHERE sequence = ?", [(row.sequence,) for row in rows])
        for row in rows:
            self._count_row(row, -1)
        if assigns_owners:
            for key in {row.concurrency_key: None for row in rows if row.needs_key}:
                self.assign_owner(key)

    def _count_row(self, row: JobRow, delta: int) -> None:
        if row.state in UNFINISHED_STATES or row.state == "failed":
            self.add_to_status(row.state, delta)
        elif row.state in ("completed", "cancelled"):  # A damaged row may have any state.
            self.add_to_status(row.state, delta)
            if row.is_count_exempt or row.token:
                self.add_to_status(f"{row.state}_exempt", delta)

    def has_owner(self, key: str | None) -> bool:
        query = f"SELECT 1 FROM job INDEXED BY job_key WHERE {_IN_KEY_QUEUE} AND is_blocked = 0 LIMIT 1"
        return self.execute(query, (self.queue, key)).fetchone() is not None

    def assign_owner(self, key: str | None) -> None:
        query = f"""SELECT sequence, id, type, is_blocked FROM job INDEXED BY job_key WHERE {_IN_KEY_QUEUE}
            ORDER BY is_blocked, sequence LIMIT 1"""
        for sequence, job_id, job_type, is_blocked in self.execute(query, (self.queue, key)).fetchall():
            if is_blocked:
                self.execute("UPDATE job SET is_blocked = 0 WHERE sequence = ?", (sequence,))
                self.events.append(Event(RELEASED, job_id, job_type))

    def append_error(self, sequence: int, text: str) -> None:
        self.execute("INSERT INTO job_error VALUES (NULL, ?, ?)", (sequence, text))
        self.execute("UPDATE job SET has_errors = 1 WHERE sequence = ? AND NOT has_errors", (sequence,))
        self.execute(
            """DELETE FROM job_error WHERE number IN
            (SELECT number FROM job_error WHERE sequence = ? ORDER BY number DESC LIMIT -1 OFFSET ?)""",
            (sequence, MAX_ERROR_COUNT),
        )

    def list_types(self, state: str, subset: int) -> list[str]:
        """With one index lookup for each type."""
        query = """SELECT type FROM job INDEXED BY job_order
            WHERE queue = ? AND state = ? AND state != 'running' AND subset = ? AND type > ?
            ORDER BY type LIMIT 1"""
        types = [""]
        while row := self.execute(query, (self.queue, state, subset, types[-1])).fetchone():
            if row[0] == types[-1]:  # A damaged type that is not UTF-8 sorts after its own decoding.
                break
            types += row
        return types[1:]


@lru_cache(256)
def _get_status_upsert(*columns: str) -> str:
    assignments = ", ".join(f"{name} = {name} + excluded.{name}" for name in columns)
    return f"""INSERT INTO queue_status (queue, {", ".join(columns)}) VALUES (?{", ?" * len(columns)})
        ON CONFLICT (queue) DO UPDATE SET {assignments}"""
