-- It runs under the exclusive lock, so that no change is in progress below the bounds that it sets.

-- Sums up the rows of job_count, advances the lower bounds of scans, and deletes expired rate windows.
CREATE FUNCTION maintain_queue(context queue_context) RETURNS queue_context LANGUAGE plpgsql AS $$
DECLARE
    bound waiting_floor;
    head job_position;
    timers record := read_timers(context, context.now);
BEGIN
    WITH deleted AS (
        DELETE FROM job_count WHERE queue = context.queue AND number >= context.count_floor RETURNING *
    ), inserted AS (
        INSERT INTO job_count (queue, subset, delta)
        SELECT context.queue, subset, sum(delta) FROM deleted GROUP BY subset HAVING sum(delta) <> 0
        RETURNING number
    )
    SELECT coalesce(min(number), context.count_floor), coalesce(max(number), context.count_ceiling)
    INTO context.count_floor, context.count_ceiling FROM inserted;
    FOR bound IN SELECT * FROM waiting_floor WHERE queue = context.queue LOOP
        SELECT rank, sequence INTO head FROM job_row
        WHERE queue = context.queue AND state <> 'running' AND subset = 'waiting'
            AND type_key = bound.type_key
            AND (rank, sequence) >= (bound.rank, bound.sequence)
        ORDER BY rank, sequence LIMIT 1;
        IF NOT FOUND THEN
            DELETE FROM waiting_floor WHERE queue = context.queue AND type_key = bound.type_key;
        ELSIF head <> (bound.rank, bound.sequence)::job_position THEN
            UPDATE waiting_floor SET rank = head.rank, sequence = head.sequence
            WHERE queue = context.queue AND type_key = bound.type_key;
        END IF;
    END LOOP;
    DELETE FROM rate_window WHERE queue = context.queue AND expires_at <= context.now;
    context.timer_floor := least(context.now, timers.delay_end, timers.lease_end);
    context.maintained_at := context.now;
    UPDATE queue_status SET
        maintained_at = context.now, timer_floor = context.timer_floor,
        count_floor = context.count_floor, count_ceiling = context.count_ceiling
    WHERE queue = context.queue;
    RETURN context;
END $$;
