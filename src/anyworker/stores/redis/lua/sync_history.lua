-- ARGV: channel, id, token, start, step, step_count, and then for each batch of children: their number,
-- delay_ms, headers, a record with the options, and each id and its data.
-- Returns the history's length and a page of its entries, or nil.
-- include: queue lease add retry

local MAX_HISTORY_PAGE_LENGTH = 2000

local id, token, start, step, step_count = unpack(ARGV, 2, 6)
local job = load_leased_job(id, token)
if not job then return false end

local function add_child(batch, child_id, old, data)
  if old and is_parent(job, old) then
    if is_stopped(old.state) then retry_job(old) end
  elseif not old or is_stopped(old.state) then
    if old then replace_job(batch, old, data) else add_job(batch, child_id, data) end
    add_child_progress(job, 1, 0)
  elseif old.state == 'completed' then
    deliver_outcome(job, child_id, 'completed', call('HGET', parts, child_id .. ' result'))
  else
    deliver_outcome(job, child_id, 'taken')
  end
end

-- Returns the offset of the next batch.
local function add_children(offset)
  local count, delay_ms, headers, template = unpack(ARGV, offset, offset + 3)
  local batch = { template = template, delay_ms = tonumber(delay_ms), headers = headers, parent_id = id }
  batch.sequence = call('HINCRBY', about, 'seq', count) - count
  local ids = {}
  for position = 1, tonumber(count) do ids[position] = ARGV[offset + 2 + 2 * position] end
  for position, old in ipairs(load_jobs(ids)) do
    add_child(batch, ids[position], old, ARGV[offset + 3 + 2 * position])
  end
  return offset + 4 + 2 * count
end

-- One entry at a time, since each can be large.
local function read_page()
  local entries, size, prefix = {}, 0, id .. ' history '
  for number = start + 1, math.min(job.history_count, start + MAX_HISTORY_PAGE_LENGTH) do
    local entry = call('HGET', parts, prefix .. number) or ''
    entries[#entries + 1], size = entry, size + #entry - (string.find(entry, ' ', 1, true) or 0)
    if size > MAX_REPLY_BYTES then break end
  end
  return entries
end

if step ~= NONE and job.step_count == tonumber(step_count) then
  allow_writes_at_maxmemory()
  job.expiry_count, job.is_isolated = 0, 0
  append_history(job, 'step', step)
  local offset = 7
  while ARGV[offset] do offset = add_children(offset) end
  commit()
end
return finish({ job.history_count, read_page() })
