"""Reading job records, within the size limit of a reply."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from heapq import merge
from itertools import chain, islice
from typing import Any

from anyworker.stores.codec import to_json
from anyworker.stores.records import HistoryEntry, JobRecord, Part, Position, State
from anyworker.stores.requests import MAX_REPLY_BYTES, GetJobs, JobPage, ListJobs
from anyworker.stores.sqlite.history import SELECT_HISTORY
from anyworker.stores.sqlite.schema import Subset
from anyworker.stores.sqlite.transaction import IN_ARRAY, QueueTransaction

# The fields of JobRecord up to `data`, and then has_errors.
RECORD_COLUMNS = """id, type, {state}, priority + 0, sequence, attempts + {runs}, max_attempts + 0,
    run_count + {runs}, expiry_count + 0, timeout_ms + 0, concurrency_key, headers, parent_id, created_at + 0,
    due_at + 0, {started_at}, finished_at + 0, {is_leased}, progress,
    history_length + 0, child_count + 0, child_permille + 0, data, has_errors"""
_STORED_COLUMNS = RECORD_COLUMNS.format(
    state="state", runs=0, started_at="started_at + 0", is_leased="token IS NOT NULL"
)
IN_GROUP = """INDEXED BY job_order
    WHERE queue = ? AND state = ? AND state != 'running' AND subset = ? AND type = ?"""
_SUBSETS: dict[str, Sequence[Subset]] = {
    "waiting": (Subset.DEFAULT, Subset.BLOCKED),
    "completed": (Subset.DEFAULT, Subset.OWN_KEEP, Subset.COUNT_EXEMPT),
    "cancelled": (Subset.DEFAULT, Subset.OWN_KEEP, Subset.COUNT_EXEMPT, Subset.LEASED),
}
_FIRST_PAGE_SIZE = 8
_create_tuple = tuple.__new__


def build_records(
    transaction: QueueTransaction, rows: Iterable[Sequence[Any]], parts: Collection[Part]
) -> list[JobRecord]:
    """`rows` have RECORD_COLUMNS. It stops once the reply is full."""
    records = []
    size = 0
    needs_data, needs_result = "data" in parts, "result" in parts
    needs_history = "history" in parts
    for *values, is_leased, progress, length, child_count, permille, data, has_errors in rows:
        tail = (progress, length, child_count, permille, data if needs_data else None, None, (), ())
        record = _create_tuple(JobRecord, (*values, is_leased == 1, *tail))
        if has_errors or needs_result or needs_history or (needs_data and type(data) is not str):
            record = _add_parts(transaction, record, parts, has_errors)
            size += len(record.result or "") + sum(map(len, record.errors))
            size += sum(len(entry.text) for entry in record.history)
        records.append(record)
        if (size := size + len(record.data or "")) > MAX_REPLY_BYTES:
            break
    return records


def _add_parts(
    transaction: QueueTransaction, record: JobRecord, parts: Collection[Part], has_errors: int
) -> JobRecord:
    def read_text(table: str) -> str | None:
        query = f"SELECT CAST(text AS TEXT) FROM {table} WHERE sequence = ?"
        return next(chain(*transaction.execute(query, (record.sequence,))), None)

    changes: dict[str, Any] = {}
    if "data" in parts and type(record.data) is not str:
        changes["data"] = read_text("job_data")
    if "result" in parts and record.state == "completed":
        changes["result"] = read_text("job_result")
    if has_errors and "errors" in parts:
        query = "SELECT coalesce(CAST(text AS TEXT), '') FROM job_error WHERE sequence = ? ORDER BY number"
        changes["errors"] = [text for (text,) in transaction.execute(query, (record.sequence,))] or ()
    if record.history_length and "history" in parts:
        rows = transaction.execute(SELECT_HISTORY, (record.sequence, 0))
        changes["history"] = [HistoryEntry(*row) for row in rows] or ()
    return record._replace(**changes) if changes else record


def read_records(
    transaction: QueueTransaction, sequences: Sequence[int], parts: Collection[Part]
) -> list[JobRecord]:
    query = f"SELECT {_STORED_COLUMNS} FROM job WHERE sequence = ?"
    rows = (transaction.execute(query, (sequence,)).fetchone() for sequence in sequences)
    return build_records(transaction, rows, parts)


def get_jobs(transaction: QueueTransaction, request: GetJobs) -> list[JobRecord | None]:
    query = f"SELECT id, sequence FROM job WHERE queue = ? AND id {IN_ARRAY}"
    sequences = dict(transaction.execute(query, (transaction.queue, to_json(request.ids))))
    found = [sequences[job_id] for job_id in request.ids if job_id in sequences]
    records = read_records(transaction, found, request.parts)
    jobs: list[JobRecord | None] = []
    remaining = records[::-1]
    for job_id in request.ids:
        if not remaining and len(records) < len(found):
            break
        jobs.append(remaining.pop() if job_id in sequences else None)
    return jobs


def list_jobs(transaction: QueueTransaction, request: ListJobs) -> JobPage:
    if request.state == "running":
        positions = _list_running(transaction, request)
    else:
        subsets = _SUBSETS.get(request.state, (Subset.DEFAULT,))
        positions = scan_positions(
            transaction, request.state, subsets, request.type, request.after, request.is_descending
        )
    sequences = [position.sequence for position in islice(positions, request.limit)]
    jobs = read_records(transaction, sequences, request.parts)
    return JobPage(jobs, is_truncated=len(jobs) < len(sequences))


def _list_running(transaction: QueueTransaction, request: ListJobs) -> Iterator[Position]:
    query = """SELECT rank, sequence FROM job INDEXED BY job_lease
        WHERE queue = ? AND lease_end IS NOT NULL AND state = 'running' AND type = coalesce(?, type)"""
    rows = transaction.execute(query, (transaction.queue, request.type))
    for position in sorted(map(Position._make, rows), reverse=request.is_descending):
        if not (after := request.after) or (position < after if request.is_descending else position > after):
            yield position


def scan_positions(
    transaction: QueueTransaction,
    state: State,
    subsets: Iterable[int],
    job_type: str | None = None,
    after: Position | None = None,
    is_descending: bool = False,
) -> Iterator[Position]:
    """Merges the index ranges of each subset and type, reading them lazily."""
    ranges = [
        scan_group(transaction, (transaction.queue, state, subset, each_type), after, is_descending)
        for subset in subsets
        for each_type in ([job_type] if job_type else transaction.list_types(state, subset))
    ]
    return merge(*ranges, reverse=is_descending)


def scan_group(
    transaction: QueueTransaction,
    group: tuple[str, str, int, str],
    after: Position | None = None,
    is_descending: bool = False,
) -> Iterator[Position]:
    """`group` has the parameters of IN_GROUP.

    There are two queries, since one that compares (rank, sequence) scans all jobs of an equal rank.
    """
    operator, direction, start = ("<", "DESC", 2**62) if is_descending else (">", "ASC", -1)
    select = f"SELECT rank, sequence FROM job {IN_GROUP}"
    same_rank = f"{select} AND rank = ? AND sequence {operator} ? ORDER BY sequence {direction} LIMIT ?"
    next_ranks = f"{select} AND rank {operator} ? ORDER BY rank {direction}, sequence {direction} LIMIT ?"
    page_size = _FIRST_PAGE_SIZE
    while True:
        rows = transaction.execute(same_rank, (*group, *after, page_size)).fetchall() if after else []
        if len(rows) < page_size:
            rank = after.rank if after else start
            rows += transaction.execute(next_ranks, (*group, rank, page_size - len(rows)))
        page = [Position._make(row) for row in rows]
        yield from (position for position in page if type(position.rank) is int)  # Else it is damaged.
        if len(page) < page_size:
            return
        after, page_size = page[-1], page_size * 4
