-- Hands claimed items to the following stage, or ends them with a reply to their gateway.
-- Only an item's holder can, and only once.
-- ARGV: pool, stage, place, process, the following stage or ''; then id, queue ('' for a reply), size, bytes,
--   body of each item
-- Returns the ids of the items that no caller waits for any more.

local keys, following = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5])
local abandoned, gained = {}, {}
run_even_if_full()
for i = 6, #ARGV, 5 do
  local id, name, size, bytes, body = unpack(ARGV, i, i + 4)
  local holder, terms, score = unpack(redis.call('HMGET', item_key(id), 'holder', 'terms', 'score'))
  if not holder then
    abandoned[#abandoned + 1] = id
  elseif holder == ARGV[4] then
    redis.call('ZREM', keys.held, id)
    if name == '' then
      redis.call('DEL', item_key(id))
      reply(id, body)
    else
      enqueue(following, ARGV[5], name, id, size, bytes, body, terms, score)
      gained[name] = (gained[name] or 0) + bytes
    end
  end
end
announce(following, gained)
return abandoned
