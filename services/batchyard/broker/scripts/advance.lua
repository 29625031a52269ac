-- Hands claimed items to the following stage, or ends them with a reply to their gateway.
-- Only an item's holder can, and only once.
-- ARGV: pool, stage, the following stage or '', holder; then id, queue ('' for a reply), size, body of each item
-- Returns the ids of the items that no caller waits for any more.

local keys, following = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[3])
local abandoned, changed = {}, {}
-- A Redis at its memory limit lets a script run on if its first write frees memory.
redis.call('ZREMRANGEBYSCORE', keys.held, 0, now)
for i = 5, #ARGV, 4 do
  local id, name, body = ARGV[i], ARGV[i + 1], ARGV[i + 3]
  local item = redis.call('HMGET', item_key(id), 'holder', 'admitted')
  if not item[1] then
    abandoned[#abandoned + 1] = id
  elseif item[1] == ARGV[4] then
    redis.call('ZREM', keys.held, id)
    if name == '' then
      local replies = replies_key(string.match(id, '^[^-]+'))
      redis.call('DEL', item_key(id))
      redis.call('RPUSH', replies, body)
      redis.call('PEXPIRE', replies, 60000) -- a live gateway reads it at once
    else
      enqueue(following, ARGV[3], name, id, ARGV[i + 2], body, item[2])
      changed[name] = true
    end
  end
end
for name in pairs(changed) do settle(following, name) end
return abandoned
