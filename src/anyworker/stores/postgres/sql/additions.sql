-- Adding jobs: directly, and as children.

CREATE TYPE insertion AS (existing_ids text[], events text[]);

-- Adds the jobs whose ids are unused.
CREATE FUNCTION insert_jobs(
    context queue_context, options job_options, ids text[], texts text[], added_at bigint, parent_job_id text
) RETURNS insertion LANGUAGE plpgsql AS $$
DECLARE
    is_delayed boolean := options.delay_ms > 0 AND added_at + options.delay_ms > context.now;
    new_state text := CASE WHEN is_delayed THEN 'delayed' ELSE 'waiting' END;
    job_rank bigint := {{MAX_PRIORITY}} - options.priority;
    is_below_floor boolean := NOT is_delayed AND NOT EXISTS (
        SELECT FROM waiting_floor
        WHERE queue = context.queue AND type_key = to_key(options.type) AND rank <= job_rank
    );
    is_owned boolean := false;
    added_ids text[];
    first_sequence bigint;
    outcome insertion := ('{}'::text[], NULL::text[]);
BEGIN
    IF options.concurrency_key IS NOT NULL THEN
        PERFORM require_exclusive(context);
        is_owned := has_owner(context, options.concurrency_key);
    END IF;
    IF context.maintained_at = 0 OR is_below_floor THEN
        PERFORM require_exclusive(context);
        INSERT INTO queue_status (queue, name) VALUES (context.queue, context.name) ON CONFLICT DO NOTHING;
    END IF;
    WITH added AS (
        INSERT INTO job (
            queue, id_key, id, data, type_key, type, state, is_blocked, created_at, due_at, parent_id,
            priority, max_attempts, timeout_ms, keep_ms, is_count_exempt, concurrency_key, headers
        )
        SELECT
            context.queue, to_key(id), id, data, to_key(options.type), options.type, new_state,
            options.concurrency_key IS NOT NULL AND (is_owned OR number > 1),
            added_at, added_at + options.delay_ms, parent_job_id,
            options.priority, options.max_attempts, options.timeout_ms, options.keep_ms,
            options.is_count_exempt, options.concurrency_key, options.headers
        FROM unnest(ids, texts) WITH ORDINALITY AS addition (id, data, number)
        ON CONFLICT DO NOTHING RETURNING id, sequence, is_blocked
    ), counted AS (
        INSERT INTO job_count (queue, subset, delta)
        SELECT context.queue, get_subset(new_state, is_blocked, NULL, NULL, false), count(*)
        FROM added GROUP BY is_blocked
    )
    SELECT array_agg(id), array_agg(format_event('created', id, options.type)), min(sequence)
    INTO added_ids, outcome.events, first_sequence FROM added;
    IF is_below_floor AND first_sequence IS NOT NULL THEN
        PERFORM lower_floor(context, to_key(options.type), job_rank, first_sequence);
    END IF;
    IF cardinality(added_ids) IS DISTINCT FROM cardinality(ids) THEN
        outcome.existing_ids := subtract_ids(ids, added_ids);
        outcome.events := outcome.events || assign_owners(context, ARRAY[options.concurrency_key]);
    END IF;
    RETURN outcome;
END $$;

-- It keeps the order of `ids`.
CREATE FUNCTION subtract_ids(ids text[], removed_ids text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    removed jsonb := coalesce(jsonb_object(removed_ids, removed_ids), '{}');
BEGIN
    RETURN ARRAY(SELECT id FROM unnest(ids) AS id WHERE NOT removed ? id);
END $$;

-- `replaced` is failed or cancelled.
CREATE FUNCTION replace_job(
    context queue_context, replaced job_row, options job_options, data text,
    added_at bigint, parent_job_id text
) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    added job_row;
    events text[];
BEGIN
    DELETE FROM job WHERE id_key = replaced.id_key AND queue = context.queue;
    DELETE FROM job_history WHERE sequence = replaced.sequence;
    events := (
        insert_jobs(context, options, ARRAY[replaced.id], ARRAY[data], added_at, parent_job_id)
    ).events;
    IF replaced.token IS NULL THEN
        RETURN events;
    END IF;
    added := lock_job(context, replaced.id);
    added.state := 'running';
    added.token := replaced.token;
    added.lease_end := replaced.lease_end;
    added.is_revoked := true;
    PERFORM save_job(context, added, NULL);
    RETURN events || assign_owners(context, ARRAY[replaced.concurrency_key]);
END $$;

-- The indexes into `ids` of the jobs that exist in one of `states`, or with NULL, in any state.
CREATE FUNCTION find_existing(queue_key text, ids text[], states text[])
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT number FROM unnest(ids) WITH ORDINALITY AS given (job_id, number)
        WHERE (
            SELECT states IS NULL OR state = ANY (states) FROM job
            WHERE id_key = to_key(job_id) AND queue = queue_key
        )
    );
