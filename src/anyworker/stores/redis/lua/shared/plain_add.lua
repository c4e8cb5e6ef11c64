-- ARGV: channel, may_replace, delay_ms, headers, a record with the options, and then each id and its data.
--
-- A shortcut for waiting jobs with no key or headers, up to the first id that is in use. It has the
-- same effect as add_jobs.lua. It usually returns before the functions of the later files are even defined.
-- include: queue layout

if not stored_format then return redis.error_reply(NOT_OPEN) end
local headers, template, job_count, added_count = ARGV[4], ARGV[5], (#ARGV - 5) / 2, 0

-- The first write, so that a server at maxmemory refuses the whole request. A number costs a conversion.
local sequence = call('HINCRBY', about, 'seq', job_count == 1 and '1' or job_count) - job_count

do
  local priority, _, key, state, _, job_type = unpack_struct('>i4c16ssss', template, PRIORITY_OFFSET)
  if state == 'waiting' and key == '' and headers == NONE then
    local shared, events = string.sub(template, SHARED_OFFSET), { false }
    while added_count < job_count do
      local id, data = ARGV[6 + 2 * added_count], ARGV[7 + 2 * added_count]
      local record = pack('>i8i4i8i8c0', sequence + 1, #data, now, now, shared)
      if call('HSETNX', records, id, record) == 0 then break end
      added_count, sequence = added_count + 1, sequence + 1
      call('HSET', bodies, id, data)
      call('ZADD', index, '0', pack(ENTRY, state, job_type, MAX_PRIORITY - priority, sequence, id, '', ''))
      events[added_count] = '["created","' .. id .. '","' .. job_type .. '",null]'
    end
    if added_count > 0 then publish(events, ARGV[1] .. ' work', ARGV[1]) end
    if added_count == job_count then return { now } end
  end
end
