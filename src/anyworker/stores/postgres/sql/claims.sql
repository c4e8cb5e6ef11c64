-- The requests of a consumer: claiming jobs, holding their leases, and recording their course.

CREATE TYPE rate AS (name text, type text, "limit" bigint, period_ms bigint);

CREATE FUNCTION get_lease_end(now_ms bigint, lease_ms bigint, expiry_count integer)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT now_ms + (lease_ms << least(expiry_count, {{MAX_LEASE_DOUBLINGS}}))
$$;

-- The first ends of a delay and of a lease, up to `max_time`.
CREATE FUNCTION read_timers(
    context queue_context, max_time bigint, OUT delay_end bigint, OUT lease_end bigint
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT (
        SELECT due_at FROM job
        WHERE queue = context.queue AND state = 'delayed' AND due_at BETWEEN context.timer_floor AND max_time
        ORDER BY due_at LIMIT 1
    ), (
        SELECT job.lease_end FROM job
        WHERE queue = context.queue AND job.lease_end BETWEEN context.timer_floor AND max_time
        ORDER BY job.lease_end LIMIT 1
    ) INTO delay_end, lease_end;
END $$;

CREATE FUNCTION end_delays(context queue_context) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    head record;
BEGIN
    PERFORM require_exclusive(context);
    FOR head IN
        WITH ended AS (
            UPDATE job_row SET state = 'waiting' WHERE queue = context.queue AND id_key = ANY (ARRAY(
                SELECT id_key FROM job
                WHERE queue = context.queue AND state = 'delayed'
                    AND due_at BETWEEN context.timer_floor AND context.now
                ORDER BY due_at LIMIT {{MAX_TIMER_COUNT}}
            )) RETURNING subset, type_key, rank, sequence
        )
        SELECT DISTINCT ON (subset, type_key) *, count(*) OVER (PARTITION BY subset, type_key)
        FROM ended ORDER BY subset, type_key, rank, sequence
    LOOP
        PERFORM move_count(context, 'delayed', head.subset, head.count);
        IF head.subset = 'waiting' THEN
            PERFORM lower_floor(context, head.type_key, head.rank, head.sequence);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION expire_leases(context queue_context) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    job_id text;
    events text[];
BEGIN
    PERFORM require_exclusive(context);
    FOR job_id IN
        SELECT id FROM job
        WHERE queue = context.queue AND lease_end BETWEEN context.timer_floor AND context.now
        ORDER BY lease_end LIMIT {{MAX_TIMER_COUNT}}
    LOOP
        -- Each row is read just before its update, as an earlier expiry may have changed it.
        events := events || expire_lease(context, lock_job(context, job_id));
    END LOOP;
    RETURN events;
END $$;

-- For each rate: how many more starts it allows, and when the first of those that it counts expires.
CREATE FUNCTION read_windows(context queue_context, rates jsonb)
RETURNS TABLE (rate_type_key text, allowance bigint, first_end bigint) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT to_key(type), greatest(0, "limit" - counted.start_count), counted.first_end
    FROM jsonb_populate_recordset(NULL::rate, rates), LATERAL (
        SELECT coalesce(sum(start_count), 0)::bigint, min(expires_at) FROM rate_window
        WHERE queue = context.queue AND name_key = to_key(name) AND expires_at > context.now
    ) AS counted (start_count, first_end);
END $$;

CREATE FUNCTION record_starts(context queue_context, rates jsonb, started_types text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    each_rate rate;
BEGIN
    FOR each_rate IN
        SELECT * FROM jsonb_populate_recordset(NULL::rate, rates) WHERE type = ANY (started_types)
    LOOP
        INSERT INTO rate_window VALUES (
            context.queue, to_key(each_rate.name), context.now + each_rate.period_ms,
            cardinality(array_positions(started_types, each_rate.type))
        ) ON CONFLICT (queue, name_key, expires_at)
        DO UPDATE SET start_count = rate_window.start_count + excluded.start_count;
    END LOOP;
END $$;

-- When a rate that holds back a waiting job next allows one, or NULL.
CREATE FUNCTION find_rate_end(context queue_context, rates jsonb, type_keys text[])
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT min(first_end) FROM read_windows(context, rates)
        WHERE allowance = 0 AND (type_keys IS NULL OR rate_type_key = ANY (type_keys)) AND (
            SELECT true FROM waiting_floor AS bound, LATERAL (
                SELECT FROM job_row
                WHERE queue = context.queue AND state <> 'running' AND subset = 'waiting'
                    AND type_key = bound.type_key AND (rank, sequence) >= (bound.rank, bound.sequence)
                ORDER BY rank, sequence LIMIT 1
            ) AS waiting WHERE bound.queue = context.queue AND bound.type_key = rate_type_key
        )
    );
END $$;

-- It reads candidates without locks, since it would otherwise lock jobs of each type that it does not take,
-- and other claims would skip those. Then it starts those that no other claim has locked, and repeats.
CREATE FUNCTION start_jobs(
    context queue_context, claim jsonb, type_keys text[], allowances jsonb,
    OUT records text[], OUT started_types text[], OUT is_truncated boolean, OUT events text[]
) LANGUAGE plpgsql AS $$
DECLARE
    claim_token text := claim ->> 'token';
    lease_ms bigint := claim ->> 'lease_ms';
    remaining_count bigint := claim ->> 'limit';
    next_rank bigint := -1;
    next_sequence bigint := 0;
    size bigint := 0;
    candidate_count integer;
    row_ids tid[];
    started record;
BEGIN
    records := '{}';
    LOOP
        SELECT
            count(*), array_agg(row_id) FILTER (WHERE start_size <= {{MAX_REPLY_BYTES}}),
            coalesce(max(start_size + job_size), size), max(rank), (max(ARRAY[rank, sequence]))[2] + 1
        INTO candidate_count, row_ids, size, next_rank, next_sequence
        FROM (
            SELECT candidate.*, size - job_size + sum(job_size) OVER (
                ORDER BY candidate.rank, candidate.sequence ROWS UNBOUNDED PRECEDING
            ) AS start_size
            FROM waiting_floor AS bound, LATERAL (
                SELECT row_id, rank, sequence, claimed_size AS job_size FROM job_row
                WHERE queue = context.queue AND state <> 'running' AND subset = 'waiting'
                    AND type_key = bound.type_key AND (rank, sequence) >= (
                        greatest(bound.rank, next_rank),
                        CASE WHEN (bound.rank, bound.sequence) > (next_rank, next_sequence)
                            THEN bound.sequence ELSE next_sequence END
                    )
                ORDER BY rank, sequence LIMIT least(remaining_count, (allowances -> bound.type_key)::bigint)
            ) AS candidate
            WHERE bound.queue = context.queue AND (type_keys IS NULL OR bound.type_key = ANY (type_keys))
            ORDER BY candidate.rank, candidate.sequence LIMIT remaining_count
        ) AS candidates;
        is_truncated := candidate_count > coalesce(cardinality(row_ids), 0);
        EXIT WHEN row_ids IS NULL;
        WITH updated AS (
            UPDATE job SET
                state = 'running', token = claim_token, started_at = context.now,
                lease_end = get_lease_end(context.now, lease_ms, expiry_count),
                attempts = attempts + 1, run_count = run_count + 1
            WHERE ctid = ANY (ARRAY(
                SELECT row_id FROM job_row WHERE row_id = ANY (row_ids) AND subset = 'waiting'
                FOR UPDATE SKIP LOCKED
            ))
            RETURNING id, type, priority, sequence, encode_job(job, true, false, true) AS json
        )
        SELECT
            count(*) AS count, array_agg(type) AS types, array_agg(json) AS records,
            array_agg(format_event('started', id, type)) AS events
        INTO started FROM (SELECT * FROM updated ORDER BY priority DESC, sequence) AS ordered;
        PERFORM move_count(context, 'waiting', 'running', started.count);
        records := records || started.records;
        started_types := started_types || started.types;
        events := events || started.events;
        remaining_count := remaining_count - started.count;
        EXIT WHEN started.count = candidate_count OR is_truncated OR allowances IS NOT NULL;
    END LOOP;
END $$;

CREATE FUNCTION find_claimed(context queue_context, claim_token text)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN read_jobs(context, ARRAY(
        SELECT id_key FROM (
            SELECT * FROM job_row WHERE queue = context.queue AND lease_end >= context.timer_floor
            ORDER BY lease_end OFFSET 0
        ) AS leased WHERE token = claim_token AND NOT is_revoked ORDER BY priority DESC, sequence
    ), '["data", "errors"]');
END $$;

-- The result is the fields of `ClaimResult` after `refused_ids`.
CREATE FUNCTION claim_jobs(context queue_context, claim jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    max_count bigint := claim ->> 'limit';
    rates jsonb := nullif(claim -> 'rates', '[]');
    type_keys text[] := to_array(claim -> 'types');
    allowances jsonb;
    timers record;
    started record;
    records text[];
    rate_end bigint;
    wait_ms bigint;
    events text[];
BEGIN
    IF (claim -> 'is_repeat')::boolean THEN
        PERFORM require_exclusive(context); -- The original may still be in progress.
        records := find_claimed(context, claim ->> 'token');
        IF cardinality(records) > 0 THEN
            RETURN (
                format_claim(records, CASE WHEN cardinality(records) < max_count THEN 0 END, false), events
            );
        END IF;
    END IF;
    timers := read_timers(context, context.now);
    IF timers.delay_end IS NOT NULL THEN
        PERFORM end_delays(context);
    END IF;
    IF timers.lease_end IS NOT NULL THEN
        events := expire_leases(context);
    END IF;
    FOR type_index IN 1 .. coalesce(cardinality(type_keys), 0) LOOP
        type_keys[type_index] := to_key(type_keys[type_index]);
    END LOOP;
    IF rates IS NOT NULL THEN
        PERFORM require_exclusive(context);
        -- Of a repeated key, an object keeps the last value.
        SELECT jsonb_object_agg(rate_type_key, allowance ORDER BY allowance DESC) INTO allowances
        FROM read_windows(context, rates);
    END IF;
    started := start_jobs(context, claim, type_keys, allowances);
    IF rates IS NOT NULL THEN
        PERFORM record_starts(context, rates, started.started_types);
    END IF;
    IF started.is_truncated THEN
        wait_ms := 0;
    ELSIF cardinality(started.records) < max_count THEN
        IF rates IS NOT NULL THEN
            rate_end := find_rate_end(context, rates, type_keys);
        END IF;
        timers := read_timers(context, (2 ^ 62)::bigint);
        wait_ms := least(timers.delay_end, timers.lease_end, rate_end) - context.now;
        wait_ms := CASE WHEN wait_ms < 0 THEN 0 ELSE wait_ms END;
    END IF;
    RETURN (format_claim(started.records, wait_ms, rate_end IS NOT NULL), events || started.events);
END $$;

CREATE FUNCTION format_claim(records text[], wait_ms bigint, is_rate_limited boolean)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT join_json(records) || ',' || encode_number(wait_ms) || ',' || is_rate_limited::text
$$;

CREATE FUNCTION settle_and_claim(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    settled reply := ('[]'::text, NULL::text[]);
    claimed reply := (format_claim(NULL, NULL, false), NULL::text[]);
BEGIN
    IF request -> 'settlements' <> '[]' THEN
        settled := settle_jobs(context, request -> 'settlements');
    END IF;
    IF request -> 'claim' <> 'null' AND NOT context.is_paused THEN
        claimed := claim_jobs(context, request -> 'claim');
    END IF;
    RETURN (join_json(ARRAY[settled.result, claimed.result]), settled.events || claimed.events);
END $$;

CREATE FUNCTION renew_leases(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    lease_ms bigint := request ->> 'lease_ms';
    job_keys text[];
    statuses json;
BEGIN
    SELECT
        array_agg(id_key),
        json_agg(CASE WHEN is_revoked THEN 'revoked' WHEN NOT is_revoked THEN 'valid' ELSE 'lost' END)
    INTO job_keys, statuses
    FROM jsonb_array_elements(request -> 'leases') AS lease LEFT JOIN LATERAL (
        SELECT id_key, is_revoked FROM job
        WHERE id_key = to_key(lease ->> 'id') AND queue = context.queue AND token = lease ->> 'token'
        FOR UPDATE
    ) AS stored ON true;
    UPDATE job SET lease_end = get_lease_end(context.now, lease_ms, expiry_count)
    WHERE id_key = ANY (job_keys) AND queue = context.queue;
    RETURN (coalesce(statuses::text, '[]'), NULL::text[]);
END $$;

CREATE FUNCTION has_valid_lease(target job_row, lease jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (target.token = lease ->> 'token' AND NOT target.is_revoked) IS TRUE
$$;

CREATE FUNCTION update_job(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    target job_row := lock_job(context, request #>> '{lease,id}');
    previous_permille integer := get_permille(target);
    new_progress text := request ->> 'progress';
    event text;
    events text[];
BEGIN
    IF NOT has_valid_lease(target, request -> 'lease') THEN
        RETURN ('false'::text, events);
    END IF;
    target.own_permille := coalesce((request ->> 'permille')::integer, target.own_permille);
    IF new_progress IS NOT NULL THEN
        event := format_event('progress', target.id, target.type, to_json(new_progress)::text);
        IF target.child_count > 0 OR octet_length(event) > {{MAX_EVENT_BYTES}} THEN
            event := format_event('progress', target.id, target.type);
        END IF;
        events := ARRAY[event];
    END IF;
    events := events || report_change(context, target, get_permille(target) - previous_permille);
    UPDATE job SET
        progress = coalesce(new_progress, progress), own_permille = target.own_permille,
        is_isolated = is_isolated OR (request -> 'is_isolated')::boolean
    WHERE id_key = target.id_key AND queue = context.queue;
    RETURN ('true'::text, events);
END $$;

CREATE FUNCTION sync_history(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    target job_row;
    events text[];
BEGIN
    IF request -> 'children' <> '[]' THEN
        PERFORM require_exclusive(context);
    END IF;
    target := lock_job(context, request #>> '{lease,id}');
    IF NOT has_valid_lease(target, request -> 'lease') THEN
        RETURN ('null'::text, events);
    END IF;
    IF request ->> 'step' IS NOT NULL AND (request ->> 'step_count')::bigint = target.step_count THEN
        IF target.expiry_count > 0 OR target.is_isolated THEN
            UPDATE job SET expiry_count = 0, is_isolated = false
            WHERE id_key = target.id_key AND queue = context.queue;
        END IF;
        events := append_entries(context, target.id_key, 'step', ARRAY[request ->> 'step']);
        FOR children_index IN 0 .. jsonb_array_length(request -> 'children') - 1 LOOP
            events := events || add_children(context, target, request -> 'children' -> children_index);
        END LOOP;
        target := lock_job(context, target.id);
    END IF;
    RETURN (read_history(target, (request ->> 'start')::bigint), events);
END $$;
