-- Events travel as JSON arrays. Those that consumers need also go to a second channel.
-- include: keys

local events, work_events = {}, {}

-- `detail` is already JSON. Ids and types need no escaping.
local function emit(name, job, detail)
  local event = '["' .. name .. '","' .. job.id .. '","' .. job.type .. '",' .. (detail or 'null') .. ']'
  events[#events + 1] = event
  if name ~= 'started' and name ~= 'completed' and name ~= 'progress' and name ~= 'failed' then
    work_events[#work_events + 1] = event
  end
end

local is_emitted = {}

local function emit_once(name, job)
  local key = name .. ' ' .. job.id
  if not is_emitted[key] then emit(name, job) end
  is_emitted[key] = true
end

local function publish_events()
  if work_events[1] then publish(work_events, ARGV[1] .. ' work') end
  publish(events, ARGV[1])
  events, work_events = {}, {}
end
