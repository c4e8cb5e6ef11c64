-- ARGV: channel, the claim, and then for each settlement its id, its details and its result.
-- The claim is empty, or "TOKEN LIMIT LEASE_MS IS_REPEAT TYPES|RATES". TYPES is "*" or a list, and RATES a
-- list of "NAME TYPE LIMIT PERIOD_MS". The details are
-- "TOKEN OUTCOME DELAY_MS CLEARS_HISTORY READ_LENGTH WAKE_LENGTH ERROR", with -1 for an absent number.
-- include: queue ranges

local claim_token, limit, lease_ms, is_repeat, types, rates_text =
  string.match(is_paused and '' or ARGV[2], '^(%S+) (%S+) (%S+) (%S+) ([^|]*)|(.*)$')
limit, lease_ms = tonumber(limit), tonumber(lease_ms)
local delays, leases = create_range('delay', ''), create_range('lease', '')

local settled_ids = {}
for position = 1, (#ARGV - 2) / 3 do settled_ids[position] = ARGV[3 * position] end

-- Returns a range of claimable jobs for each type, both as a list and by type.
local function create_waiting_ranges()
  local ranges, ranges_by_type = {}, {}
  for job_type in string.gmatch(types == '*' and table.concat(list_names('waiting'), ' ') or types, '%S+') do
    if not ranges_by_type[job_type] then
      ranges_by_type[job_type] = create_range('waiting', job_type)
      ranges[#ranges + 1] = ranges_by_type[job_type]
    end
  end
  return ranges, ranges_by_type
end
