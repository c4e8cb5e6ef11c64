-- A shortcut for a request that only completes and claims plain jobs: those with no key, keep_ms, headers,
-- progress, errors, history, expiries or flags, and no parent if they complete. It has the same effect as
-- settle_and_claim.lua, but computes each transition once for all the jobs whose records share it. If
-- anything is unusual, it writes nothing.
-- include: claim_request

local SHARED = '>c21i4i4c8c8c8c20sssss'
local PLAIN = '\0\0\0\0\0\0\0\0\0\0\0\0\0\255\255\255\255\255\255\255\255' -- expiry_count to keep_ms.

-- Returns what follows from completing a running job or from claiming a waiting one, or nil if the job is
-- not plain or not in `expected_state`.
local function plan_transition(shared, expected_state)
  local is_read, flags, attempts, run_count, started_at, _, lease_end, options,
    key, state, token, job_type, parent_id, end_offset = pcall(unpack_struct, SHARED, shared)
  if not is_read or end_offset <= #shared or flags ~= PLAIN or key ~= '' or state ~= expected_state then
    return nil
  end
  local plan = {
    state = state, shared = false, details = false, state_prefix = false, lease_prefix = false,
    lease_suffix = '\0' .. job_type .. '\0\0', event_suffix = '","' .. job_type .. '",null]',
  }
  if state == 'running' then
    if parent_id ~= '' then return nil end
    plan.shared = pack(
      '>c21i4i4c8i8i8c20sssss', flags, attempts, run_count, started_at, now, -1, options,
      '', 'completed', '', job_type, parent_id
    )
    plan.details = token .. ' complete -1 0 -1 -1 ' .. NONE
    plan.state_prefix, plan.lease_prefix = pack('>ssI8', 'completed', job_type, now), 'lease\0\0' .. lease_end
  else
    plan.shared = pack(
      '>c21i4i4i8i8i8c20sssss', flags, attempts + 1, run_count + 1, now, -1, now + lease_ms, options,
      '', 'running', claim_token, job_type, parent_id
    )
    plan.lease_prefix = pack('>ssI8', 'lease', '', now + lease_ms)
  end
  return plan
end

local function run_plain_request(settled_ids)
  if claim_token and (is_repeat == '1' or rates_text ~= '') then return nil end
  local removed_entries, delay_end = {}, math.huge
  if claim_token then
    delay_end = get_first_rank(delays) or math.huge
    if delay_end <= now or (get_first_rank(leases) or math.huge) <= now then return nil end
    removed_entries = merge_ranges(create_waiting_ranges(), limit)
  end
  local claim_count, settled_count = #removed_entries, #settled_ids
  local ids, claimed_ids, sequences = {}, {}, {}
  for position = 1, settled_count do ids[position] = settled_ids[position] end
  for position = 1, claim_count do
    local _, _, sequence, id = unpack_struct('ssxxxxxxxxc8s', removed_entries[position])
    ids[settled_count + position], claimed_ids[position], sequences[position] = id, id, sequence
  end

  local stored_records, sub = call_variadic('HMGET', records, ids), string.sub
  local record_fields, result_fields, added_entries, claimed_records, events = {}, {}, {}, {}, {}
  local plans, is_settled, size = {}, {}, 0
  for position = 1, #ids do
    local id, record, claim_position = ids[position], stored_records[position], position - settled_count
    if not record then return nil end
    local shared, state = sub(record, SHARED_OFFSET), claim_position > 0 and 'waiting' or 'running'
    local plan = plans[shared] or plan_transition(shared, state)
    if not plan or plan.state ~= state then return nil end
    plans[shared] = plan
    local sequence, data_size = unpack_struct('>c8i4', record)
    local lease_entry, last = plan.lease_prefix .. sequence .. id .. plan.lease_suffix, 2 * position
    record = sub(record, 1, SHARED_OFFSET - 1) .. plan.shared
    record_fields[last - 1] = id
    record_fields[last] = record
    added_entries[last - 1] = '0'
    if claim_position > 0 then
      if sequence ~= sequences[claim_position] or data_size < 0 or size > MAX_REPLY_BYTES then return nil end
      size, claimed_records[claim_position], added_entries[last] = size + data_size, record, lease_entry
      events[position] = '["started","' .. id .. plan.event_suffix
    else
      if plan.details ~= ARGV[3 * position + 1] or is_settled[id] then return nil end
      is_settled[id], removed_entries[claim_count + position] = true, lease_entry
      added_entries[last] = plan.state_prefix .. sequence .. id .. '\0\0\0'
      events[position] = '["completed","' .. id .. plan.event_suffix
      if ARGV[3 * position + 2] ~= NONE then
        result_fields[#result_fields + 1] = id .. ' result'
        result_fields[#result_fields + 1] = ARGV[3 * position + 2]
      end
    end
  end

  call_variadic('ZREM', index, removed_entries)
  call_variadic('ZADD', index, added_entries)
  call_variadic('HSET', records, record_fields)
  call_variadic('HSET', parts, result_fields)
  publish(events, ARGV[1])
  local empty = {}
  if not claim_token then return { empty } end
  local data = call_variadic('HMGET', bodies, claimed_ids)
  local jobs = { table.concat(claimed_ids, ' '), claimed_records, data, empty }
  if claim_count >= limit then return { empty, jobs, false, 0 } end
  local first_end = math.min(delay_end, get_first_rank(leases) or math.huge)
  return { empty, jobs, first_end < math.huge and first_end - now, 0 }
end

local plain_reply = run_plain_request(settled_ids)
if plain_reply then return plain_reply end
