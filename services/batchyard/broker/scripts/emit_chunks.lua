-- Sends chunks of claimed items to the following stage, each as an item of its own with its parent's deadline.
-- The parents stay held, under a new claim. Only their holder can do either.
-- ARGV: pool, stage, place, process, the following stage, the new claim's number, the number of parents, their
--   ids; then id, queue, size, bytes, body of each chunk
-- Returns the ids of the parents that this process holds no longer.

local pool, process, stage = ARGV[1], ARGV[4], ARGV[5]
local following, first_chunk, gone, gained = stage_keys(pool, stage), 8 + ARGV[7], {}, {}
run_even_if_full()
for i = 8, first_chunk - 1 do
  if redis.call('HGET', item_key(ARGV[i]), 'holder') == process then
    redis.call('HSET', item_key(ARGV[i]), 'claim', ARGV[6])
    redis.call('HSETNX', item_key(ARGV[i]), 'chunks', 0) -- which also marks it as taking steps
  else
    gone[#gone + 1] = ARGV[i]
  end
end
for i = first_chunk, #ARGV, 5 do
  local id, name, size, bytes, body = unpack(ARGV, i, i + 4)
  local parent = item_key(string.match(id, '^[^_]+'))
  local holder, terms = unpack(redis.call('HMGET', parent, 'holder', 'terms'))
  if holder == process then
    local score = string.format('%d', string.match(terms, '^%d+') * 1e13 + now) -- so that an old stream does not go before a new one
    redis.call('HSET', item_key(id), 'pool', pool, 'terms', terms, 'score', score)
    redis.call('PEXPIRE', item_key(id), math.max(redis.call('PTTL', parent), 1))
    redis.call('HINCRBY', parent, 'chunks', 1)
    enqueue(following, stage, name, id, size, bytes, body, terms, score)
    gained[name] = (gained[name] or 0) + bytes
  end
end
announce(following, gained)
return gone
