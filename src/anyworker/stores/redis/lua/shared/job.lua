-- A job's record, and the index entries that follow from it. A script changes a job's fields and calls
-- `save`, and `commit` then writes all saved jobs with one command for each key.
-- include: layout

local function is_finished(state) return state == 'completed' or state == 'failed' or state == 'cancelled' end
local function is_stopped(state) return state == 'failed' or state == 'cancelled' end

-- Inherited, so that other jobs have smaller tables.
local WORKFLOW_DEFAULTS = { __index = {
  history_count = 0, step_count = 0, urgent_length = 0, read_length = 0, wake_length = 0,
  child_count = 0, child_permille = 0, permille = 0,
} }

-- Returns nil if the record is missing or damaged.
local function decode_record(id, record)
  local is_read, sequence, data_size, created_at, due_at, expiry_count, error_count,
    has_texts, is_count_exempt, is_blocked, is_revoked, is_isolated, keep_ms,
    attempts, run_count, started_at, finished_at, lease_end, priority, max_attempts, timeout_ms,
    key, state, token, job_type, parent_id, end_offset = pcall(unpack_struct, RECORD, record)
  if not is_read then return nil end
  if state ~= 'waiting' and state ~= 'running' and state ~= 'delayed' and not is_finished(state) then
    return nil
  end
  local job = setmetatable({
    id = id, record = record, priority = priority, sequence = sequence, attempts = attempts,
    max_attempts = max_attempts, run_count = run_count, expiry_count = expiry_count, timeout_ms = timeout_ms,
    created_at = created_at, due_at = due_at, started_at = started_at, finished_at = finished_at,
    keep_ms = keep_ms, lease_end = lease_end, data_size = data_size, error_count = error_count,
    has_texts = has_texts, is_count_exempt = is_count_exempt,
    is_blocked = is_blocked, is_revoked = is_revoked, is_isolated = is_isolated,
    state = state, type = job_type, key = key, parent_id = parent_id, token = token,
  }, WORKFLOW_DEFAULTS)
  if end_offset <= #record then
    if #record - end_offset + 1 ~= struct.size(WORKFLOW) then return nil end
    job.history_count, job.step_count, job.urgent_length, job.read_length, job.wake_length,
      job.child_count, job.child_permille, job.permille = unpack_struct(WORKFLOW, record, end_offset)
  end
  return job
end

local function encode_record(job)
  local record = pack(
    RECORD, job.sequence, job.data_size, job.created_at, job.due_at, job.expiry_count, job.error_count,
    job.has_texts, job.is_count_exempt, job.is_blocked, job.is_revoked, job.is_isolated, job.keep_ms,
    job.attempts, job.run_count, job.started_at, job.finished_at, job.lease_end,
    job.priority, job.max_attempts, job.timeout_ms,
    job.key, job.state, job.token, job.type, job.parent_id
  )
  if job.history_count + job.wake_length + job.child_count + job.permille == 0 then return record end
  return record .. pack(
    WORKFLOW, job.history_count, job.step_count, job.urgent_length, job.read_length, job.wake_length,
    job.child_count, job.child_permille, job.permille
  )
end

-- Returns the entries that order the job in its state, by time, and within its key. Each may be nil.
local function build_entries(job)
  local state, sequence, id, key = job.state, job.sequence, job.id, job.key
  local group, rank, timer_group, time = state, job.finished_at, nil, nil
  if job.token ~= '' then
    group, timer_group, time = state == 'cancelled' and 'cancelled leased' or nil, 'lease', job.lease_end
  elseif state == 'waiting' then
    group, rank = job.is_blocked == 1 and 'blocked' or state, MAX_PRIORITY - job.priority
  elseif state == 'delayed' then
    rank, timer_group, time = job.due_at, 'delay', job.due_at
  elseif state ~= 'failed' and job.keep_ms >= 0 then
    group = state .. (job.is_count_exempt == 1 and ' exempt' or ' kept')
    timer_group, time = 'retention', rank + job.keep_ms
  end
  local needs_key = key ~= '' and (job.token ~= '' or not is_finished(state))
  return group and pack(ENTRY, group, job.type, rank, sequence, id, '', key),
    timer_group and pack(ENTRY, timer_group, '', time, sequence, id, job.type, key),
    needs_key and pack(ENTRY, 'key', key, job.is_blocked, sequence, id, '', key) or nil
end

-- A script has one table for each job, however it reaches that job. A deleted job is false.
local jobs_by_id = {}

-- Returns the jobs at the positions of their ids, with false for one that is missing or damaged.
local function load_jobs(ids)
  local jobs = call_variadic('HMGET', records, ids)
  for position = 1, #jobs do
    local id = ids[position]
    local job = jobs_by_id[id]
    if job == nil then
      job = jobs[position] and decode_record(id, jobs[position]) or false
      if job then job.state_entry, job.timer_entry, job.key_entry = build_entries(job) end
      jobs_by_id[id] = job
    end
    jobs[position] = job
  end
  return jobs
end

local function load_job(id) return jobs_by_id[id] or load_jobs({ id })[1] end

local saved_jobs, data_fields, part_fields, removed_entries, added_entries = {}, {}, {}, {}, {}
local freed_keys = {} -- Concurrency keys that may have lost their owner.

-- `record` is false from here until the commit.
local function save(job)
  if job.record then saved_jobs[#saved_jobs + 1], jobs_by_id[job.id], job.record = job, job, false end
end

local function replace_entry(old, new)
  if old == new then return end
  removed_entries[#removed_entries + 1] = old
  if new then
    local count = #added_entries
    added_entries[count + 1], added_entries[count + 2] = '0', new
  end
end

-- ZREM is the first write, so that a server at maxmemory can be drained.
local function commit()
  local fields = {}
  for position, job in ipairs(saved_jobs) do
    local state_entry, timer_entry, key_entry = build_entries(job)
    replace_entry(job.state_entry, state_entry)
    replace_entry(job.timer_entry, timer_entry)
    if key_entry ~= job.key_entry then
      replace_entry(job.key_entry, key_entry)
      if not key_entry then freed_keys[#freed_keys + 1] = job.key end
    end
    job.state_entry, job.timer_entry, job.key_entry = state_entry, timer_entry, key_entry
    job.record = encode_record(job)
    fields[2 * position - 1], fields[2 * position] = job.id, job.record
  end
  call_variadic('ZREM', index, removed_entries)
  call_variadic('ZADD', index, added_entries)
  call_variadic('HSET', records, fields)
  call_variadic('HSET', bodies, data_fields)
  call_variadic('HSET', parts, part_fields)
  saved_jobs, data_fields, part_fields, removed_entries, added_entries = {}, {}, {}, {}, {}
end
