-- Removes items from wherever they are.
-- ARGV: ids...
-- Returns {stage, 1 if it was claimed} of the first that was still there, or nothing.

local found = {}
for _, id in ipairs(ARGV) do
  local pool, stage, name, ticket, holder =
    unpack(redis.call('HMGET', item_key(id), 'pool', 'stage', 'queue', 'ticket', 'holder'))
  if pool then
    local keys = stage_keys(pool, stage)
    redis.call('DEL', item_key(id))
    redis.call('ZREM', keys.held, id)
    settle(keys, name, -(dequeue(keys, name, ticket) or 0))
    if #found == 0 then found = {stage, holder == '' and 0 or 1} end
  end
end
return found
