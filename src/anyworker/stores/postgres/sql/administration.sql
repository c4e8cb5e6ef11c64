-- The requests that act on a queue, or on a job without its lease.

CREATE FUNCTION send_signal(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    target job_row;
    refusal text;
BEGIN
    PERFORM require_exclusive(context);
    target := lock_job(context, request ->> 'id');
    refusal := CASE
        WHEN target.id IS NULL THEN '"missing"'
        WHEN target.finished_at IS NOT NULL THEN '"finished"'
        WHEN target.history_length >= {{MAX_HISTORY_LENGTH}} THEN '"full"' END;
    IF refusal IS NOT NULL THEN
        RETURN (refusal, NULL::text[]);
    END IF;
    RETURN ('"sent"'::text, append_entries(context, target.id_key, 'signal', ARRAY[request ->> 'text']));
END $$;

CREATE FUNCTION cancel_job(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    target job_row;
    events text[];
BEGIN
    PERFORM require_exclusive(context);
    target := lock_job(context, request ->> 'id');
    IF target.id IS NULL OR target.finished_at IS NOT NULL THEN
        RETURN ('false'::text, events);
    END IF;
    events := finish_job(context, target, 'cancelled');
    RETURN ('true'::text, events || cancel_descendants(context, target));
END $$;

CREATE FUNCTION retry_job(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    events text[];
BEGIN
    PERFORM require_exclusive(context);
    events := restart_job(context, lock_job(context, request ->> 'id'));
    RETURN ((events IS NOT NULL)::text, events);
END $$;

CREATE FUNCTION remove_job(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    target job_row;
    events text[];
BEGIN
    PERFORM require_exclusive(context);
    target := lock_job(context, request ->> 'id');
    IF target.id IS NULL THEN
        RETURN ('false'::text, events);
    END IF;
    events := format_event('cancelled', target.id, target.type) || delete_jobs(context, ARRAY[target.id_key]);
    RETURN ('true'::text, events || cancel_descendants(context, target));
END $$;

CREATE FUNCTION purge_jobs(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    job_keys text[];
BEGIN
    PERFORM require_exclusive(context);
    job_keys := scan_jobs(context, list_subsets(request ->> 'state'), (request ->> 'limit')::bigint);
    RETURN (cardinality(job_keys)::text, delete_jobs(context, job_keys));
END $$;

CREATE FUNCTION prune_jobs(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    max_count bigint := request ->> 'limit';
    default_keep_ms bigint := request ->> 'keep_ms';
    keep_count bigint := request ->> 'keep_count';
    deleted_count bigint;
    job_state text;
    subsets text[];
    job_keys text[];
BEGIN
    PERFORM require_exclusive(context);
    job_keys := ARRAY(
        SELECT id_key FROM job
        WHERE queue = context.queue AND finished_at + keep_ms <= context.now
            AND keep_ms IS NOT NULL AND finished_at IS NOT NULL AND state <> 'failed' AND token IS NULL
        ORDER BY finished_at + keep_ms LIMIT max_count
    );
    deleted_count := cardinality(job_keys);
    IF default_keep_ms IS NOT NULL THEN
        job_keys := job_keys || scan_jobs(
            context, '{completed,cancelled}', max_count - deleted_count,
            max_rank => context.now - default_keep_ms
        );
        deleted_count := cardinality(job_keys);
    END IF;
    PERFORM delete_jobs(context, job_keys);
    FOREACH job_state IN ARRAY '{completed,cancelled}'::text[] LOOP
        EXIT WHEN keep_count IS NULL;
        subsets := ARRAY[job_state, job_state || ' kept'];
        job_keys := scan_jobs(
            context, subsets,
            greatest(0, least(max_count - deleted_count, count_subsets(context, subsets) - keep_count))
        );
        PERFORM delete_jobs(context, job_keys);
        deleted_count := deleted_count + cardinality(job_keys);
    END LOOP;
    RETURN (deleted_count::text, NULL::text[]);
END $$;

CREATE FUNCTION count_jobs(context queue_context) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    counts json;
BEGIN
    IF (read_timers(context, context.now)).delay_end IS NOT NULL THEN
        PERFORM end_delays(context);
    END IF;
    SELECT coalesce(json_object_agg(state, total), '{}') INTO counts FROM (
        SELECT split_part(subset, ' ', 1), sum(delta) FROM job_count
        WHERE queue = context.queue AND number >= context.count_floor GROUP BY 1
    ) AS totals (state, total);
    RETURN (json_build_array(counts, context.is_paused)::text, NULL::text[]);
END $$;

CREATE FUNCTION set_paused(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
BEGIN
    PERFORM require_exclusive(context);
    INSERT INTO queue_status (queue, name, is_paused)
    VALUES (context.queue, context.name, (request -> 'is_paused')::boolean)
    ON CONFLICT (queue) DO UPDATE SET is_paused = excluded.is_paused;
    RETURN ('null'::text, ARRAY[format_event('released', '', '')]);
END $$;

CREATE FUNCTION list_queues() RETURNS reply LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        to_json(ARRAY(SELECT name FROM queue_status UNION SELECT name FROM staged_addition))::text,
        NULL::text[]
    );
END $$;

CREATE FUNCTION swap_metadata(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    given_kind text := request ->> 'kind';
    given_key text := to_key(request ->> 'name');
    new_value text := request ->> 'value';
    stored_value text;
BEGIN
    SELECT value INTO stored_value FROM metadata
    WHERE queue = context.queue AND kind = given_kind AND name_key = given_key;
    IF stored_value IS NOT DISTINCT FROM request ->> 'expected'
        AND stored_value IS DISTINCT FROM new_value THEN
        PERFORM require_exclusive(context);
        IF new_value IS NULL THEN
            DELETE FROM metadata WHERE queue = context.queue AND kind = given_kind AND name_key = given_key;
        ELSE
            INSERT INTO metadata VALUES (context.queue, given_kind, given_key, new_value)
            ON CONFLICT (queue, kind, name_key) DO UPDATE SET value = new_value;
        END IF;
        stored_value := new_value;
    END IF;
    RETURN (encode_text(stored_value), NULL::text[]);
END $$;
