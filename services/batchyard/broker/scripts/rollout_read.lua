-- Reads the evidence of candidates.
--
-- ARGV: ids
-- Returns the time, and the fields of each candidate's hash, which are none if it is not open.

local found = {}
for i, id in ipairs(ARGV) do found[i] = redis.call('HGETALL', rollout_key(id)) end
return {now, found}
