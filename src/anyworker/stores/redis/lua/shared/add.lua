-- Adds a batch of jobs with the same options. A batch has the fields template (a record with the options),
-- delay_ms, headers, parent_id and sequence (the last one used).
-- include: owners delete

local function add_job(batch, id, data)
  local job = decode_record(id, batch.template)
  batch.sequence = batch.sequence + 1
  job.sequence, job.parent_id, job.data_size = batch.sequence, batch.parent_id, #data
  job.created_at, job.due_at = now, now + batch.delay_ms
  if job.key ~= '' then
    job.is_blocked, batch.is_key_owned = (batch.is_key_owned or has_owner(job.key)) and 1 or 0, true
  end
  if job.parent_id ~= '' then replace_entry(nil, build_parent_entry(job)) end
  if batch.headers ~= NONE then
    job.has_texts = 1
    set_part(job, 'headers', batch.headers)
  end
  local count = #data_fields
  data_fields[count + 1], data_fields[count + 2] = id, data
  save(job)
  emit('created', job)
  return job
end

local function replace_job(batch, old, data)
  delete_jobs({ old })
  batch.is_key_owned = false
  local job = add_job(batch, old.id, data)
  if old.token ~= '' then
    job.state, job.token, job.lease_end, job.is_revoked = 'running', old.token, old.lease_end, 1
  end
  assign_owners()
end
