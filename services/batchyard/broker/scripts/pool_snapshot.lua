-- Reads the state of a pool, and forgets the processes whose reports have expired.
--
-- ARGV: pool, stages...
-- Returns {queued, claimed} for each stage; {stage, revision, length} for each queue; the report of each live
--   process; the time of the pool's last activity, if that was recent; the bytes queued in shared memory;
--   the time; and the circuit breakers' records, which crash_records.lua writes.

local counts, queues, reports, shm_bytes = {}, {}, {}, 0
for i = 2, #ARGV do
  local keys, waiting, claimed = stage_keys(ARGV[1], ARGV[i]), 0, 0
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    local length = queue_length(keys, name)
    waiting = waiting + length
    if domain_of(name) ~= ANY_DOMAIN then shm_bytes = shm_bytes + redis.call('HGET', keys.backlog, name) end
    queues[#queues + 1] = {ARGV[i], revision_of(name), length}
  end
  for _, id in ipairs(redis.call('ZRANGE', keys.claimed, now, '+inf', 'BYSCORE')) do
    claimed = claimed + count_items(id)
  end
  counts[#counts + 1] = {waiting, claimed}
end
for _, id in ipairs(redis.call('SMEMBERS', processes_key(ARGV[1]))) do
  local report = redis.call('GET', report_key(id))
  if report then reports[#reports + 1] = report else redis.call('SREM', processes_key(ARGV[1]), id) end
end
local crash_records = redis.call('HGETALL', CRASH_RECORDS)
return {counts, queues, reports, redis.call('GET', activity_key(ARGV[1])), shm_bytes, now, crash_records}
