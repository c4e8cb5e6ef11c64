-- A shortcut for the most frequent request: to add one job with a random id, no delay and no concurrency key,
-- whose names are their own keys. It takes half the time of `run_requests`.

-- It returns NULL, with no effect, wherever `execute_locked` would do more than to insert the job.
CREATE FUNCTION insert_plain_job(queue_key text, job_id text, job_data text, options job_options)
RETURNS bigint LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    now_ms bigint := {{SCHEMA}}.read_clock();
BEGIN
    PERFORM pg_advisory_xact_lock_shared({{SCHEMA}}.get_lock_id(queue_key));
    WITH added AS (
        INSERT INTO {{SCHEMA}}.job (
            queue, id_key, id, data, type_key, type, state, is_blocked, created_at, due_at,
            priority, max_attempts, timeout_ms, keep_ms, is_count_exempt, headers
        )
        SELECT
            queue_key, job_id, job_id, job_data, options.type, options.type, 'waiting', false, now_ms, now_ms,
            options.priority, options.max_attempts, options.timeout_ms, options.keep_ms,
            options.is_count_exempt, options.headers
        FROM {{SCHEMA}}.queue_status
        WHERE queue = queue_key AND maintained_at >= now_ms - {{MAINTENANCE_INTERVAL_MS}}
            AND NOT EXISTS (SELECT FROM {{SCHEMA}}.staged_addition WHERE queue = queue_key)
            AND {{MAX_PRIORITY}} - options.priority >= (
                SELECT rank FROM {{SCHEMA}}.waiting_floor WHERE queue = queue_key AND type_key = options.type
            )
        ON CONFLICT DO NOTHING RETURNING 1
    )
    INSERT INTO {{SCHEMA}}.job_count (queue, subset, delta) SELECT queue_key, 'waiting', 1 FROM added;
    RETURN CASE WHEN FOUND THEN now_ms END;
END $$;

-- If `created_at` is NULL, the driver calls `run_requests` instead.
CREATE PROCEDURE add_plain_job(
    queue_key text, jobs_channel text, work_channel text, job_id text, job_data text, options job_options,
    INOUT created_at bigint
) LANGUAGE plpgsql AS $$
DECLARE
    payload text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    created_at := {{SCHEMA}}.insert_plain_job(queue_key, job_id, job_data, options);
    IF created_at IS NOT NULL THEN
        COMMIT;
        payload := '[' || {{SCHEMA}}.format_event('created', job_id, options.type) || ']';
        PERFORM pg_notify(jobs_channel, payload), pg_notify(work_channel, payload);
    END IF;
END $$;
