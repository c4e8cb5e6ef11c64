-- ARGV: channel, id, token, is_isolated, permille, progress, and progress as a JSON string.
-- include: queue lease parents

local id, token, is_isolated, permille, progress, progress_json = unpack(ARGV, 2)
local job = load_leased_job(id, token)
if not job then return 0 end
if is_isolated == '1' then job.is_isolated = 1 end
if progress ~= NONE then
  job.has_texts = 1
  set_part(job, 'progress', progress)
  emit('progress', job, job.child_count == 0 and progress_json)
end
if permille ~= NONE then
  local old_permille = get_permille(job)
  job.permille = tonumber(permille)
  report_progress(job, old_permille)
end
allow_writes_at_maxmemory()
save(job)
commit()
publish_events()
return 1
