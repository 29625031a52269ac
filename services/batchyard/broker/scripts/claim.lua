-- Claims entries of one or more queues for a process. Of all processes that ask for an entry, exactly one gets
-- its item.
--
-- ARGV: pool, stage, shm domain, process, previous stage or '', next stage or '', claim number; then for each
--   queue: its name, the number of entries, and the entries
-- Returns what claim_entries does, for all of the queues in one list.

local keys, upstream = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5])
local local_receivers, claimed, at = count_live(stage_keys(ARGV[1], ARGV[6]).receivers(ARGV[3])), {}, 8
stop_listening(keys, ARGV[3], ARGV[4]) -- It will take a new snapshot when this work is done.
while at <= #ARGV do
  local name, entries = ARGV[at], {}
  for i = 1, tonumber(ARGV[at + 1]) do entries[i] = ARGV[at + 1 + i] end
  for _, item in ipairs(claim_entries(keys, upstream, name, entries, ARGV[4], ARGV[7], local_receivers)) do
    claimed[#claimed + 1] = item
  end
  at = at + 2 + #entries
end
return claimed
