-- Changes of a job's state, with their effects on its concurrency key, history, ancestors and descendants.
-- Each function returns its events. All need the exclusive lock, except `append_entries` for a step.

CREATE TYPE child_change AS (parent_id text, sequence bigint, permille_delta integer, entry text);

-- All its fields are NULL if there is no such job.
CREATE FUNCTION lock_job(context queue_context, job_id text, OUT target job_row) LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO target FROM job_row WHERE id_key = to_key(job_id) AND queue = context.queue FOR UPDATE;
END $$;

CREATE FUNCTION get_permille(target job_row) RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN target.finished_at IS NOT NULL THEN 1000
        WHEN target.child_count > 0 THEN (target.child_permille / target.child_count)::integer
        ELSE target.own_permille END
$$;

CREATE FUNCTION should_wake(target job_row) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT target.read_length IS NOT NULL
        AND (target.history_length >= target.wake_length OR target.urgent_length > target.read_length) IS TRUE
$$;

CREATE FUNCTION format_child_entry(job_id text, state text, detail text DEFAULT NULL)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT job_id || ' ' || state || ' ' || coalesce(detail, '')
$$;

-- The owner of the key, or else the job that is to take over.
CREATE FUNCTION find_key_head(context queue_context, key_name text, OUT head job_row) LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO head FROM job_row
    WHERE queue = context.queue AND to_key(concurrency_key) = to_key(key_name) AND concurrency_key IS NOT NULL
        AND (finished_at IS NULL OR (token IS NOT NULL AND NOT is_blocked))
    ORDER BY is_blocked, sequence LIMIT 1;
END $$;

