-- Finds jobs through the index.
-- include: ranges job

-- Resolves an entry that has no matching record. If `stored_job` is false, the record is rebuilt from the
-- entry where possible, with a data_size of -1, so that a consumer fails the job.
local function repair_entry(entry, stored_job)
  call('ZREM', index, entry)
  local group, name, rank, sequence, id, job_type, key = unpack_struct(ENTRY, entry)
  local states_by_group = { lease = 'running', delay = 'delayed', blocked = 'waiting' }
  local state = states_by_group[group] or string.match(group, '%l*')
  local job = decode_record(id, pack(
    RECORD, sequence, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, -1, 0, 0, -1, -1, 0, 0, 1, -1,
    key, state, state == 'running' and 'damaged' or '', job_type == '' and name or job_type, ''
  ))
  if key ~= '' then freed_keys[#freed_keys + 1] = key end
  if not job or (stored_job and stored_job.sequence == sequence) then return end
  if state == 'waiting' then job.priority = MAX_PRIORITY - rank end
  if state == 'delayed' then job.due_at = rank end
  if is_finished(state) then job.finished_at = rank end
  local owner_entry = pack(ENTRY, 'key', key, 0, sequence, id, '', key)
  job.is_blocked = key ~= '' and not call('ZSCORE', index, owner_entry) and 1 or 0
  if stored_job then -- Its id has been reused.
    for _, stale_entry in pairs({ build_entries(job) }) do replace_entry(stale_entry) end
  else
    save(job)
  end
  commit()
end

-- Returns the first `limit` jobs of the ranges. No change may be uncommitted.
local function find_jobs(ranges, limit, is_descending)
  while true do
    local entries, ids, is_consistent = merge_ranges(ranges, limit, is_descending), {}, true
    for position, entry in ipairs(entries) do ids[position] = get_id(entry) end
    local jobs = load_jobs(ids)
    for position, entry in ipairs(entries) do
      local job = jobs[position]
      if not job or (entry ~= job.state_entry and entry ~= job.timer_entry and entry ~= job.key_entry) then
        repair_entry(entry, job)
        is_consistent = false
      end
    end
    if is_consistent then return jobs end
  end
end

local function find_leased_jobs() return find_jobs({ create_range('lease', '') }, count_group('lease')) end
