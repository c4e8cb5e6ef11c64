-- Replies with job records, which records.py decodes.
-- include: parts

local function read_log(job, name)
  local texts, size = call_variadic('HMGET', parts, add_log_fields({}, job, name)), 0
  for _, text in ipairs(texts) do size = size + (text and #text or 0) end
  return texts, size
end

-- Removes from `jobs` those that do not fit in a reply. `part_names` is a set. Returns whether it removed
-- any, and { position, headers, progress, result, errors, history } for each job that has such texts.
local function fit_reply(jobs, part_names)
  local size, extras = 0, {}
  for position, job in ipairs(jobs) do
    if size > MAX_REPLY_BYTES then
      for excess = #jobs, position, -1 do jobs[excess] = nil end
      return true, extras
    end
    if part_names.data then size = size + job.data_size end
    local needs_result = part_names.result and job.state == 'completed'
    local needs_history = part_names.history and job.history_count > 0
    if needs_result or needs_history or job.has_texts + job.error_count > 0 then
      local texts = {}
      if job.has_texts == 1 then texts = call('HMGET', parts, job.id .. ' headers', job.id .. ' progress') end
      local result = needs_result and call('HGET', parts, job.id .. ' result') or false
      local errors, errors_size, history, history_size = {}, 0, {}, 0
      if part_names.errors then errors, errors_size = read_log(job, 'error') end
      if needs_history then history, history_size = read_log(job, 'history') end
      size = size + (result and #result or 0) + errors_size + history_size
      extras[#extras + 1] = { position, texts[1] or false, texts[2] or false, result, errors, history }
    end
  end
  return false, extras
end

-- The jobs must be committed.
local function build_reply(jobs, part_names, extras)
  local ids, job_records = {}, {}
  for position, job in ipairs(jobs) do ids[position], job_records[position] = job.id, job.record end
  local data = part_names.data and call_variadic('HMGET', bodies, ids) or {}
  for position = 1, #data do
    if jobs[position].data_size < 0 then data[position] = false end
  end
  return { table.concat(ids, ' '), job_records, data, extras }
end

-- Returns { is_truncated, jobs }. `names` are the parts, separated by spaces.
local function build_page(jobs, names)
  local part_names = {}
  for name in string.gmatch(names, '%S+') do part_names[name] = true end
  local is_truncated, extras = fit_reply(jobs, part_names)
  return { is_truncated and 1 or 0, build_reply(jobs, part_names, extras) }
end