END $$;

CREATE FUNCTION store_jobs(
    context queue_context, options job_options, ids text[], texts text[], added_at bigint, may_replace boolean
) RETURNS insertion LANGUAGE plpgsql AS $$
DECLARE
    start_index bigint := 1;
    end_index bigint;
    part insertion;
    outcome insertion := ('{}'::text[], NULL::text[]);
BEGIN
    IF NOT may_replace THEN
        RETURN insert_jobs(context, options, ids, texts, added_at, NULL);
    END IF;
    PERFORM require_exclusive(context); -- Two inserts of the same ids in different orders would deadlock.
    FOREACH end_index IN ARRAY
        find_existing(context.queue, ids, '{failed,cancelled}') || (cardinality(ids) + 1)::bigint
    LOOP
        IF start_index < end_index THEN
            part := insert_jobs(
                context, options, ids[start_index:end_index - 1], texts[start_index:end_index - 1],
                added_at, NULL
            );
            outcome := (outcome.existing_ids || part.existing_ids, outcome.events || part.events);
        END IF;
        EXIT WHEN end_index > cardinality(ids);
        outcome.events := outcome.events
            || replace_job(
                context, lock_job(context, ids[end_index]), options, texts[end_index], added_at, NULL
            );
        start_index := end_index + 1;
    END LOOP;
    RETURN outcome;
END $$;

CREATE FUNCTION add_jobs(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    outcome insertion := store_jobs(
        context, jsonb_populate_record(NULL::job_options, request -> 'options'), to_array(request -> 'ids'),
        to_array(request -> 'texts'), context.now, (request -> 'may_replace')::boolean
    );
BEGIN
    RETURN (json_build_array(context.now, outcome.existing_ids)::text, outcome.events);
END $$;

CREATE FUNCTION add_children(context queue_context, parent job_row, children jsonb)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    options job_options := jsonb_populate_record(NULL::job_options, children -> 'options');
    ids text[] := to_array(children -> 'ids');
    texts text[] := to_array(children -> 'texts');
    added_count integer := 0;
    start_index bigint := 1;
    end_index bigint;
    existing job_row;
    entries text[];
    events text[];
BEGIN
    FOREACH end_index IN ARRAY find_existing(context.queue, ids, NULL) || (cardinality(ids) + 1)::bigint LOOP
        IF start_index < end_index THEN
            added_count := added_count + end_index - start_index;
            events := events || (insert_jobs(
                context, options, ids[start_index:end_index - 1], texts[start_index:end_index - 1],
                context.now, parent.id
            )).events;
        END IF;
        EXIT WHEN end_index > cardinality(ids);
        start_index := end_index + 1;
        existing := lock_job(context, ids[end_index]);
        IF existing.parent_id = parent.id AND existing.sequence > parent.sequence THEN
            events := events || restart_job(context, existing);
        ELSIF existing.state IN ('failed', 'cancelled') THEN
            added_count := added_count + 1;
            events := events || replace_job(
                context, existing, options, texts[end_index], context.now, parent.id
            );
        ELSIF existing.state = 'completed' THEN
            entries := entries || format_child_entry(
                existing.id, 'completed',
                (SELECT result FROM job WHERE id_key = existing.id_key AND queue = context.queue)
            );
        ELSE
            entries := entries || format_child_entry(existing.id, 'taken');
        END IF;
    END LOOP;
    IF entries IS NOT NULL THEN
        events := events || append_entries(context, parent.id_key, 'child', entries);
    END IF;
    RETURN events || add_child_progress(context, lock_job(context, parent.id), added_count, 0);
END $$;
