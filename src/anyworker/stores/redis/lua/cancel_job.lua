-- ARGV: channel, id.
-- include: queue owners outcomes

local job = load_job(ARGV[2])
if not job or is_finished(job.state) then return 0 end
cancel_job(job)
return finish(1)
