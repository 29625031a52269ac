-- Returns claimed items, unprocessed, to their old positions in their queue. Only the process that claimed an
-- item can do that.
--
-- ARGV: pool, stage, shm domain, process, item ids...

local keys, added_bytes = stage_keys(ARGV[1], ARGV[2]), {}
run_even_if_full()
for i = 5, #ARGV do
  local holder, name, entry, score =
    unpack(redis.call('HMGET', item_key(ARGV[i]), 'holder', 'queue', 'ticket', 'score'))
  if holder == ARGV[4] then
    redis.call('ZREM', keys.claimed, ARGV[i])
    redis.call('HSET', item_key(ARGV[i]), 'holder', '')
    add_entry(keys, name, entry, score)
    added_bytes[name] = (added_bytes[name] or 0) + bytes_of(entry)
  end
end
announce_entries(keys, added_bytes)
