-- A supervisor says that its process is at work, though a call that holds the GIL may have stopped its heartbeat.
-- ARGV: pool, stage, place, process, ms that its report stands
-- Returns 1 if the process keeps others waiting: it holds several items, or some are queued for it.

local keys, place, process = stage_keys(ARGV[1], ARGV[2]), ARGV[3], ARGV[4]
run_even_if_full()
redis.call('SET', lease_key(process), redis.call('GET', lease_key(process)) or 0, 'PX', LEASE_MS)
redis.call('PEXPIRE', process_key(process), ARGV[5])
redis.call('PEXPIRE', processes_key(ARGV[1]), ARGV[5])
mark_reader(keys, place, process, redis.call('ZSCORE', keys.takers(place), process))

local held = 0
for _, id in ipairs(redis.call('ZRANGE', keys.held, 0, -1)) do
  if redis.call('HGET', item_key(id), 'holder') == process then held = held + 1 end
end
return (held > 1 or #readable_queues(keys, place) > 0) and 1 or 0
