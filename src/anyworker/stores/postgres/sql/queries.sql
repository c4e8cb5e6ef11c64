-- Reading jobs. A STABLE function has one snapshot for all its statements.

CREATE FUNCTION encode_number(number bigint) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce(number::text, 'null')
$$;

CREATE FUNCTION encode_text(value text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce(to_json(value)::text, 'null')
$$;

-- The fields of `JobRecord` up to `errors`, in order. `json_build_array` would take three times as long.
CREATE FUNCTION encode_job(target job, has_data boolean, has_result boolean, has_errors boolean)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT '[' || concat_ws(
        ',', encode_text(target.id), encode_text(target.type), encode_text(target.state),
        target.priority, target.sequence, target.attempts, target.max_attempts, target.run_count,
        target.expiry_count, encode_number(target.timeout_ms), encode_text(target.concurrency_key),
        encode_text(target.headers), encode_text(target.parent_id), target.created_at, target.due_at,
        encode_number(target.started_at), encode_number(target.finished_at), (target.token IS NOT NULL)::text,
        encode_text(target.progress), target.history_length, target.child_count, target.child_permille,
        encode_text(CASE WHEN has_data THEN target.data END),
        encode_text(CASE WHEN has_result THEN target.result END),
        coalesce(to_json(CASE WHEN has_errors THEN target.errors END), 'null')
    ) || ']'
$$;

-- For a prefix of `job_keys`, each record or "null". A history follows the other fields.
CREATE FUNCTION read_jobs(context queue_context, job_keys text[], parts jsonb)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    job_key text;
    stored record;
    history record;
    size bigint := 0;
    records text[] := '{}';
BEGIN
    FOREACH job_key IN ARRAY job_keys LOOP
        SELECT
            sequence, history_length,
            encode_job(job, parts ? 'data', parts ? 'result', parts ? 'errors') AS json,
            CASE WHEN parts ? 'data' THEN coalesce(octet_length(data), 0) ELSE 0 END
                + CASE WHEN parts ? 'result' THEN coalesce(octet_length(result), 0) ELSE 0 END
                + CASE WHEN parts ? 'errors' THEN get_errors_size(errors) ELSE 0 END AS size
        INTO stored FROM job WHERE id_key = job_key AND queue = context.queue;
        IF parts ? 'history' AND stored.history_length > 0 THEN
            SELECT
                coalesce(json_agg(json_build_array(kind, text) ORDER BY entry_index), '[]') AS json,
                coalesce(sum(octet_length(text)), 0) AS size
            INTO history FROM job_history WHERE sequence = stored.sequence;
            stored.json := left(stored.json, -1) || ',' || history.json || ']';
            size := size + history.size;
        END IF;
        records := records || coalesce(stored.json, 'null');
        size := size + coalesce(stored.size, 0);
        EXIT WHEN size > {{MAX_REPLY_BYTES}};
    END LOOP;
    RETURN records;
END $$;

CREATE FUNCTION join_json(items text[]) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT '[' || coalesce(array_to_string(items, ','), '') || ']'
$$;

CREATE FUNCTION get_jobs(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql STABLE AS $$
DECLARE
    job_keys text[] := ARRAY(SELECT to_key(id) FROM jsonb_array_elements_text(request -> 'ids') AS id);
BEGIN
    RETURN (join_json(read_jobs(context, job_keys, request -> 'parts')), NULL::text[]);
END $$;

CREATE FUNCTION list_subsets(state text) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN state = 'waiting' THEN ARRAY[state, 'waiting blocked']
        WHEN state IN ('completed', 'cancelled')
            THEN ARRAY[state, state || ' kept', state || ' exempt', state || ' leased']
        ELSE ARRAY[state] END
$$;

-- With one index lookup for each type.
CREATE FUNCTION list_type_keys(context queue_context, job_subset text)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_key text := '';
    type_keys text[];
BEGIN
    LOOP
        SELECT type_key INTO last_key FROM job_row
        WHERE queue = context.queue AND state <> 'running' AND subset = job_subset AND type_key > last_key
        ORDER BY type_key LIMIT 1;
        EXIT WHEN NOT FOUND;
        type_keys := type_keys || last_key;
    END LOOP;
    RETURN type_keys;
END $$;

-- The keys of the first jobs of `subsets` that follow `after`. It merges the index range of each type.
CREATE FUNCTION scan_jobs(
    context queue_context, subsets text[], max_count bigint, job_type text DEFAULT NULL,
    after job_position DEFAULT NULL, is_descending boolean DEFAULT false, max_rank bigint DEFAULT 2 ^ 62
) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    direction integer := CASE WHEN is_descending THEN -1 ELSE 1 END;
    after_rank bigint := coalesce(after.rank, CASE WHEN is_descending THEN max_rank ELSE -1 END);
    after_sequence bigint := coalesce(after.sequence, 0);
BEGIN
    IF subsets = '{running}' THEN
        RETURN ARRAY(
            SELECT id_key FROM (
                SELECT * FROM job_row WHERE queue = context.queue AND lease_end >= context.timer_floor
                ORDER BY lease_end OFFSET 0
            ) AS leased
            WHERE state = 'running' AND type = coalesce(job_type, type)
                AND (rank * direction, sequence * direction)
                    > (after_rank * direction, after_sequence * direction)
            ORDER BY rank * direction, sequence * direction LIMIT max_count
        );
    END IF;
    RETURN ARRAY(
        SELECT id_key
        FROM unnest(subsets) AS job_subset,
            unnest(CASE WHEN job_type IS NULL THEN list_type_keys(context, job_subset)
                ELSE ARRAY[to_key(job_type)] END) AS job_type_key,
            LATERAL ((
                SELECT id_key, rank, sequence FROM job_row
                WHERE NOT is_descending AND queue = context.queue AND state <> 'running'
                    AND subset = job_subset
                    AND type_key = job_type_key AND (rank, sequence) > (after_rank, after_sequence)
                    AND rank <= max_rank
                ORDER BY rank, sequence LIMIT max_count
            ) UNION ALL (
                SELECT id_key, rank, sequence FROM job_row
                WHERE is_descending AND queue = context.queue AND state <> 'running' AND subset = job_subset
                    AND type_key = job_type_key AND (rank, sequence) < (after_rank, after_sequence)
                ORDER BY rank DESC, sequence DESC LIMIT max_count
            )) AS candidate
        ORDER BY rank * direction, sequence * direction LIMIT max_count
    );
END $$;

CREATE FUNCTION list_jobs(context queue_context, request jsonb) RETURNS reply LANGUAGE plpgsql STABLE AS $$
DECLARE
    job_keys text[] := scan_jobs(
        context, list_subsets(request ->> 'state'), (request ->> 'limit')::bigint, request ->> 'type',
        (request #>> '{after,rank}', request #>> '{after,sequence}')::job_position,
        (request -> 'is_descending')::boolean
    );
    records text[] := read_jobs(context, job_keys, request -> 'parts');
BEGIN
    RETURN (
        join_json(ARRAY[join_json(records), (cardinality(records) < cardinality(job_keys))::text]),
        NULL::text[]
    );
END $$;

CREATE FUNCTION read_history(target job_row, start_index bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    entries json;
BEGIN
    SELECT coalesce(json_agg(json_build_array(kind, text)), '[]') INTO entries FROM (
        SELECT kind, text,
            sum(octet_length(text)) OVER (ORDER BY entry_index) - octet_length(text) AS start_size
        FROM job_history WHERE sequence = target.sequence AND entry_index >= start_index
        ORDER BY entry_index LIMIT {{MAX_HISTORY_PAGE_LENGTH}}
    ) AS page WHERE start_size <= {{MAX_REPLY_BYTES}};
    RETURN json_build_array(entries, target.history_length);
END $$;

CREATE FUNCTION count_subsets(context queue_context, subsets text[])
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(delta), 0) FROM job_count
        WHERE queue = context.queue AND number >= context.count_floor AND subset = ANY (subsets)
    );
END $$;
