-- Returns claimed items, untouched, to their places in their queue. Only an item's holder can.
-- ARGV: pool, stage, place, process, ids...

local keys, gained = stage_keys(ARGV[1], ARGV[2]), {}
run_even_if_full()
for i = 5, #ARGV do
  local holder, name, ticket, score =
    unpack(redis.call('HMGET', item_key(ARGV[i]), 'holder', 'queue', 'ticket', 'score'))
  if holder == ARGV[4] then
    redis.call('ZREM', keys.held, ARGV[i])
    redis.call('HSET', item_key(ARGV[i]), 'holder', '')
    redis.call('ZADD', keys.queue(name), score, ticket)
    gained[name] = (gained[name] or 0) + bytes_of(ticket)
  end
end
announce(keys, gained)
