-- Queues chunks of streams for the next stage. Each chunk becomes an item of its own, with the deadline of
-- its parent item. The parents stay claimed, under a new claim number. Only the process that claimed a parent
-- can do either.
--
-- ARGV: pool, stage, shm domain, process, next stage, new claim number, number of parents, parent ids...;
--   then for each chunk: id, queue, size, bytes, body
-- Returns the ids of the parents that this process no longer has a claim on.

local pool, process, stage = ARGV[1], ARGV[4], ARGV[5]
local downstream, first_chunk, gone, added_bytes = stage_keys(pool, stage), 8 + ARGV[7], {}, {}
run_even_if_full()
for i = 8, first_chunk - 1 do
  if redis.call('HGET', item_key(ARGV[i]), 'holder') == process then
    redis.call('HSET', item_key(ARGV[i]), 'claim', ARGV[6])
    redis.call('HSETNX', item_key(ARGV[i]), 'chunks', 0) -- This field also marks the item as a stream.
  else
    gone[#gone + 1] = ARGV[i]
  end
end
for i = first_chunk, #ARGV, 5 do
  local id, name, size, bytes, body = unpack(ARGV, i, i + 4)
  local parent = item_key(string.match(id, '^[^_]+'))
  local holder, terms = unpack(redis.call('HMGET', parent, 'holder', 'terms'))
  if holder == process then
    -- A chunk is scored by its own time, so that an old stream does not always go before a new one.
    local score = queue_score(string.match(terms, '^%d+'), now)
    redis.call('HSET', item_key(id), 'pool', pool, 'terms', terms, 'score', score)
    redis.call('PEXPIRE', item_key(id), math.max(redis.call('PTTL', parent), 1))
    redis.call('HINCRBY', parent, 'chunks', 1)
    enqueue(downstream, stage, name, id, size, bytes, body, terms, score)
    added_bytes[name] = (added_bytes[name] or 0) + bytes
  end
end
announce_entries(downstream, added_bytes)
return gone
