-- What a pool's processes hold. It reads every such item, so it is not a part of the survey.
-- ARGV: pool, the ms after which an item lingers, stages...
-- Returns, for each stage, the revision of each item; and that of each item which lingers, held or at the front of
--   a queue. One that takes steps is at work, however long it stays.

local stages, lingering = {}, {}

-- Notes the item if it lingers, and returns its revision unless it has gone.
local function inspect(id)
  local name, since, chunks = unpack(redis.call('HMGET', item_key(id), 'queue', 'since', 'chunks'))
  if not name then return nil end
  local revision = revision_of(name)
  if not chunks and now - since >= tonumber(ARGV[2]) then lingering[#lingering + 1] = revision end
  return revision
end

for i = 3, #ARGV do
  local keys, revisions = stage_keys(ARGV[1], ARGV[i]), {}
  for _, id in ipairs(redis.call('ZRANGE', keys.held, now, '+inf', 'BYSCORE')) do
    revisions[#revisions + 1] = inspect(id)
  end
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    local front = redis.call('ZRANGE', keys.queue(name), 0, 0)[1]
    if front then inspect(item_of(front)) end
  end
  stages[#stages + 1] = revisions
end
return {stages, lingering}
