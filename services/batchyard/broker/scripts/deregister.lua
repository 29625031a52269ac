-- A process has ended, or is about to: what it still holds is lost, and nothing of it stays.
-- ARGV: pool, stage, place, process, why, the blame of its items, one item or '' and that item's own blame

local keys, place, process = stage_keys(ARGV[1], ARGV[2]), ARGV[3], ARGV[4]
redis.call('DEL', process_key(process), lease_key(process), bell_key(process), orders_key(process))
redis.call('SREM', processes_key(ARGV[1]), process)
redis.call('ZREM', keys.readers(place), process)
redis.call('ZREM', keys.takers(place), process)
stop_listening(keys, place, process)

local items = redis.call('SMEMBERS', lapsed_key(process)) -- their gateways have yet to hear of the blame
redis.call('DEL', lapsed_key(process))
for _, id in ipairs(redis.call('ZRANGE', keys.held, 0, -1)) do
  if redis.call('HGET', item_key(id), 'holder') == process then items[#items + 1] = id end
end
for _, id in ipairs(items) do lose(id, ARGV[5], id == ARGV[7] and ARGV[8] or ARGV[6]) end
