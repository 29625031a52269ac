-- Stops new tensors from being sent to a process that is shutting down, and tells it which items it must
-- still run because no other process can reach their tensors.
--
-- ARGV: pool, stage, shm domain, process, previous stage or ''
-- Returns 1 if such items are queued, or else 0; and the ids of the items that the previous stage may still
--   send to this shm domain.

local keys, upstream, domain = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5]), ARGV[3]
redis.call('ZREM', keys.receivers(domain), ARGV[4])
if count_live(keys.receivers(domain)) > 0 then return {0, {}} end

local has_queued, incoming = 0, {}
for _, name in ipairs(readable_queues(keys, domain)) do
  if domain_of(name) == domain then has_queued = 1 end
end
for _, id in ipairs(redis.call('ZRANGE', upstream.claimed, 0, -1)) do
  local holder, is_stream = unpack(redis.call('HMGET', item_key(id), 'holder', 'chunks'))
  if holder and not is_stream and redis.call('ZSCORE', upstream.readers(domain), holder) then
    incoming[#incoming + 1] = id
  end
end
return {has_queued, incoming}
