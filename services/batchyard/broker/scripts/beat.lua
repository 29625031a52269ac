-- A stage process's heartbeat. It also rings if any work waits, so a lost call delays no item for long.
-- ARGV: pool, stage, place, process, report, ms to live (0: the process is leaving)
-- Returns the registry's version, and the orders that have come for the process.

local keys, place, id = stage_keys(ARGV[1], ARGV[2]), ARGV[3], ARGV[4]
local orders = redis.call('LRANGE', orders_key(id), 0, -1)
redis.call('DEL', orders_key(id))
if ARGV[6] == '0' then
  redis.call('DEL', process_key(id), keys.reader(place)) -- another reader's next beat puts it back
  redis.call('SREM', processes_key(ARGV[1]), id)
  stop_listening(keys, place, id)
else
  redis.call('SET', process_key(id), ARGV[5], 'PX', ARGV[6])
  redis.call('SET', keys.reader(place), '', 'PX', ARGV[6])
  redis.call('SADD', processes_key(ARGV[1]), id)
  redis.call('PEXPIRE', processes_key(ARGV[1]), ARGV[6])
  listen(keys, place, id)
  if #readable_queues(keys, place) > 0 then ring(id) end
end
return {redis.call('HGET', REGISTRY, 'version'), orders}