CREATE FUNCTION has_owner(context queue_context, key_name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN key_name IS NOT NULL AND (find_key_head(context, key_name)).is_blocked IS FALSE;
END $$;

CREATE FUNCTION assign_owners(context queue_context, key_names text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    key_name text;
    head job_row;
    events text[];
BEGIN
    FOREACH key_name IN ARRAY coalesce(array_remove(key_names, NULL), '{}') LOOP
        head := find_key_head(context, key_name);
        CONTINUE WHEN head.is_blocked IS NOT TRUE;
        UPDATE job SET is_blocked = false WHERE id_key = head.id_key AND queue = context.queue;
        IF head.state = 'waiting' THEN
            PERFORM move_count(context, head.subset, 'waiting', 1);
            PERFORM lower_floor(context, head.type_key, head.rank, head.sequence);
        END IF;
        events := events || format_event('released', head.id, head.type);
    END LOOP;
    RETURN events;
END $$;

-- Stores the state and the lease of `target`, whose `subset` is still the stored one.
-- `event_name` may be NULL.
CREATE FUNCTION save_job(context queue_context, target job_row, event_name text)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    old_subset text := target.subset;
    events text[] := array_remove(ARRAY[format_event(event_name, target.id, target.type)], NULL);
BEGIN
    PERFORM require_exclusive(context);
    UPDATE job_row SET
        state = target.state, attempts = target.attempts, run_count = target.run_count,
        expiry_count = target.expiry_count, token = target.token, lease_end = target.lease_end,
        is_revoked = target.is_revoked, is_isolated = target.is_isolated, is_blocked = target.is_blocked,
        due_at = target.due_at, finished_at = target.finished_at,
        read_length = target.read_length, wake_length = target.wake_length
    WHERE id_key = target.id_key AND queue = context.queue RETURNING * INTO target;
    PERFORM move_count(context, old_subset, target.subset, 1);
    IF target.subset = 'waiting' THEN
        PERFORM lower_floor(context, target.type_key, target.rank, target.sequence);
    ELSIF target.concurrency_key IS NOT NULL AND target.finished_at IS NOT NULL AND target.token IS NULL THEN
        events := events || assign_owners(context, ARRAY[target.concurrency_key]);
    END IF;
    RETURN events;
END $$;

CREATE FUNCTION append_entries(context queue_context, job_key text, entry_kind text, texts text[])
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    entry_count integer := cardinality(texts);
    urgent_count integer := CASE WHEN entry_kind = 'signal' THEN entry_count END;
    target job_row;
BEGIN
    IF entry_kind = 'child' THEN
        SELECT max(number) INTO urgent_count FROM unnest(texts) WITH ORDINALITY AS entry (text, number)
        WHERE split_part(text, ' ', 2) <> 'completed';
    END IF;
    UPDATE job_row SET
        history_length = history_length + entry_count,
        step_count = step_count + CASE WHEN entry_kind = 'step' THEN entry_count ELSE 0 END,
        urgent_length = coalesce(history_length + urgent_count, urgent_length)
    WHERE id_key = job_key AND queue = context.queue RETURNING * INTO target;
    INSERT INTO job_history
    SELECT target.sequence, target.history_length - entry_count + number - 1, entry_kind, text
    FROM unnest(texts) WITH ORDINALITY AS entry (text, number);
    IF target.state = 'running' AND entry_kind IN ('child', 'signal') THEN
        RETURN ARRAY[format_event('appended', target.id, target.type)];
    ELSIF target.state = 'delayed' AND should_wake(target) THEN
        target.state := 'waiting';
        target.due_at := context.now;
        RETURN save_job(context, target, 'released');
    END IF;
    RETURN NULL;
END $$;

-- Passes the resulting change of the job's permille on to its ancestors.
CREATE FUNCTION add_child_progress(context queue_context, target job_row, added_count integer, delta bigint)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    previous_permille integer;
    child_sequence bigint;
    events text[];
BEGIN
    WHILE added_count <> 0 OR delta <> 0 LOOP
        previous_permille := get_permille(target);
        UPDATE job_row SET child_count = child_count + added_count, child_permille = child_permille + delta
        WHERE id_key = target.id_key AND queue = context.queue RETURNING * INTO target;
        added_count := 0;
        delta := get_permille(target) - previous_permille;
        EXIT WHEN delta = 0;
        events := events || format_event('progress', target.id, target.type);
        EXIT WHEN target.parent_id IS NULL;
        child_sequence := target.sequence;
        target := lock_job(context, target.parent_id);
        EXIT WHEN (target.sequence < child_sequence) IS NOT TRUE;
    END LOOP;
    RETURN events;
END $$;

-- The children of one parent share its updates.
CREATE FUNCTION update_parents(context queue_context, changes child_change[])
RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    family record;
    parent job_row;
    entries text[];
    delta bigint;
    events text[];
BEGIN
    PERFORM require_exclusive(context);
    FOR family IN
        SELECT parent_id, array_agg(changes_row ORDER BY ordinality) AS members
        FROM unnest(changes) WITH ORDINALITY,
            LATERAL (SELECT (parent_id, sequence, permille_delta, entry)::child_change) AS each (changes_row)
        GROUP BY parent_id
    LOOP
        parent := lock_job(context, family.parent_id);
        SELECT array_agg(entry) FILTER (WHERE entry IS NOT NULL), coalesce(sum(permille_delta), 0)
        INTO entries, delta FROM unnest(family.members) WHERE sequence > parent.sequence;
        IF entries IS NOT NULL AND parent.state <> 'completed' THEN
            events := events || append_entries(context, parent.id_key, 'child', entries);
        END IF;
        events := events || add_child_progress(context, parent, 0, delta);
    END LOOP;
    RETURN events;
END $$;

CREATE FUNCTION report_change(context queue_context, child job_row, delta integer, entry text DEFAULT NULL)
RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    IF child.parent_id IS NULL OR (delta = 0 AND entry IS NULL) THEN
        RETURN NULL;
    END IF;
    RETURN update_parents(context, ARRAY[(child.parent_id, child.sequence, delta, entry)::child_change]);
END $$;

-- `detail` is for the entry in the parent's history.
CREATE FUNCTION finish_job(context queue_context, target job_row, new_state text, detail text DEFAULT NULL)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    delta integer := 1000 - get_permille(target);
    events text[];
BEGIN
    target.state := new_state;
    target.finished_at := context.now;
    target.is_revoked := target.token IS NOT NULL;
    events := save_job(context, target, new_state);
    IF new_state <> 'completed' AND target.history_length > 0 THEN
        events := events || append_entries(context, target.id_key, 'stop', ARRAY['']);
    END IF;
    RETURN events || report_change(context, target, delta, format_child_entry(target.id, new_state, detail));
END $$;

-- Returns NULL unless the job is failed or cancelled.
CREATE FUNCTION restart_job(context queue_context, target job_row) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    events text[];
BEGIN
    IF (target.state IN ('failed', 'cancelled')) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    IF target.token IS NULL OR target.is_blocked THEN
        target.is_blocked := has_owner(context, target.concurrency_key);
    END IF;
    target.state := CASE WHEN target.token IS NULL THEN 'waiting' ELSE 'running' END;
    target.attempts := 0;
    target.expiry_count := 0;
    target.finished_at := NULL;
    events := save_job(context, target, 'retrying');
    IF target.history_length > 0 THEN
        events := events || append_entries(context, target.id_key, 'retry', ARRAY['']);
    END IF;
    RETURN events || report_change(context, target, get_permille(target) - 1000);
END $$;

-- As `finish_job` for each, but with a constant number of statements for all the children of a job.
CREATE FUNCTION cancel_descendants(context queue_context, root job_row) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    parents job_row[] := CASE WHEN root.child_count > 0 THEN ARRAY[root] END;
    parent_index integer := 1;
    parent job_row;
    child job_row;
    child_keys text[];
    old_subsets text[];
    changes child_change[];
    key_names text[];
    events text[];
    event text;
BEGIN
    WHILE parent_index <= cardinality(parents) LOOP
        parent := parents[parent_index];
        parent_index := parent_index + 1;
        child_keys := NULL;
        old_subsets := NULL;
        changes := NULL;
        FOR child IN
            SELECT * FROM job_row
            WHERE queue = context.queue AND to_key(parent_id) = to_key(parent.id)
                AND sequence > parent.sequence
                AND parent_id IS NOT NULL AND (finished_at IS NULL OR child_count > 0)
            ORDER BY sequence
        LOOP
            IF child.child_count > 0 THEN
                parents := parents || child;
            END IF;
            CONTINUE WHEN child.finished_at IS NOT NULL;
            child_keys := child_keys || child.id_key;
            old_subsets := old_subsets || child.subset;
            key_names := key_names || child.concurrency_key;
            events := events || format_event('cancelled', child.id, child.type);
            changes := changes || (
                parent.id, child.sequence, 1000 - get_permille(child),
                format_child_entry(child.id, 'cancelled')
            )::child_change;
        END LOOP;
        CONTINUE WHEN child_keys IS NULL;
        WITH cancelled AS (
            UPDATE job_row SET
                state = 'cancelled', finished_at = context.now, is_revoked = token IS NOT NULL,
                history_length = history_length + (history_length > 0)::integer
            WHERE id_key = ANY (child_keys) AND queue = context.queue
            RETURNING sequence, history_length, subset
        ), counted AS (
            INSERT INTO job_count (queue, subset, delta)
            SELECT context.queue, subset, count(*) FROM cancelled GROUP BY subset
            UNION ALL
            SELECT context.queue, subset, -count(*) FROM unnest(old_subsets) AS subset GROUP BY subset
        )
        INSERT INTO job_history
        SELECT sequence, history_length - 1, 'stop', '' FROM cancelled WHERE history_length > 0;
        FOREACH event IN ARRAY coalesce(update_parents(context, changes), '{}') LOOP
            events := events || event; -- To append an array would copy `events`.
        END LOOP;
    END LOOP;
    RETURN events || assign_owners(context, ARRAY(SELECT DISTINCT unnest(key_names)));
END $$;

CREATE FUNCTION delete_jobs(context queue_context, job_keys text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    history_sequences bigint[];
    key_names text[];
    changes child_change[];
BEGIN
    IF cardinality(job_keys) = 0 THEN
        RETURN NULL;
    END IF;
    PERFORM require_exclusive(context);
    WITH deleted AS (
        DELETE FROM job_row WHERE id_key = ANY (job_keys) AND queue = context.queue
        RETURNING *, get_permille(job_row) AS permille
    )
    SELECT
        array_agg(sequence) FILTER (WHERE history_length > 0),
        array_agg(DISTINCT concurrency_key) FILTER (WHERE finished_at IS NULL OR token IS NOT NULL),
        array_agg((parent_id, sequence, 1000 - permille, format_child_entry(id, 'cancelled'))::child_change)
            FILTER (WHERE parent_id IS NOT NULL AND finished_at IS NULL)
    INTO history_sequences, key_names, changes FROM deleted;
    DELETE FROM job_history WHERE sequence = ANY (history_sequences);
    RETURN assign_owners(context, key_names) || update_parents(context, changes);
END $$;
