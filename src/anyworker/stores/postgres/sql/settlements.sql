-- The end of a lease: its settlement or its expiry.

CREATE FUNCTION end_lease(target job_row) RETURNS job_row LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    target.state := CASE WHEN target.state = 'running' THEN 'waiting' ELSE target.state END;
    target.token := NULL;
    target.lease_end := NULL;
    target.is_revoked := false;
    target.is_isolated := false;
    target.read_length := NULL;
    RETURN target;
END $$;

CREATE FUNCTION end_revoked_lease(context queue_context, target job_row) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN save_job(context, end_lease(target), CASE WHEN target.state = 'running' THEN 'released' END);
END $$;

CREATE FUNCTION append_error(target job_row, error text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE job SET errors = errors[cardinality(errors) + 2 - {{MAX_ERROR_COUNT}}:] || error
    WHERE id_key = target.id_key AND queue = target.queue;
END $$;

CREATE FUNCTION settle_job(context queue_context, target job_row, settlement jsonb)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    outcome text := settlement ->> 'outcome';
    error text := settlement ->> 'error';
    delay_ms bigint := settlement ->> 'delay_ms';
    events text[];
BEGIN
    PERFORM require_exclusive(context);
    IF target.is_revoked THEN
        RETURN end_revoked_lease(context, target);
    END IF;
    target := end_lease(target);
    IF error IS NOT NULL THEN
        PERFORM append_error(target, error);
    END IF;
    IF (settlement -> 'clears_history')::boolean AND target.history_length > 0 THEN
        DELETE FROM job_history WHERE sequence = target.sequence;
        UPDATE job SET history_length = 0, step_count = 0, urgent_length = 0
        WHERE id_key = target.id_key AND queue = context.queue;
        target.history_length := 0;
        target.urgent_length := 0;
    END IF;
    IF outcome IN ('retry', 'release', 'unclaim', 'suspend') THEN
        target.attempts := target.attempts - 1;
    END IF;
    IF outcome IN ('release', 'unclaim') THEN
        target.run_count := target.run_count - (outcome = 'unclaim')::integer;
        RETURN save_job(context, target, 'released');
    END IF;
    target.expiry_count := 0;
    IF outcome = 'complete' THEN
        UPDATE job SET result = settlement ->> 'result'
        WHERE id_key = target.id_key AND queue = context.queue;
        RETURN finish_job(context, target, 'completed', settlement ->> 'result');
    ELSIF outcome = 'drop' THEN
        events := finish_job(context, target, 'cancelled');
        RETURN events || cancel_descendants(context, target);
    ELSIF outcome = 'fail' AND (delay_ms IS NULL OR target.attempts >= target.max_attempts) THEN
        RETURN finish_job(context, target, 'failed', error);
    ELSIF outcome = 'suspend' THEN
        target.read_length := coalesce(settlement ->> 'read_length', '0');
        target.wake_length := settlement ->> 'wake_length';
        delay_ms := CASE WHEN should_wake(target) THEN 0 ELSE delay_ms END;
        target.state := CASE WHEN delay_ms = 0 THEN 'waiting' ELSE 'delayed' END;
        target.due_at := coalesce(context.now + delay_ms, {{NEVER}});
        RETURN save_job(context, target, CASE WHEN delay_ms IS NOT NULL THEN 'released' END);
    ELSIF delay_ms > 0 THEN
        target.state := 'delayed';
        target.due_at := context.now + delay_ms;
    END IF;
    RETURN save_job(context, target, 'retrying');
END $$;

-- As `settle_job` for each, in one UPDATE. The jobs have valid leases and no children.
CREATE FUNCTION complete_jobs(
    context queue_context, job_keys text[], results text[], key_names text[], changes child_change[]
) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    result_by_key jsonb := jsonb_object(job_keys, results);
    moved record;
BEGIN
    IF key_names IS NOT NULL OR changes IS NOT NULL THEN
        PERFORM require_exclusive(context);
    END IF;
    -- The token is NULL if a repeat of this request has overtaken it.
    FOR moved IN
        WITH completed AS (
            UPDATE job SET
                state = 'completed', finished_at = context.now, result = result_by_key ->> id_key,
                token = NULL, lease_end = NULL, is_isolated = false, expiry_count = 0, read_length = NULL
            WHERE id_key = ANY (job_keys) AND queue = context.queue AND token IS NOT NULL
            RETURNING get_subset('completed', false, NULL, keep_ms, is_count_exempt) AS subset
        )
        SELECT subset, count(*) FROM completed GROUP BY subset
    LOOP
        PERFORM move_count(context, 'running', moved.subset, moved.count);
    END LOOP;
    RETURN assign_owners(context, key_names) || update_parents(context, changes);
END $$;

-- The result is the refused ids. Consecutive plain completions, the ordinary case, share one UPDATE.
CREATE FUNCTION settle_jobs(context queue_context, settlements jsonb) RETURNS reply LANGUAGE plpgsql AS $$
DECLARE
    item record;
    target job_row;
    has_dropped boolean := false; -- A drop may revoke leases that the query has found valid.
    seen_keys text[] := '{}';
    job_keys text[];
    results text[];
    key_names text[];
    changes child_change[];
    refused_ids text[] := '{}';
    events text[];
BEGIN
    FOR item IN
        SELECT settlement, stored.* FROM jsonb_array_elements(settlements) AS settlement LEFT JOIN LATERAL (
            SELECT id_key, id, type, sequence, concurrency_key, parent_id, own_permille,
                token = settlement ->> 'token' AND NOT is_revoked AND child_count = 0
                    AND settlement ->> 'outcome' = 'complete' AND NOT settlement ? 'error'
                    AND NOT (settlement -> 'clears_history')::boolean AS is_plain
            FROM job WHERE id_key = to_key(settlement ->> 'id') AND queue = context.queue OFFSET 0
        ) AS stored ON true
    LOOP
        IF item.is_plain AND NOT has_dropped AND item.id_key <> ALL (seen_keys) THEN
            job_keys := job_keys || item.id_key;
            results := results || (item.settlement ->> 'result');
            events := events || format_event('completed', item.id, item.type);
            IF item.concurrency_key IS NOT NULL THEN
                key_names := key_names || item.concurrency_key;
            END IF;
            IF item.parent_id IS NOT NULL THEN
                changes := changes || (
                    item.parent_id, item.sequence, 1000 - item.own_permille,
                    format_child_entry(item.id, 'completed', item.settlement ->> 'result')
                )::child_change;
            END IF;
        ELSE
            IF job_keys IS NOT NULL THEN
                events := events || complete_jobs(context, job_keys, results, key_names, changes);
                SELECT NULL, NULL, NULL, NULL INTO job_keys, results, key_names, changes;
            END IF;
            target := lock_job(context, item.settlement ->> 'id');
            IF target.token = item.settlement ->> 'token' THEN
                events := events || settle_job(context, target, item.settlement);
                has_dropped := has_dropped OR item.settlement ->> 'outcome' = 'drop';
            ELSE
                refused_ids := refused_ids || (item.settlement ->> 'id');
            END IF;
        END IF;
        seen_keys := seen_keys || coalesce(item.id_key, '');
    END LOOP;
    IF job_keys IS NOT NULL THEN
        events := events || complete_jobs(context, job_keys, results, key_names, changes);
    END IF;
    RETURN (to_json(refused_ids)::text, events);
END $$;

CREATE FUNCTION expire_lease(context queue_context, target job_row) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    was_isolated boolean := target.is_isolated;
BEGIN
    IF target.is_revoked THEN
        RETURN end_revoked_lease(context, target);
    END IF;
    target := end_lease(target);
    target.expiry_count := target.expiry_count + 1;
    IF NOT was_isolated THEN
        target.attempts := target.attempts - 1;
        RETURN save_job(context, target, 'released');
    END IF;
    PERFORM append_error(target, {{EXPIRY_ERROR}});
    IF target.attempts >= target.max_attempts OR target.expiry_count > target.max_attempts THEN
        target.attempts := target.max_attempts;
        RETURN finish_job(context, target, 'failed', {{EXPIRY_ERROR}});
    END IF;
    RETURN save_job(context, target, 'retrying');
END $$;
