-- What a job reports to its parent: outcomes and progress. However many children change a parent, `commit`
-- writes it once.
-- include: parts events

local function is_parent(parent, job) return job.parent_id == parent.id and parent.sequence < job.sequence end

local function get_parent(job)
  if job.parent_id == '' then return nil end
  local parent = load_job(job.parent_id)
  return parent and is_parent(parent, job) and parent or nil
end

local function get_permille(job)
  if is_finished(job.state) then return 1000 end
  return job.child_count > 0 and math.floor(job.child_permille / job.child_count) or job.permille
end

-- Adds to the totals of `job`, which may be nil, and passes the change in its permille on to its ancestors.
local function add_child_progress(job, child_count, permille)
  while job and (child_count ~= 0 or permille ~= 0) do
    local old_permille = get_permille(job)
    job.child_count, job.child_permille = job.child_count + child_count, job.child_permille + permille
    save(job)
    child_count, permille = 0, get_permille(job) - old_permille
    if permille == 0 then return end
    emit_once('progress', job)
    job = get_parent(job)
  end
end

local function report_progress(job, old_permille)
  add_child_progress(get_parent(job), 0, get_permille(job) - old_permille)
end

local function should_resume(job)
  return job.history_count >= job.wake_length or job.urgent_length > job.read_length
end

-- Appends a "child" or "signal" entry.
local function deliver_entry(job, kind, text, is_urgent)
  append_history(job, kind, text)
  if is_urgent then job.urgent_length = job.history_count end
  if job.state == 'running' then
    emit_once('appended', job)
  elseif job.state == 'delayed' and job.wake_length > 0 and should_resume(job) then
    job.state, job.due_at = 'waiting', now
    emit('released', job)
  end
end

local function deliver_outcome(parent, id, state, detail)
  deliver_entry(parent, 'child', id .. ' ' .. state .. ' ' .. (detail or ''), state ~= 'completed')
end

-- Reports that an unfinished job is about to get the finished `state`.
local function report_outcome(job, state, detail)
  local parent = get_parent(job)
  if not parent then return end
  if parent.state ~= 'completed' then deliver_outcome(parent, job.id, state, detail) end
  add_child_progress(parent, 0, 1000 - get_permille(job))
end
