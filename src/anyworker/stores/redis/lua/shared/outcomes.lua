-- The transitions to a finished state.
-- include: ranges parents

-- `detail` is the result or the error, if there is one.
local function finish_job(job, state, detail)
  emit(state, job)
  report_outcome(job, state, detail)
  job.state, job.finished_at = state, now
  if job.token ~= '' then job.is_revoked = 1 end
  if state ~= 'completed' and job.history_count > 0 then append_history(job, 'stop', '') end
  save(job)
end

local function find_children(job)
  local range, ids = create_range('parent', job.id), {}
  range.min = range.min .. pack('>I8I8', 0, job.sequence)
  for position, entry in ipairs(read_range(range, '-1')) do ids[position] = get_id(entry) end
  return load_jobs(ids)
end

-- Without recursion, since Lua's stack would limit the depth.
local function cancel_descendants(root)
  local parents = { root.child_count > 0 and root or nil }
  while parents[1] do
    local parent = table.remove(parents)
    for _, child in ipairs(find_children(parent)) do
      if child and is_parent(parent, child) then
        if not is_finished(child.state) then finish_job(child, 'cancelled') end
        if child.child_count > 0 then parents[#parents + 1] = child end
      end
    end
  end
end

local function cancel_job(job)
  finish_job(job, 'cancelled')
  cancel_descendants(job)
end
