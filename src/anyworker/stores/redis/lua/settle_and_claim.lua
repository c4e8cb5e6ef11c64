-- The arguments are those of claim_request.lua.
-- Returns refused_ids and, if it claims: jobs, wait_ms and is_rate_limited.
-- include: claim_request plain_claim owners timers lease reply outcomes

local EXPIRY_ERROR =
  [[{"message":"WorkerLost: The job's consumer died, or lost its lease, while it ran this job"}]]
local CLAIMED_PARTS = { data = true, errors = true }
local MAX_LENGTH, NEVER = 2147483647, 2e14

-- Returns false if the lease was revoked, in which case nothing else happens to the job.
local function end_lease(job)
  local was_revoked = job.is_revoked == 1
  job.token, job.lease_end, job.is_revoked, job.is_isolated = '', -1, 0, 0
  if job.state == 'running' then job.state = 'waiting' end
  save(job)
  if was_revoked and job.state == 'waiting' then emit('released', job) end
  return not was_revoked
end

local function release_job(job)
  job.attempts = job.attempts - 1
  emit('released', job)
end

local function suspend_job(job, delay_ms, read_length, wake_length)
  job.attempts = job.attempts - 1
  job.read_length = math.max(0, math.min(read_length, MAX_LENGTH))
  job.wake_length = wake_length < 0 and MAX_LENGTH or math.min(wake_length, MAX_LENGTH)
  if delay_ms == 0 or should_resume(job) then
    job.due_at = now
  else
    job.state, job.due_at = 'delayed', delay_ms < 0 and NEVER or now + delay_ms
  end
  if job.due_at ~= NEVER then emit('released', job) end
end

local function clear_history(job)
  commit() -- An earlier settlement may have appended an entry.
  call_variadic('HDEL', parts, add_log_fields({}, job, 'history'))
  job.history_count, job.step_count, job.urgent_length = 0, 0, 0
end

local function settle_job(job, details, result)
  local outcome, delay_ms, clears_history, read_length, wake_length, error_offset =
    string.match(details, '^%S+ (%S+) (%S+) (%S+) (%S+) (%S+) ()')
  if clears_history == '1' and job.history_count > 0 and job.is_revoked == 0 then clear_history(job) end
  if not end_lease(job) then return end
  local error_text = string.sub(details, error_offset)
  if error_text ~= NONE then append_error(job, error_text) end
  if outcome == 'unclaim' then job.run_count = job.run_count - 1 end
  if outcome == 'release' or outcome == 'unclaim' then return release_job(job) end

  job.expiry_count, delay_ms = 0, tonumber(delay_ms)
  if outcome == 'complete' then
    if result ~= NONE then set_part(job, 'result', result) end
    finish_job(job, 'completed', result ~= NONE and result)
  elseif outcome == 'drop' then
    cancel_job(job)
  elseif outcome == 'suspend' then
    suspend_job(job, delay_ms, tonumber(read_length), tonumber(wake_length))
  elseif outcome == 'fail' and (delay_ms < 0 or job.attempts >= job.max_attempts) then
    finish_job(job, 'failed', error_text ~= NONE and error_text)
  else
    if outcome == 'retry' then job.attempts = job.attempts - 1 end
    if delay_ms > 0 then job.state, job.due_at, job.wake_length = 'delayed', now + delay_ms, 0 end
    emit('retrying', job)
  end
end

