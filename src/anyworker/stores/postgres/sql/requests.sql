-- The procedures that the driver calls. They commit before they reply, so a frozen client holds no lock.

CREATE FUNCTION execute_request(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql AS $$
BEGIN
    CASE request ->> 'operation'
        WHEN 'AddJobs' THEN RETURN add_jobs(context, request);
        WHEN 'SettleAndClaim' THEN RETURN settle_and_claim(context, request);
        WHEN 'SyncHistory' THEN RETURN sync_history(context, request);
        WHEN 'GetJobs' THEN RETURN get_jobs(context, request);
        WHEN 'UpdateJob' THEN RETURN update_job(context, request);
        WHEN 'RenewLeases' THEN RETURN renew_leases(context, request);
        WHEN 'SendSignal' THEN RETURN send_signal(context, request);
        WHEN 'ListJobs' THEN RETURN list_jobs(context, request);
        WHEN 'CountJobs' THEN RETURN count_jobs(context);
        WHEN 'CancelJob' THEN RETURN cancel_job(context, request);
        WHEN 'RetryJob' THEN RETURN retry_job(context, request);
        WHEN 'RemoveJob' THEN RETURN remove_job(context, request);
        WHEN 'PurgeJobs' THEN RETURN purge_jobs(context, request);
        WHEN 'PruneJobs' THEN RETURN prune_jobs(context, request);
        WHEN 'SetPaused' THEN RETURN set_paused(context, request);
        WHEN 'ListQueues' THEN RETURN list_queues();
        WHEN 'SwapMetadata' THEN RETURN swap_metadata(context, request);
        WHEN 'GetTransactionStatus' THEN RETURN get_transaction_status(request);
    END CASE;
END $$;

-- The result covers a prefix of `requests`, which is empty while staged jobs remain.
CREATE FUNCTION execute_locked(queue_name text, requests jsonb, is_exclusive boolean)
RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    queue_key text := to_key(queue_name);
    state record;
    context queue_context;
    adoption record;
    request jsonb;
    outcome reply;
    size bigint := 0;
    results text[];
    events text[];
BEGIN
    IF is_exclusive THEN
        PERFORM pg_advisory_xact_lock(get_lock_id(queue_key));
    ELSE
        PERFORM pg_advisory_xact_lock_shared(get_lock_id(queue_key));
    END IF;
    SELECT
        (
            queue_key, queue_name, read_clock(), is_exclusive, coalesce(is_paused, false),
            coalesce(maintained_at, 0), coalesce(timer_floor, 0), coalesce(count_floor, 0), count_ceiling
        )::queue_context AS context,
        (SELECT true FROM staged_addition WHERE queue = queue_key ORDER BY number LIMIT 1) AS has_staged
    INTO state FROM (SELECT) AS always LEFT JOIN queue_status ON queue = queue_key;
    context := state.context;
    -- An idle queue needs no maintenance, unless the clock has stepped back past its `timer_floor`.
    IF context.now - context.maintained_at NOT BETWEEN 0 AND {{MAINTENANCE_INTERVAL_MS}} THEN
        PERFORM FROM job_count
        WHERE queue = queue_key AND number > context.count_ceiling ORDER BY number LIMIT 1;
        IF FOUND OR context.now < context.maintained_at THEN
            PERFORM require_exclusive(context);
            context := maintain_queue(context);
        END IF;
    END IF;
    IF state.has_staged THEN
        PERFORM require_exclusive(context);
        adoption := adopt_staged(context);
        events := adoption.events;
        IF NOT adoption.is_done THEN
            RETURN (join_json(results), events);
        END IF;
    END IF;
    FOR request_index IN 0 .. jsonb_array_length(requests) - 1 LOOP
        request := requests -> request_index;
        outcome := execute_request(context, request);
        results := results || outcome.result;
        events := events || outcome.events;
        size := size + octet_length(outcome.result);
        -- These two change what a later request must see: the context, and which jobs are staged.
        EXIT WHEN size > {{MAX_REPLY_BYTES}}
            OR request ->> 'operation' IN ('SetPaused', 'GetTransactionStatus');
    END LOOP;
    RETURN (join_json(results), events);
END $$;

CREATE FUNCTION execute_requests(queue_name text, requests jsonb)
RETURNS reply LANGUAGE plpgsql {{SETTINGS}} AS $$
BEGIN
    RETURN execute_locked(queue_name, requests, false);
EXCEPTION WHEN SQLSTATE 'AW001' OR deadlock_detected THEN -- The rollback has released the shared lock.
    RETURN execute_locked(queue_name, requests, true);
END $$;

CREATE PROCEDURE run_requests(
    queue_name text, jobs_channel text, work_channel text, requests jsonb, INOUT results text
) LANGUAGE plpgsql AS $$
DECLARE
    outcome {{SCHEMA}}.reply;
    event text;
    work_events text[];
BEGIN
    -- Each statement needs a new snapshot, with the changes of those that held the lock before.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    outcome := {{SCHEMA}}.execute_requests(queue_name, requests);
    results := outcome.result;
    -- A NOTIFY holds a server-wide lock throughout its commit, so it must not share one
    -- that waits for the disk.
    COMMIT;
    IF cardinality(outcome.events) > 0 THEN
        PERFORM {{SCHEMA}}.notify_events(jobs_channel, outcome.events);
        FOREACH event IN ARRAY outcome.events LOOP
            IF split_part(event, '"', 2) IN ({{WORK_EVENTS}}) THEN
                work_events := work_events || event;
            END IF;
        END LOOP;
        IF work_events IS NOT NULL THEN
            PERFORM {{SCHEMA}}.notify_events(work_channel, work_events);
        END IF;
        COMMIT;
    END IF;
END $$;

CREATE PROCEDURE publish_payloads(channel text, payloads jsonb, INOUT results text) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify(channel, payload) FROM jsonb_array_elements_text(payloads) AS payload;
END $$;
