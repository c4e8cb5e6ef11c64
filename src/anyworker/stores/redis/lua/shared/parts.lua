-- Writes the texts of a job that are stored apart from its record.
-- include: job

local MAX_ERROR_COUNT = 100

local function set_part(job, name, text)
  local count = #part_fields
  part_fields[count + 1], part_fields[count + 2] = job.id .. ' ' .. name, text
end

local function append_error(job, text)
  job.error_count = job.error_count + 1
  set_part(job, 'error ' .. job.error_count, text)
  save(job)
  if job.error_count > MAX_ERROR_COUNT then
    call('HDEL', parts, job.id .. ' error ' .. (job.error_count - MAX_ERROR_COUNT))
  end
end

local function append_history(job, kind, text)
  job.history_count = job.history_count + 1
  if kind == 'step' then job.step_count = job.step_count + 1 end
  set_part(job, 'history ' .. job.history_count, kind .. ' ' .. text)
  save(job)
end

-- Appends to `fields` the fields of `parts` that hold the job's "error" or "history" log.
local function add_log_fields(fields, job, name)
  local last = job[name .. '_count']
  for number = name == 'error' and math.max(1, last - MAX_ERROR_COUNT + 1) or 1, last do
    fields[#fields + 1] = job.id .. ' ' .. name .. ' ' .. number
  end
  return fields
end
