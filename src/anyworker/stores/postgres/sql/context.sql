-- What every operation uses: its context, the queue's lock, and events.
--
-- Each transaction holds one advisory lock, that of its queue. It starts with the shared lock, under which it
-- may only add jobs with random ids, and claim, complete, renew or update jobs in ways that affect no other
-- job. Any other change calls `require_exclusive` first, which starts the transaction again.

CREATE TYPE queue_context AS (
    queue text COLLATE "C",
    name text,
    now bigint,
    is_exclusive boolean,
    is_paused boolean,
    maintained_at bigint, -- This and the following are as in queue_status, or 0 if that has no row.
    timer_floor bigint,
    count_floor bigint,
    count_ceiling bigint
);

-- `result` is JSON. A function that has no result returns only its events, each as a JSON array.
CREATE TYPE reply AS (result text, events text[]);

CREATE TYPE job_position AS (rank bigint, sequence bigint);

CREATE FUNCTION read_clock() RETURNS bigint LANGUAGE sql AS $$
    SELECT floor(date_part('epoch', clock_timestamp()) * 1000)::bigint
$$;

CREATE FUNCTION get_lock_id(queue_key text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(queue_key COLLATE "C", {{LOCK_SEED}})
$$;

CREATE FUNCTION require_exclusive(context queue_context) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT context.is_exclusive THEN
        RAISE EXCEPTION 'The exclusive lock is required' USING ERRCODE = 'AW001';
    END IF;
END $$;

CREATE FUNCTION to_array(list jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    items text[] := '{}';
BEGIN
    IF list = 'null' THEN
        RETURN NULL;
    END IF;
    FOR item_index IN 0 .. jsonb_array_length(list) - 1 LOOP
        items := items || (list ->> item_index);
    END LOOP;
    RETURN items;
END $$;

-- An id or a type has no character that JSON escapes.
CREATE FUNCTION format_event(name text, job_id text, job_type text, detail_json text DEFAULT 'null')
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT '["' || name || '","' || job_id || '","' || job_type || '",' || detail_json || ']'
$$;

CREATE FUNCTION notify_events(channel text, events text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    payload text := array_to_string(events, ',');
    event text;
BEGIN
    IF octet_length(payload) > {{MAX_EVENT_BYTES}} THEN
        payload := NULL;
        FOREACH event IN ARRAY events LOOP
            IF octet_length(event) > {{MAX_EVENT_BYTES}} THEN
                event := {{SCHEMA}}.format_event('gap', '', '');
            END IF;
            IF octet_length(payload) + octet_length(event) > {{MAX_EVENT_BYTES}} THEN
                PERFORM pg_notify(channel, '[' || payload || ']');
                payload := NULL;
            END IF;
            payload := concat_ws(',', payload, event);
        END LOOP;
    END IF;
    PERFORM pg_notify(channel, '[' || payload || ']');
END $$;

-- Every update that changes the subset of jobs calls this.
CREATE FUNCTION move_count(context queue_context, old_subset text, new_subset text, moved_count bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF old_subset <> new_subset AND moved_count > 0 THEN
        INSERT INTO job_count (queue, subset, delta)
        VALUES (context.queue, old_subset, -moved_count), (context.queue, new_subset, moved_count);
    END IF;
END $$;

-- Every change that makes a job claimable calls this, with the job's position.
CREATE FUNCTION lower_floor(context queue_context, job_type_key text, job_rank bigint, job_sequence bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM waiting_floor
    WHERE queue = context.queue AND type_key = job_type_key AND (rank, sequence) <= (job_rank, job_sequence);
    IF NOT FOUND THEN
        PERFORM require_exclusive(context);
        INSERT INTO waiting_floor VALUES (context.queue, job_type_key, job_rank, job_sequence)
        ON CONFLICT (queue, type_key) DO UPDATE SET rank = job_rank, sequence = job_sequence;
    END IF;
END $$;
