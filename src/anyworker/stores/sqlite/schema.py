"""Stored format 2 in SQLite. It needs nothing newer than SQLite 3.34."""

from enum import IntEnum

from anyworker.stores.records import MAX_PRIORITY

# Larger data has its own table, so that a state change does not rewrite it.
MAX_INLINE_DATA_BYTES = 512


class Subset(IntEnum):
    """Divides a state in `job_order`, so that no claim or prune scans past jobs that it must skip."""

    DEFAULT = 0
    BLOCKED = 1  # Waiting for its concurrency key.
    OWN_KEEP = 2  # Completed or cancelled, with a `keep_ms`.
    COUNT_EXEMPT = 3  # The same, and exempt from `keep_count`.
    LEASED = 4  # Cancelled, and its handler has not returned.


# The columns of `queue_status` that count jobs. The last two count the subsets from COUNT_EXEMPT on.
COUNTERS = (
    "delayed",
    "waiting",
    "running",
    "completed",
    "failed",
    "cancelled",
    "completed_exempt",
    "cancelled_exempt",
)

# The children that a cascading cancellation visits: the unfinished ones, and those with children.
IS_CANCELLABLE_BRANCH = "(finished_at IS NULL OR child_count > 0)"

SCHEMA = [
    f"""CREATE TABLE job (
    sequence INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    id TEXT NOT NULL,
    type TEXT NOT NULL,
    state TEXT NOT NULL,
    priority INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    max_attempts INTEGER NOT NULL,
    run_count INTEGER NOT NULL DEFAULT 0,
    expiry_count INTEGER NOT NULL DEFAULT 0,
    token TEXT,
    lease_end INTEGER,
    is_revoked INTEGER NOT NULL DEFAULT 0,
    is_isolated INTEGER NOT NULL DEFAULT 0,
    is_blocked INTEGER NOT NULL DEFAULT 0, -- Another job owns its concurrency key.
    has_errors INTEGER NOT NULL DEFAULT 0,
    history_length INTEGER NOT NULL DEFAULT 0,
    step_count INTEGER NOT NULL DEFAULT 0,
    urgent_length INTEGER NOT NULL DEFAULT 0, -- The length of the history up to its last urgent entry.
    child_count INTEGER NOT NULL DEFAULT 0,
    child_permille INTEGER NOT NULL DEFAULT 0,
    own_permille INTEGER NOT NULL DEFAULT 0,
    read_length INTEGER, -- NULL unless its last lease ended in a suspension.
    wake_length INTEGER,
    created_at INTEGER,
    due_at INTEGER,
    started_at INTEGER,
    finished_at INTEGER,
    timeout_ms INTEGER,
    keep_ms INTEGER,
    is_count_exempt INTEGER NOT NULL DEFAULT 0,
    concurrency_key TEXT,
    parent_id TEXT,
    headers TEXT,
    progress TEXT,
    data TEXT, -- NULL if it is in job_data.
    subset INTEGER AS (CASE
        WHEN state = 'waiting' THEN is_blocked
        WHEN state != 'completed' AND state != 'cancelled' THEN {Subset.DEFAULT}
        WHEN token IS NOT NULL THEN {Subset.LEASED}
        WHEN keep_ms IS NULL THEN {Subset.DEFAULT}
        ELSE {Subset.OWN_KEEP} + is_count_exempt END),
    rank INTEGER AS (CASE state
        WHEN 'waiting' THEN {MAX_PRIORITY} - priority
        WHEN 'delayed' THEN due_at
        WHEN 'running' THEN coalesce(started_at, 0)
        ELSE finished_at END)
)""",
    "CREATE UNIQUE INDEX job_id ON job (queue, id)",
    # Running jobs are few, and are found through job_lease.
    "CREATE INDEX job_order ON job (queue, state, subset, type, rank) WHERE state != 'running'",
    "CREATE INDEX job_lease ON job (queue, lease_end) WHERE lease_end IS NOT NULL",
    "CREATE INDEX job_delay ON job (queue, due_at) WHERE state = 'delayed'",
    """CREATE INDEX job_key ON job (queue, concurrency_key, is_blocked)
    WHERE concurrency_key IS NOT NULL AND (finished_at IS NULL OR token IS NOT NULL)""",
    """CREATE INDEX job_retention ON job (queue, finished_at + keep_ms)
    WHERE keep_ms IS NOT NULL AND finished_at IS NOT NULL AND state != 'failed' AND token IS NULL""",
    f"""CREATE INDEX job_parent ON job (queue, parent_id)
    WHERE parent_id IS NOT NULL AND {IS_CANCELLABLE_BRANCH}""",
    "CREATE TABLE job_data (sequence INTEGER PRIMARY KEY, text TEXT)",
    "CREATE TABLE job_result (sequence INTEGER PRIMARY KEY, text TEXT)",
    "CREATE TABLE job_error (number INTEGER PRIMARY KEY, sequence INTEGER NOT NULL, text TEXT)",
    "CREATE INDEX job_error_sequence ON job_error (sequence)",
    # It has a rowid, since a search of a WITHOUT ROWID table reads each large text that it passes.
    "CREATE TABLE job_history (sequence INTEGER, entry_index INTEGER, kind TEXT, text TEXT)",
    "CREATE UNIQUE INDEX job_history_order ON job_history (sequence, entry_index)",
    """CREATE TRIGGER job_deleted AFTER DELETE ON job BEGIN
    DELETE FROM job_data WHERE sequence = old.sequence;
    DELETE FROM job_result WHERE sequence = old.sequence;
    DELETE FROM job_error WHERE sequence = old.sequence;
    DELETE FROM job_history WHERE sequence = old.sequence;
END""",
    f"""CREATE TABLE queue_status (
    queue TEXT PRIMARY KEY,
    is_paused INTEGER NOT NULL DEFAULT 0,
    leased_at INTEGER NOT NULL DEFAULT 0, -- The latest claim or renewal, which reveals a clock stepping back.
    {", ".join(f"{counter} INTEGER NOT NULL DEFAULT 0" for counter in COUNTERS)}
) WITHOUT ROWID""",
    # `start_count` jobs count against the rate `name` until `expires_at`.
    """CREATE TABLE rate_window (
    queue TEXT, name TEXT, expires_at INTEGER, start_count INTEGER NOT NULL,
    PRIMARY KEY (queue, name, expires_at)
) WITHOUT ROWID""",
    """CREATE TABLE metadata (
    queue TEXT, kind TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (queue, kind, name)
) WITHOUT ROWID""",
]
