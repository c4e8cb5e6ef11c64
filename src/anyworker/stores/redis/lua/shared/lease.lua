-- include: job

local MAX_LEASE_DOUBLINGS = 6

-- Returns nil unless the lease is valid.
local function load_leased_job(id, token)
  local job = load_job(id)
  return job and token ~= '' and job.token == token and job.is_revoked == 0 and job or nil
end

local function restart_lease(job, lease_ms)
  job.lease_end = now + lease_ms * 2 ^ math.min(job.expiry_count, MAX_LEASE_DOUBLINGS)
  save(job)
end
