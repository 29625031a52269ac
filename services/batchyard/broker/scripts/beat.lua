-- A stage process's heartbeat. It also rings for any work that waits, so a lost call delays no item for long.
-- ARGV: pool, stage, place, process id, report, ms to live (0: the process is leaving)
-- Returns the registry's version.

local keys, place, id = stage_keys(ARGV[1], ARGV[2]), ARGV[3], ARGV[4]
if ARGV[6] == '0' then
  redis.call('DEL', process_key(id), keys.reader(place)) -- another reader's next beat puts it back
  redis.call('SREM', processes_key(ARGV[1]), id)
else
  redis.call('SET', process_key(id), ARGV[5], 'PX', ARGV[6])
  redis.call('SET', keys.reader(place), '', 'PX', ARGV[6])
  redis.call('SADD', processes_key(ARGV[1]), id)
  redis.call('PEXPIRE', processes_key(ARGV[1]), ARGV[6])
end
for _, name in ipairs(readable_queues(keys, place)) do settle(keys, name) end
return redis.call('HGET', REGISTRY, 'version')