local function settle_jobs()
  local refused_ids = {}
  for position, job in ipairs(load_jobs(settled_ids)) do
    local details = ARGV[3 * position + 1]
    if job and job.token == string.match(details, '^%S+') then
      settle_job(job, details, ARGV[3 * position + 2])
    else
      refused_ids[#refused_ids + 1] = settled_ids[position]
    end
  end
  assign_owners()
  return refused_ids
end

local function expire_leases()
  for _, job in ipairs(find_jobs({ create_range('lease', '', now) }, MAX_TIMER_COUNT)) do
    local was_isolated = job.is_isolated == 1
    if end_lease(job) then
      job.expiry_count = job.expiry_count + 1
      if not was_isolated then
        release_job(job)
      else
        append_error(job, EXPIRY_ERROR)
        if job.attempts >= job.max_attempts or job.expiry_count > job.max_attempts then
          job.attempts = job.max_attempts
          finish_job(job, 'failed', EXPIRY_ERROR)
        else
          emit('retrying', job)
        end
      end
    end
  end
  assign_owners()
end

local function find_claimed_jobs()
  local jobs = {}
  for _, job in ipairs(find_leased_jobs()) do
    if job.token == claim_token and job.is_revoked == 0 then jobs[#jobs + 1] = job end
  end
  table.sort(jobs, function(first, second)
    if first.priority ~= second.priority then return first.priority > second.priority end
    return first.sequence < second.sequence
  end)
  return jobs
end

-- Reads the rates of the claimed types, and limits their ranges.
local function load_rates(ranges_by_type)
  local rates = {}
  for name, job_type, max_count, period_ms in string.gmatch(rates_text, '(%S+) (%S+) (%S+) (%S+)') do
    local waiting = ranges_by_type[job_type]
    if waiting then
      local window = { min = create_range('rate', name, now).max, max = create_range('rate', name).max }
      local allowance = max_count - call('ZLEXCOUNT', index, window.min, window.max)
      waiting.limit = math.max(0, math.min(allowance, waiting.limit or allowance))
      rates[#rates + 1] = {
        name = name, type = job_type, period_ms = period_ms, allowance = allowance,
        window = window, waiting = waiting,
      }
    end
  end
  return rates
end

local function record_starts(rate, jobs)
  for _, job in ipairs(jobs) do
    if job.type == rate.type then
      local period_end = now + rate.period_ms
      replace_entry(nil, pack(ENTRY, 'rate', rate.name, period_end, job.sequence, job.token, '', ''))
      rate.allowance = rate.allowance - 1
    end
  end
  call('ZREMRANGEBYLEX', index, create_range('rate', rate.name).min, rate.window.min)
end

-- If the rate holds back a waiting job, returns the time at which it next allows one.
local function get_rate_end(rate)
  if rate.allowance > 0 or not get_first_rank(rate.waiting) then return nil end
  local entry = read_range(rate.window, 1 - rate.allowance)[1 - rate.allowance]
  return entry and (get_position(entry))
end

local function claim_jobs()
  local jobs = is_repeat == '1' and find_claimed_jobs()
  if jobs and jobs[1] then
    local _, extras = fit_reply(jobs, CLAIMED_PARTS)
    return build_reply(jobs, CLAIMED_PARTS, extras), #jobs < limit and 0, 0
  end

  local delay_end, lease_end = get_first_rank(delays), get_first_rank(leases)
  if delay_end and delay_end <= now then
    end_delays()
    delay_end = get_first_rank(delays)
  end
  if lease_end and lease_end <= now then
    expire_leases()
    lease_end = get_first_rank(leases)
  end

  local ranges, ranges_by_type = create_waiting_ranges()
  local rates = load_rates(ranges_by_type)
  jobs = find_jobs(ranges, limit)
  local is_truncated, extras = fit_reply(jobs, CLAIMED_PARTS)
  if jobs[1] then
    for _, job in ipairs(jobs) do
      job.state, job.token, job.started_at = 'running', claim_token, now
      job.attempts, job.run_count = job.attempts + 1, job.run_count + 1
      restart_lease(job, lease_ms)
      if not lease_end or job.lease_end < lease_end then lease_end = job.lease_end end
      emit('started', job)
    end
    for _, rate in ipairs(rates) do record_starts(rate, jobs) end
    commit()
  end
  local reply = build_reply(jobs, CLAIMED_PARTS, extras)
  if #jobs >= limit or is_truncated then return reply, is_truncated and 0, 0 end

  local first_end, is_rate_limited = math.min(delay_end or math.huge, lease_end or math.huge), 0
  for _, rate in ipairs(rates) do
    local rate_end = get_rate_end(rate)
    if rate_end then first_end, is_rate_limited = math.min(first_end, rate_end), 1 end
  end
  return reply, first_end < math.huge and math.max(0, first_end - now), is_rate_limited
end

local refused_ids = {}
if settled_ids[1] then
  refused_ids = settle_jobs()
  publish_events()
  -- Only the settlements may have ruled out the shortcut, as those of children do.
  local reply = run_plain_request({})
  if reply then return { refused_ids, unpack(reply, 2) } end
end
return finish({ refused_ids, claim_jobs() })
