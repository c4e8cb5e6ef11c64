-- ARGV: channel, id, text.
-- include: queue parents

local MAX_HISTORY_LENGTH = 1000000

local job = load_job(ARGV[2])
if not job then return 'missing' end
if is_finished(job.state) then return 'finished' end
if job.history_count >= MAX_HISTORY_LENGTH then return 'full' end
call('HSET', about, 'format', FORMAT) -- As the first write, it makes a server at maxmemory refuse the signal.
deliver_entry(job, 'signal', ARGV[3], true)
commit()
publish_events()
return 'sent'
