-- Claims entries of one queue for a process. Of all processes that ask for an entry, exactly one gets its
-- item.
--
-- ARGV: pool, stage, shm domain, process, previous stage or '', next stage or '', claim number, queue,
--   entries...
-- Returns what claim_entries does.

local keys, upstream = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5])
local local_receivers, entries = count_live(stage_keys(ARGV[1], ARGV[6]).receivers(ARGV[3])), {}
for i = 9, #ARGV do entries[#entries + 1] = ARGV[i] end
stop_listening(keys, ARGV[3], ARGV[4]) -- It will take a new snapshot when this work is done.
return claim_entries(keys, upstream, ARGV[8], entries, ARGV[4], ARGV[7], local_receivers)
