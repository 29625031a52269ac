-- Lists a pool's claimed items, and finds stalled ones. It reads every claimed item, which is why it is
-- separate from pool_snapshot. A stream never counts as stalled, however long it runs.
--
-- ARGV: pool, the milliseconds in one stage after which an item is stalled, stages...
-- Returns the revision of each claimed item, for each stage; and the revision of each stalled item that is
--   claimed or at the front of a queue.

local stages, stalled = {}, {}

-- Returns an item's revision, or nil if the item is gone. It adds the revision to `stalled` if the item is.
local function inspect(id)
  local name, since, chunks = unpack(redis.call('HMGET', item_key(id), 'queue', 'since', 'chunks'))
  if not name then return nil end
  local revision = revision_of(name)
  if not chunks and now - since >= tonumber(ARGV[2]) then stalled[#stalled + 1] = revision end
  return revision
end

for i = 3, #ARGV do
  local keys, revisions = stage_keys(ARGV[1], ARGV[i]), {}
  for _, id in ipairs(redis.call('ZRANGE', keys.claimed, now, '+inf', 'BYSCORE')) do
    local revision = inspect(id)
    for _ = 1, count_items(id) do revisions[#revisions + 1] = revision end
  end
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    local front = redis.call('ZRANGE', keys.queue(name), 0, 0)[1]
    if front then inspect(item_of(front)) end
  end
  stages[#stages + 1] = revisions
end
return {stages, stalled}
