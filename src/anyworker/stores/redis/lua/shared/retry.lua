-- include: owners parents

local function retry_job(job)
  if job.key ~= '' and not job.key_entry then job.is_blocked = has_owner(job.key) and 1 or 0 end
  job.state = job.token ~= '' and 'running' or 'waiting'
  job.attempts, job.expiry_count, job.finished_at = 0, 0, -1
  if job.history_count > 0 then append_history(job, 'retry', '') end
  save(job)
  emit('retrying', job)
  report_progress(job, 1000)
end
