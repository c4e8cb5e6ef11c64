-- Stored format 2 in PostgreSQL. schema.py replaces each name in double braces.
--
-- No query depends on the planner's statistics. A lookup by id implies the predicate of no partial index, and
-- a range scan has the ORDER BY of its index, which `execute_requests` makes cheaper than any sort.
--
-- An index keeps the entries of old row versions until a vacuum, which an open transaction postpones. So the
-- scans of a claim start at a lower bound (`queue_status`, `waiting_floor`) that `maintain_queue` advances.

-- A name can have 12 kB, and an index entry at most 2,704 bytes. No name contains "#".
CREATE FUNCTION to_key(name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN octet_length(name) <= {{MAX_KEY_LENGTH}} THEN name
        ELSE '#' || encode(sha256(decode(name, 'escape')), 'hex') END
$$;

-- Divides a state, so that no claim or prune scans past jobs that it must skip. Its first word is the state.
CREATE FUNCTION get_subset(
    state text, is_blocked boolean, token text, keep_ms bigint, is_count_exempt boolean
) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN state = 'waiting' AND is_blocked THEN 'waiting blocked'
        WHEN state NOT IN ('completed', 'cancelled') THEN state
        WHEN token IS NOT NULL THEN state || ' leased'
        WHEN keep_ms IS NULL THEN state
        WHEN is_count_exempt THEN state || ' exempt'
        ELSE state || ' kept' END
$$;

-- As in `JobRecord.position`.
CREATE FUNCTION get_rank(state text, priority bigint, due_at bigint, started_at bigint, finished_at bigint)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN state = 'waiting' THEN {{MAX_PRIORITY}} - priority
        WHEN state = 'delayed' THEN due_at
        WHEN state = 'running' THEN coalesce(started_at, 0)
        ELSE finished_at END
$$;

CREATE FUNCTION get_errors_size(errors text[]) RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT coalesce(octet_length(array_to_string(errors, '')), 0)
$$;

CREATE TYPE job_options AS (
    type text,
    priority bigint,
    delay_ms bigint,
    max_attempts bigint,
    timeout_ms bigint,
    keep_ms bigint,
    is_count_exempt boolean,
    concurrency_key text,
    headers text
);

-- Every `queue` column holds the `to_key` of the queue's name.
-- The server keeps large values in a TOAST table, so that a state change does not rewrite them.
CREATE TABLE job (
    sequence bigint GENERATED ALWAYS AS IDENTITY,
    priority bigint NOT NULL,
    max_attempts bigint NOT NULL,
    attempts bigint NOT NULL DEFAULT 0,
    run_count bigint NOT NULL DEFAULT 0,
    created_at bigint NOT NULL,
    due_at bigint NOT NULL,
    child_permille bigint NOT NULL DEFAULT 0,
    child_count integer NOT NULL DEFAULT 0,
    own_permille integer NOT NULL DEFAULT 0,
    expiry_count integer NOT NULL DEFAULT 0,
    history_length integer NOT NULL DEFAULT 0,
    step_count integer NOT NULL DEFAULT 0,
    urgent_length integer NOT NULL DEFAULT 0, -- The length of the history up to its last urgent entry.
    is_revoked boolean NOT NULL DEFAULT false,
    is_isolated boolean NOT NULL DEFAULT false,
    is_blocked boolean NOT NULL, -- Another job owns its concurrency key.
    is_count_exempt boolean NOT NULL,
    queue text COLLATE "C" NOT NULL,
    id_key text COLLATE "C" NOT NULL,
    type_key text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    token text COLLATE "C",
    concurrency_key text COLLATE "C",
    parent_id text COLLATE "C",
    lease_end bigint,
    started_at bigint,
    finished_at bigint,
    timeout_ms bigint,
    keep_ms bigint,
    read_length bigint, -- NULL unless its last lease ended in a suspension.
    wake_length bigint,
    headers text,
    progress text,
    data text,
    result text,
    errors text[],
    PRIMARY KEY (id_key, queue)
) WITH (fillfactor = 90, {{AUTOVACUUM}});

-- Running jobs are few, and are found through job_lease.
CREATE INDEX job_order ON job (
    queue,
    get_subset(state, is_blocked, token, keep_ms, is_count_exempt),
    type_key,
    get_rank(state, priority, due_at, started_at, finished_at),
    sequence
) WHERE state <> 'running';
CREATE INDEX job_lease ON job (queue, lease_end) WHERE lease_end IS NOT NULL;
CREATE INDEX job_delay ON job (queue, due_at) WHERE state = 'delayed';
CREATE INDEX job_key ON job (queue, to_key(concurrency_key), is_blocked, sequence)
    WHERE concurrency_key IS NOT NULL AND (finished_at IS NULL OR (token IS NOT NULL AND NOT is_blocked));
CREATE INDEX job_retention ON job (queue, (finished_at + keep_ms))
    WHERE keep_ms IS NOT NULL AND finished_at IS NOT NULL AND state <> 'failed' AND token IS NULL;
-- The children that a cascading cancellation visits: the unfinished ones, and those with children.
CREATE INDEX job_parent ON job (queue, to_key(parent_id), sequence)
    WHERE parent_id IS NOT NULL AND (finished_at IS NULL OR child_count > 0);

-- The columns that decide a transition. A variable of the table's own type would load the large ones.
CREATE VIEW job_row AS SELECT
    sequence, priority, max_attempts, attempts, run_count, due_at, child_permille, child_count, own_permille,
    expiry_count, history_length, step_count, urgent_length, is_revoked, is_isolated, is_blocked,
    queue, id_key, type_key, state, id, type, token, concurrency_key, parent_id,
    lease_end, started_at, finished_at, keep_ms, read_length, wake_length,
    get_subset(state, is_blocked, token, keep_ms, is_count_exempt) AS subset,
    get_rank(state, priority, due_at, started_at, finished_at) AS rank,
    coalesce(octet_length(data), 0) + get_errors_size(errors) AS claimed_size,
    ctid AS row_id
FROM job;

CREATE TABLE job_history (
    sequence bigint,
    entry_index integer,
    kind text NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (sequence, entry_index)
) WITH ({{AUTOVACUUM}});

-- The sum of `delta` is the number of jobs in a subset. Writers only append, so that they share no row.
CREATE TABLE job_count (
    number bigint GENERATED ALWAYS AS IDENTITY,
    delta bigint NOT NULL,
    queue text COLLATE "C",
    subset text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, number)
) WITH ({{AUTOVACUUM}});

