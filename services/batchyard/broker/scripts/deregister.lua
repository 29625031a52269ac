-- Removes a process that has ended or is about to, and reports the items that it had claimed as lost.
--
-- ARGV: pool, stage, shm domain, process, reason, the blame of its items, the culprit's id or '', the
--   culprit's blame

local keys, domain, process = stage_keys(ARGV[1], ARGV[2]), ARGV[3], ARGV[4]
redis.call('DEL', report_key(process), lease_key(process), wakeup_key(process), commands_key(process))
redis.call('DEL', newer_key(process))
redis.call('SREM', processes_key(ARGV[1]), process)
redis.call('ZREM', keys.readers(domain), process)
redis.call('ZREM', keys.receivers(domain), process)
stop_listening(keys, domain, process)

-- Items whose lease expired were reported with no blame, so they are reported again with it.
local items = redis.call('SMEMBERS', expired_claims_key(process))
redis.call('DEL', expired_claims_key(process))
for _, id in ipairs(redis.call('ZRANGE', keys.claimed, 0, -1)) do
  if redis.call('HGET', item_key(id), 'holder') == process then items[#items + 1] = id end
end
for _, id in ipairs(items) do report_lost(id, ARGV[5], id == ARGV[7] and ARGV[8] or ARGV[6]) end
