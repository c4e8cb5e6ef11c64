-- include: parents

local function build_parent_entry(job)
  return pack(ENTRY, 'parent', job.parent_id, 0, job.sequence, job.id, '', '')
end

-- It commits. The caller then calls `assign_owners`.
local function delete_jobs(jobs)
  if saved_jobs[1] then commit() end
  local ids, fields = {}, {}
  for position, job in ipairs(jobs) do
    ids[position], jobs_by_id[job.id] = job.id, false
    replace_entry(job.state_entry)
    replace_entry(job.timer_entry)
    replace_entry(job.key_entry)
    if job.parent_id ~= '' then replace_entry(build_parent_entry(job)) end
    if job.key_entry then freed_keys[#freed_keys + 1] = job.key end
    if job.state == 'completed' then fields[#fields + 1] = job.id .. ' result' end
    if job.has_texts == 1 then
      fields[#fields + 1] = job.id .. ' headers'
      fields[#fields + 1] = job.id .. ' progress'
    end
    add_log_fields(fields, job, 'error')
    add_log_fields(fields, job, 'history')
  end
  call_variadic('HDEL', records, ids)
  call_variadic('HDEL', bodies, ids)
  call_variadic('HDEL', parts, fields)
  for _, job in ipairs(jobs) do
    if not is_finished(job.state) then report_outcome(job, 'cancelled') end
  end
  commit()
  return #jobs
end
