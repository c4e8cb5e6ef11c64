-- ARGV: channel, and then for each job: id, record, progress, result, a step, the number of errors,
-- and the errors. Another process may already have written the same jobs.
-- include: parts

if call('HEXISTS', about, 'migrating') == 0 then return end
local offset, is_written = 2, {}
while ARGV[offset] do
  local id, record, progress, result, step, error_count = unpack(ARGV, offset, offset + 5)
  if not is_written[id] and call('HEXISTS', records, id) == 0 then
    local job = decode_record(id, record)
    is_written[id], job.data_size = true, call('HSTRLEN', bodies, id)
    if progress ~= NONE then
      job.has_texts = 1
      set_part(job, 'progress', progress)
    end
    if result ~= NONE and job.state == 'completed' then set_part(job, 'result', result) end
    if step ~= NONE then append_history(job, 'step', step) end
    for number = 1, tonumber(error_count) do append_error(job, ARGV[offset + 5 + number]) end
    save(job)
  end
  offset = offset + 6 + error_count
end
allow_writes_at_maxmemory()
commit()
