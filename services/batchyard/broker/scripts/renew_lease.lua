-- Renews a process's lease on its supervisor's word. A call that holds the GIL can stop the heartbeat of a
-- process that is working well.
--
-- ARGV: pool, stage, shm domain, process, the report's TTL in milliseconds
-- Returns 1 if the process keeps other items waiting: it has claimed several, or some are queued for it.

local keys, domain, process = stage_keys(ARGV[1], ARGV[2]), ARGV[3], ARGV[4]
run_even_if_full()
redis.call('SET', lease_key(process), redis.call('GET', lease_key(process)) or 0, 'PX', LEASE_MS)
redis.call('PEXPIRE', report_key(process), ARGV[5])
redis.call('PEXPIRE', newer_key(process), ARGV[5])
redis.call('PEXPIRE', processes_key(ARGV[1]), ARGV[5])
register_reader(keys, domain, process, redis.call('ZSCORE', keys.receivers(domain), process))

local claimed = 0
for _, id in ipairs(redis.call('ZRANGE', keys.claimed, 0, -1)) do
  if redis.call('HGET', item_key(id), 'holder') == process then claimed = claimed + count_items(id) end
end
return (claimed > 1 or #readable_queues(keys, domain) > 0) and 1 or 0