CREATE TABLE queue_status (
    queue text COLLATE "C" PRIMARY KEY,
    name text NOT NULL,
    is_paused boolean NOT NULL DEFAULT false,
    maintained_at bigint NOT NULL DEFAULT 0,
    timer_floor bigint NOT NULL DEFAULT 0, -- No delay or lease ends earlier.
    count_floor bigint NOT NULL DEFAULT 0, -- No row of job_count has a lower number.
    count_ceiling bigint NOT NULL DEFAULT 0 -- A row with a higher one is newer than `maintained_at`.
) WITH (fillfactor = 50, {{AUTOVACUUM}});

-- No claimable job of the type has a lower position. A type that has no row has no claimable job.
CREATE TABLE waiting_floor (
    queue text COLLATE "C",
    type_key text COLLATE "C",
    rank bigint NOT NULL,
    sequence bigint NOT NULL,
    PRIMARY KEY (queue, type_key)
) WITH (fillfactor = 50, {{AUTOVACUUM}});

-- `start_count` jobs count against the rate until `expires_at`.
CREATE TABLE rate_window (
    queue text COLLATE "C",
    name_key text COLLATE "C",
    expires_at bigint,
    start_count bigint NOT NULL,
    PRIMARY KEY (queue, name_key, expires_at)
) WITH ({{AUTOVACUUM}});

CREATE TABLE metadata (
    queue text COLLATE "C",
    kind text COLLATE "C",
    name_key text COLLATE "C",
    value text NOT NULL,
    PRIMARY KEY (queue, kind, name_key)
) WITH (fillfactor = 50, {{AUTOVACUUM}});

-- What callers' transactions insert. It has no unique constraint, so that nothing waits for them.
CREATE TABLE staged_addition (
    number bigint GENERATED ALWAYS AS IDENTITY,
    created_at bigint NOT NULL,
    may_replace boolean NOT NULL,
    queue text COLLATE "C" NOT NULL,
    name text NOT NULL, -- Of the queue.
    options job_options NOT NULL,
    ids text[] NOT NULL,
    texts text[] NOT NULL
) WITH ({{AUTOVACUUM}});
CREATE INDEX staged_addition_order ON staged_addition (queue, number);
ALTER TABLE staged_addition REPLICA IDENTITY FULL; -- Or a publication of all tables would forbid deletes.

CREATE TABLE store_format (format integer PRIMARY KEY, schema_id text NOT NULL);
INSERT INTO store_format VALUES ({{FORMAT}}, '{{SCHEMA_ID}}');

-- A trigger, so that the counts also survive a DELETE by hand. One for updates would slow every claim down.
CREATE FUNCTION count_deletions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {{SCHEMA}}.job_count (queue, subset, delta)
    SELECT queue, {{SCHEMA}}.get_subset(state, is_blocked, token, keep_ms, is_count_exempt), -count(*)
    FROM old_rows GROUP BY 1, 2;
    RETURN NULL;
END $$;

CREATE TRIGGER count_deletions AFTER DELETE ON job REFERENCING OLD TABLE AS old_rows
    EXECUTE FUNCTION count_deletions();
