-- Reads the index. A range has exclusive bounds `min` and `max`, and may have its own `limit`.
-- include: layout

local function create_range(group, name, max_rank)
  local prefix = '(' .. group .. '\0' .. name .. '\0'
  return { min = prefix, max = prefix .. (max_rank and pack('>I8', max_rank + 1) or '\255') }
end

local function read_range(range, limit, is_descending)
  if is_descending then return call('ZREVRANGEBYLEX', index, range.max, range.min, 'LIMIT', '0', limit) end
  return call('ZRANGEBYLEX', index, range.min, range.max, 'LIMIT', '0', limit)
end

local function get_position(entry)
  local _, _, rank, sequence = unpack_struct('>ssI8I8', entry)
  return rank, sequence
end

local function get_id(entry) return (select(5, unpack_struct('>ssI8I8s', entry))) end

-- Returns nil if the range is empty.
local function get_first_rank(range)
  local entry = read_range(range, '1')[1]
  return entry and (get_position(entry))
end

local function count_group(group)
  return call('ZLEXCOUNT', index, '(' .. group .. '\0', '(' .. group .. '\1')
end

-- With one lookup for each name.
local function list_names(group)
  local names, range = {}, { min = '(' .. group .. '\0', max = '(' .. group .. '\1' }
  while true do
    local entry = read_range(range, '1')[1]
    if not entry then return names end
    local _, name = unpack_struct('ss', entry)
    names[#names + 1], range.min = name, '(' .. group .. '\0' .. name .. '\1'
  end
end

-- Returns the first `limit` entries of the ranges by position. It reads each range in growing pages.
local function merge_ranges(ranges, limit, is_descending)
  if #ranges == 1 then
    return read_range(ranges[1], math.min(limit, ranges[1].limit or limit), is_descending)
  end
  local sign = is_descending and -1 or 1

  local function advance(cursor)
    cursor.offset = cursor.offset + 1
    if cursor.offset > cursor.page_size and cursor.unread_count > 0 then
      if cursor.entry then cursor[is_descending and 'max' or 'min'] = '(' .. cursor.entry end
      local page_size = math.max(2 * cursor.page_size, math.ceil(limit / #ranges))
      cursor.page_size = math.min(cursor.unread_count, page_size)
      cursor.page, cursor.offset = read_range(cursor, cursor.page_size, is_descending), 1
      cursor.unread_count = cursor.unread_count - cursor.page_size
    end
    cursor.entry = cursor.page[cursor.offset]
    if not cursor.entry then return false end
    local rank, sequence = get_position(cursor.entry)
    cursor.rank, cursor.sequence = sign * rank, sign * sequence
    return true
  end

  local cursors, entries = {}, {}
  for _, range in ipairs(ranges) do
    local cursor = { min = range.min, max = range.max, page = {}, page_size = 0, offset = 0 }
    cursor.unread_count = math.min(limit, range.limit or limit)
    if advance(cursor) then cursors[#cursors + 1] = cursor end
  end
  while cursors[1] and #entries < limit do
    local first, first_position = cursors[1], 1
    for position = 2, #cursors do
      local cursor = cursors[position]
      if cursor.rank < first.rank or (cursor.rank == first.rank and cursor.sequence < first.sequence) then
        first, first_position = cursor, position
      end
    end
    entries[#entries + 1] = first.entry
    if #entries < limit and not advance(first) then table.remove(cursors, first_position) end
  end
  return entries
end
