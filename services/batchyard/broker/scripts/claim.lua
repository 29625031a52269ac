-- Claims entries of one queue for a process. Of all processes that ask for an entry, exactly one gets its
-- item. An entry whose deadline has passed is dropped.
-- The local receivers are counted in the same atomic step. So a receiver that starts to drain is either not
-- counted here, or sees these items claimed and waits for them.
--
-- ARGV: pool, stage, shm domain, process, previous stage or '', next stage or '', claim number, queue,
--   entries...
-- Returns {id, body, milliseconds queued, local receivers} for each item that the process got.

local keys, upstream = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5])
local process, number, name, claimed, removed_bytes = ARGV[4], ARGV[7], ARGV[8], {}, 0
local local_receivers = count_live(stage_keys(ARGV[1], ARGV[6]).receivers(ARGV[3]))
stop_listening(keys, ARGV[3], process) -- It will take a new snapshot when this work is done.
-- A process that has no lease gets one, which lasts until its next heartbeat.
redis.call('SET', lease_key(process), 0, 'PX', LEASE_MS, 'NX')
for i = 9, #ARGV do
  local bytes, id = dequeue(keys, name, ARGV[i]), item_of(ARGV[i])
  removed_bytes = removed_bytes + (bytes or 0)
  local item = bytes and not is_expired(ARGV[i]) and redis.call('HMGET', item_key(id), 'body', 'since')
  if item and item[1] then
    redis.call('HSET', item_key(id), 'holder', process, 'claim', number)
    redis.call('ZADD', keys.claimed, string.format('%d', now + redis.call('PTTL', item_key(id))), id)
    claimed[#claimed + 1] = {id, item[1], now - item[2], local_receivers}
  end
end
redis.call('PEXPIRE', keys.claimed, LONG_TTL_MS)
update_backlog(keys, name, -removed_bytes)
-- This queue is shorter now, which may relieve the backpressure on the previous stage's queues or streams.
if holds_chunks(name) or redis.call('EXISTS', upstream.backlog) == 1 then
  notify_listeners(upstream, ANY_DOMAIN)
end
return claimed
