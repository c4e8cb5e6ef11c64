-- ARGV: channel, state, limit.
-- include: queue states owners delete

local state, limit = ARGV[2], tonumber(ARGV[3])
-- All are found first, because a deletion can change the state of the job's parent.
local jobs = state == 'running' and find_running_jobs(function() return true end, limit) or {}
for _, range in ipairs(create_ranges(GROUPS[state])) do
  if #jobs >= limit then break end
  for _, job in ipairs(find_jobs({ range }, limit - #jobs)) do jobs[#jobs + 1] = job end
end
return finish(delete_jobs(jobs))
