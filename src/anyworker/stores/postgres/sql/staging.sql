-- Adding jobs through a caller's transaction.

-- It runs in the caller's transaction, at any isolation level, and takes no lock that a request waits for.
CREATE FUNCTION stage_jobs(argument text) RETURNS text LANGUAGE plpgsql {{SETTINGS}} AS $$
DECLARE
    request jsonb := argument;
    queue_key text := to_key(request ->> 'queue');
    all_ids text[] := to_array(request -> 'ids');
    all_texts text[] := to_array(request -> 'texts');
    can_replace boolean := request -> 'may_replace';
    staged_at bigint := read_clock();
    channel text;
BEGIN
    -- Not from store_format, which an earlier snapshot of the caller cannot see. A copy of the database
    -- has the same id, under another name.
    IF request ->> 'schema_id' <> '{{SCHEMA_ID}} ' || current_database() THEN
        RETURN json_build_object('missing_schema_id', request ->> 'schema_id');
    END IF;
    -- Also the ids that exist: the caller's snapshot may be stale, and such a job may fail before the commit.
    -- A row is adopted in one transaction, so its size is bounded.
    FOR first_index IN 1 .. cardinality(all_ids) BY {{MAX_ADOPTED_COUNT}} LOOP
        INSERT INTO staged_addition (created_at, may_replace, queue, name, options, ids, texts) VALUES (
            staged_at, can_replace, queue_key, request ->> 'queue',
            jsonb_populate_record(NULL::job_options, request -> 'options'),
            all_ids[first_index:first_index + {{MAX_ADOPTED_COUNT}} - 1],
            all_texts[first_index:first_index + {{MAX_ADOPTED_COUNT}} - 1]
        );
    END LOOP;
    FOREACH channel IN ARRAY to_array(request -> 'channels') LOOP
        PERFORM notify_events(channel, ARRAY[format_event('released', '', '')]);
    END LOOP;
    RETURN json_build_object(
        'created_at', staged_at,
        'existing_ids', ARRAY(
            SELECT id FROM unnest(all_ids) WITH ORDINALITY AS given (id, number)
            WHERE number IN (SELECT unnest(find_existing(
                queue_key, all_ids, CASE WHEN can_replace THEN '{delayed,waiting,running,completed}'::text[] END
            )))
        ),
        'transaction_id', pg_current_xact_id()::text
    );
END $$;

-- Turns committed additions into jobs. It stops at a limit, so that a backlog takes many short transactions.
CREATE FUNCTION adopt_staged(context queue_context, OUT is_done boolean, OUT events text[])
LANGUAGE plpgsql AS $$
DECLARE
    addition record;
    staged staged_addition;
    job_count integer := 0;
BEGIN
    FOR addition IN
        SELECT ctid FROM staged_addition WHERE queue = context.queue
        ORDER BY number LIMIT {{MAX_ADOPTED_COUNT}}
    LOOP
        DELETE FROM staged_addition WHERE ctid = addition.ctid RETURNING * INTO staged;
        events := events || (store_jobs(
            context, staged.options, staged.ids, staged.texts, staged.created_at, staged.may_replace
        )).events;
        job_count := job_count + cardinality(staged.ids);
        EXIT WHEN job_count >= {{MAX_ADOPTED_COUNT}};
    END LOOP;
    is_done := job_count < {{MAX_ADOPTED_COUNT}};
END $$;

CREATE FUNCTION get_transaction_status(request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    transaction_id xid8 := request ->> 'transaction_id';
    status text := 'aborted';
BEGIN
    BEGIN
        status := coalesce(pg_xact_status(transaction_id), 'committed');
    EXCEPTION WHEN invalid_parameter_value THEN
        NULL; -- The id is in the future: a crash has lost the transaction.
    END;
    -- A commit is recorded before it becomes visible.
    IF status = 'committed' AND NOT pg_visible_in_snapshot(transaction_id, pg_current_snapshot()) THEN
        status := 'in progress';
    END IF;
    RETURN (to_json(status)::text, NULL::text[]);
END $$;
