-- ARGV: channel, id.
-- include: queue retry

local job = load_job(ARGV[2])
if not job or not is_stopped(job.state) then return 0 end
retry_job(job)
return finish(1)
