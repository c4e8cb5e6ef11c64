"""Migrates a file from format 1, in short transactions that any process can continue.

The first transaction renames the old tables. Each later one converts some rows and deletes them, so the rows
that remain are the only record of progress.
"""

import sqlite3
from contextlib import closing
from operator import attrgetter
from urllib.parse import quote

from anyworker.stores.format1 import RATES_SUFFIX, SCHEDULES_SUFFIX, Format1Job, convert_job, convert_schedule
from anyworker.stores.records import FORMAT, MAX_DURATION_MS, MAX_PRIORITY, STATES, JobRecord
from anyworker.stores.sqlite.history import INSERT_HISTORY
from anyworker.stores.sqlite.schema import SCHEMA

MAX_BATCH_SIZE = 2000
MAX_BATCH_BYTES = 4 * 2**20
JOB_BYTES = 2**12  # What a job that Python converts adds to the size of its batch, besides its `meta`.

START_STATEMENTS = [
    *(f"DROP TRIGGER {name}" for name in ("added", "moved", "removed")),
    "ALTER TABLE jobs RENAME TO format1_jobs",
    "ALTER TABLE events RENAME TO format1_events",
    # Data keeps its encoding, so it is not copied.
    "ALTER TABLE payloads RENAME TO job_data",
    "ALTER TABLE job_data RENAME COLUMN seq TO sequence",
    "ALTER TABLE job_data RENAME COLUMN data TO text",
    *(statement.replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS") for statement in SCHEMA),
    "INSERT OR IGNORE INTO queue_status (queue, is_paused) SELECT CAST(queue AS TEXT), 1 FROM paused",
    "DROP TABLE paused",
    "DROP TABLE counts",
    # Each statement of a format 1 process that is still connected fails, with this text in its error.
    # ALTER TABLE ... RENAME fails too, so a later migration must first drop these views.
    *(
        f'CREATE VIEW {name} AS SELECT * FROM "{name}, as the file has format {FORMAT}. Upgrade anyworker."'
        for name in ("jobs", "counts", "paused", "events")
    ),
]

_COPIED_FIELDS = (
    "sequence",
    "id",
    "type",
    "state",
    "priority",
    "attempts",
    "max_attempts",
    "run_count",
    "due_at",
    "finished_at",
    "timeout_ms",
    "progress",
    "history_length",
)
_get_copied_fields = attrgetter(*_COPIED_FIELDS)
_INSERT_JOB = f"""INSERT OR IGNORE INTO job
    (queue, token, lease_end, has_errors, step_count, {", ".join(_COPIED_FIELDS)})
    VALUES (?, ?, ?, ?, ?{", ?" * len(_COPIED_FIELDS)})"""
# The casts give each column of a damaged row its proper type.
_OLD_ROWS = f"""(SELECT CAST(queue AS TEXT) AS queue, CAST(id AS TEXT) AS id, CAST(type AS TEXT) AS type,
    CAST(state AS TEXT) AS state,
    max({-MAX_PRIORITY}, min({MAX_PRIORITY}, CAST(priority AS INTEGER))) AS priority, seq,
    CAST(due AS INTEGER) AS due, CAST(attempts AS INTEGER) AS attempts,
    coalesce(CAST(meta AS TEXT), '') AS meta FROM format1_jobs WHERE seq <= ?)"""
# Most jobs have nothing in `meta` but a limit and perhaps a small result. SQL converts those, which is
# several times quicker than `convert_job`.
_IS_PLAIN = r"""CASE
    WHEN state NOT IN ('waiting', 'delayed', 'completed') OR id || type GLOB '*[^ -~]*' THEN 0
    WHEN meta GLOB '{"format":1,"limit":[1-9]}' THEN 1
    WHEN meta GLOB '{"format":1,"limit":[1-9],"value":"*"}' AND length(meta) < 1024 AND json_valid(meta)
        AND meta NOT GLOB '*[^ -~]*' AND meta NOT GLOB '*\u*'
        THEN json_remove(meta, '$.value') = substr(meta, 1, 21) || '}'
    ELSE 0 END"""
_COPY_PLAIN_JOBS = f"""INSERT OR IGNORE INTO job
    (sequence, queue, id, type, state, priority, attempts, run_count, max_attempts, due_at, finished_at)
    SELECT seq, queue, id, type, state, priority, attempts, attempts, json_extract(meta, '$.limit'),
        iif(state = 'delayed', due, NULL), iif(state = 'completed', due, NULL)
    FROM {_OLD_ROWS} WHERE {_IS_PLAIN}"""
_COPY_PLAIN_RESULTS = f"""INSERT INTO job_result SELECT seq, json_extract(meta, '$.value')
    FROM {_OLD_ROWS} WHERE meta GLOB '*"}}' AND {_IS_PLAIN}"""
_ADD_COUNTS = f"""INSERT INTO queue_status (queue, {", ".join(STATES)})
    SELECT queue, {", ".join(f"sum(state = '{state}')" for state in STATES)}
    FROM job NOT INDEXED WHERE sequence BETWEEN ? AND ? GROUP BY queue
    ON CONFLICT (queue) DO UPDATE
    SET {", ".join(f"{state} = {state} + excluded.{state}" for state in STATES)}"""


def is_in_progress(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'format1_jobs'").fetchall())


def migrate_batch(connection: sqlite3.Connection) -> None:
    """The caller holds the write lock."""
    if is_in_progress(connection) and not _erase_events(connection) and not _move_jobs(connection):
        connection.execute("DROP TABLE format1_events")
        connection.execute("DROP TABLE format1_jobs")


def _erase_events(connection: sqlite3.Connection) -> bool:
    """They include bus messages, so they are overwritten. Returns False if there were none."""
    size, last_number = 0, None
    cursor = connection.execute("SELECT number, length(events) FROM format1_events ORDER BY number")
    while size < MAX_BATCH_BYTES and (row := cursor.fetchone()):
        last_number, length = row
        size += length
    cursor.close()
    (previous_setting,) = connection.execute("PRAGMA secure_delete").fetchone()
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute("DELETE FROM format1_events WHERE number <= ?", (last_number,))
    connection.execute(f"PRAGMA secure_delete = {previous_setting}")
    return last_number is not None


def _move_jobs(connection: sqlite3.Connection) -> bool:
    """Returns False if there were none."""
    query = "SELECT min(seq), max(seq) FROM (SELECT seq FROM format1_jobs ORDER BY seq LIMIT ?)"
    first_sequence, last_sequence = connection.execute(query, (MAX_BATCH_SIZE,)).fetchone()
    if first_sequence is None:
        return False
    size = 0
    query = f"SELECT * FROM {_OLD_ROWS} WHERE NOT {_IS_PLAIN} ORDER BY seq"
    with closing(connection.execute(query, (last_sequence,))) as rows:
        for queue, *values in rows:
            job = Format1Job._make(values)
            if queue.endswith((RATES_SUFFIX, SCHEDULES_SUFFIX)):
                _copy_pseudo_job(connection, queue, job)
            else:
                _copy_job(connection, queue, job)
            if (size := size + JOB_BYTES + len(job.meta)) > MAX_BATCH_BYTES:
                last_sequence = job.seq
                break
    connection.execute(_COPY_PLAIN_JOBS, (last_sequence,))
    connection.execute(_COPY_PLAIN_RESULTS, (last_sequence,))
    connection.execute(_ADD_COUNTS, (first_sequence, last_sequence))
    connection.execute("DELETE FROM format1_jobs WHERE seq <= ?", (last_sequence,))
    return True


def _copy_job(connection: sqlite3.Connection, queue: str, job: Format1Job) -> None:
    record = _convert_storable(job)
    for text in record.errors:
        connection.execute("INSERT INTO job_error VALUES (NULL, ?, ?)", (job.seq, text))
    for index, entry in enumerate(record.history):
        connection.execute(INSERT_HISTORY, (job.seq, index, *entry))
    if record.result is not None:
        connection.execute("INSERT INTO job_result VALUES (?, ?)", (job.seq, record.result))
    lease = ("format1", job.due) if record.is_leased else (None, None)
    step_count = record.history_length  # Format 1 had no other kind of entry.
    connection.execute(
        _INSERT_JOB, (queue, *lease, bool(record.errors), step_count, *_get_copied_fields(record))
    )


def _convert_storable(job: Format1Job) -> JobRecord:
    """A damaged job must not fail its INSERT, which would stop the migration for good."""
    if not (job.id.isascii() and job.type.isascii()):
        job = job._replace(id=quote(job.id, safe="%"), type=quote(job.type, safe="%"))
    record = convert_job(job)
    is_in_range = record.max_attempts >= 0 and 0 <= (record.timeout_ms or 0) <= MAX_DURATION_MS
    if is_in_range and (record.result or "").isascii():
        return record
    return convert_job(job._replace(meta=f"invalid limit, timeout or value in {job.meta}"))


def _copy_pseudo_job(connection: sqlite3.Connection, queue: str, job: Format1Job) -> None:
    connection.execute("DELETE FROM job_data WHERE sequence = ?", (job.seq,))
    if queue.endswith(SCHEDULES_SUFFIX):
        connection.execute(
            "INSERT OR REPLACE INTO metadata VALUES (?, 'schedule', ?, ?)",
            (queue.removesuffix(SCHEDULES_SUFFIX), job.id, convert_schedule(job.meta)),
        )
    elif job.state != "waiting":
        connection.execute(
            """INSERT INTO rate_window VALUES (?, ?, ?, 1)
            ON CONFLICT (queue, name, expires_at) DO UPDATE SET start_count = start_count + 1""",
            (queue.removesuffix(RATES_SUFFIX), job.type, job.due),
        )
