-- How a pool stands.
-- ARGV: pool, stages...
-- Returns {waiting, held} of each stage; {stage, revision, waiting} of each queue; each live process's report;
--   when the pool was last called, if that was just now; and the bytes that wait in shared memory.

local counts, queues, reports, shared = {}, {}, {}, 0
for i = 2, #ARGV do
  local keys, waiting = stage_keys(ARGV[1], ARGV[i]), 0
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    local length = redis.call('ZCARD', keys.queue(name))
    waiting = waiting + length
    if place_of(name) ~= ANYWHERE then shared = shared + redis.call('HGET', keys.backlog, name) end
    queues[#queues + 1] = {ARGV[i], revision_of(name), length}
  end
  counts[#counts + 1] = {waiting, redis.call('ZCOUNT', keys.held, now, '+inf')}
end
for _, id in ipairs(redis.call('SMEMBERS', processes_key(ARGV[1]))) do
  local report = redis.call('GET', process_key(id))
  if report then reports[#reports + 1] = report else redis.call('SREM', processes_key(ARGV[1]), id) end
end
return {counts, queues, reports, redis.call('GET', call_key(ARGV[1])), shared}
