-- ARGV: channel, id.
-- include: queue owners delete outcomes

local job = load_job(ARGV[2])
if not job then return 0 end
emit('cancelled', job)
delete_jobs({ job })
cancel_descendants(job)
return finish(1)
