-- The arguments are those of plain_add.lua. Returns created_at, followed by the existing ids.
-- include: plain_add add

local may_replace, ids, reply = ARGV[2] == '1', {}, { now }
local batch = {
  template = template, delay_ms = tonumber(ARGV[3]), headers = headers, parent_id = '', sequence = sequence,
}
for position = 1, job_count - added_count do ids[position] = ARGV[4 + 2 * (added_count + position)] end

for position, old in ipairs(load_jobs(ids)) do
  local id, data = ids[position], ARGV[5 + 2 * (added_count + position)]
  if not old then
    add_job(batch, id, data)
  elseif may_replace and is_stopped(old.state) then
    replace_job(batch, old, data)
  else
    reply[#reply + 1] = id
  end
end
return finish(reply)
