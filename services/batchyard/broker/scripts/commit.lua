-- Moves claimed items to the next stage, or finishes them with a reply to their gateway. Only the process
-- that claimed an item can commit it, and only once.
--
-- ARGV: pool, stage, shm domain, process, next stage or ''; then for each item: id, queue ('' for a reply),
--   size, bytes, body
-- Returns the ids of the items that Redis no longer has.

local keys, downstream = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5])
local abandoned, added_bytes = {}, {}
run_even_if_full()
for i = 6, #ARGV, 5 do
  local id, name, size, bytes, body = unpack(ARGV, i, i + 4)
  local holder, terms, score = unpack(redis.call('HMGET', item_key(id), 'holder', 'terms', 'score'))
  if not holder then
    abandoned[#abandoned + 1] = id
  elseif holder == ARGV[4] then
    redis.call('ZREM', keys.claimed, id)
    if name == '' then
      redis.call('DEL', item_key(id))
      send_reply(id, body)
    else
      enqueue(downstream, ARGV[5], name, id, size, bytes, body, terms, score)
      added_bytes[name] = (added_bytes[name] or 0) + bytes
    end
  end
end
announce_entries(downstream, added_bytes)
return abandoned
