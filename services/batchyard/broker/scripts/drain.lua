-- A process that has been told to stop wants no more tensors, and asks what it still owes to its place.
-- ARGV: pool, stage, place, process, the preceding stage or ''
-- Returns 1 if items wait that no colleague will read, and the items that its neighbours may yet send there.

local keys, preceding, place = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5]), ARGV[3]
redis.call('ZREM', keys.takers(place), ARGV[4])
if count_live(keys.takers(place)) > 0 then return {0, {}} end

local waits, coming = 0, {}
for _, name in ipairs(readable_queues(keys, place)) do
  if place_of(name) == place then waits = 1 end
end
for _, id in ipairs(redis.call('ZRANGE', preceding.held, 0, -1)) do
  local holder, takes_steps = unpack(redis.call('HMGET', item_key(id), 'holder', 'chunks'))
  if holder and not takes_steps and redis.call('ZSCORE', preceding.readers(place), holder) then
    coming[#coming + 1] = id
  end
end
return {waits, coming}
