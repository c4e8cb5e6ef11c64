-- Concurrency keys. The owner's entry sorts first, and the blocked jobs follow by sequence.
-- include: index events

-- It commits.
local function has_owner(key)
  if saved_jobs[1] then commit() end
  return get_first_rank(create_range('key', key)) == 0
end

-- Commits, and gives each freed key to its next job.
local function assign_owners()
  if saved_jobs[1] then commit() end
  while freed_keys[1] do
    local job = find_jobs({ create_range('key', table.remove(freed_keys)) }, 1)[1]
    if job and job.is_blocked == 1 then
      job.is_blocked = 0
      save(job)
      commit()
      emit('released', job)
    end
  end
end

-- The end of every script that changes or finds jobs.
local function finish(reply)
  assign_owners()
  publish_events()
  return reply
end
