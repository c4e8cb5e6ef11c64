-- The layouts of a record and of an index entry, and the time.
--
-- A record has the fields of `decode_record` (job.lua), as records.py also does. An absent number is -1, an
-- absent name is empty, and a flag is 0 or 1. Jobs with the same options and the same past have equal records
-- from SHARED_OFFSET on. The WORKFLOW fields follow, unless they are all 0:
--
-- history_count, step_count     the entries of its history, and the "step" entries among them
-- urgent_length                 the length of its history after the last urgent entry
-- read_length, wake_length      of its suspension. A delayed job is suspended if wake_length is positive.
-- child_count, child_permille
-- permille                      from the last UpdateJob
--
-- An entry is: group, name, rank, sequence, id, type, key. The last two let index.lua repair a record.
--
-- group                       name       rank                   jobs
-- waiting, blocked            type       by priority            blocked: another job owns the key
-- delayed                     type       due_at
-- failed                      type       finished_at
-- completed, cancelled        type       finished_at            without keep_ms
--   with " kept", " exempt"   type       finished_at            with keep_ms; exempt from keep_count
-- cancelled leased            type       finished_at            its handler has not returned
-- lease                                  lease_end              all that have a token
-- delay                                  due_at                 delayed
-- retention                              finished_at + keep_ms  completed or cancelled
-- key                         key        is_blocked             unfinished or leased
-- parent                      parent_id  0
-- rate                        rate name  end of the period      one for each start
-- include: keys

local RECORD = '>i8i4i8i8i4i4BBBBBi8i4i4i8i8i8i4i8i8sssss'
local WORKFLOW = '>i4i4i4i4i4i8i8i4'
local SHARED_OFFSET, PRIORITY_OFFSET = 29, 82
local ENTRY = '>ssI8I8sss'
local MAX_PRIORITY = 2147483647
local MAX_REPLY_BYTES = 4194304
local pack, unpack_struct = struct.pack, struct.unpack

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
