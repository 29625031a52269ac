-- Queues requests for preprocess. Each request is admitted whole or not at all.
--
-- ARGV: the milliseconds by which an item's key outlives its deadline; then for each request: registry
--   version, pool, queue, priority, timeout in ms, age in ms, most items that may be queued (0 for no limit),
--   number of entries; then for each of its items and blocks: id, size, body
-- Returns a `SubmitResult` for each request.

local ACCEPTED, STALE_REGISTRY, QUEUE_FULL = 0, 1, 2
local version = redis.call('HGET', REGISTRY, 'version')
-- This maps each revision to its number of queued items, in all stages and from all gateways.
local waiting = {}

local function count_waiting(pool, revision)
  local total, pattern = 0, '*/' .. revision .. '/*'
  for _, stage in ipairs({'preprocess', 'infer', 'postprocess'}) do
    local keys = stage_keys(pool, stage)
    local found = redis.call('HSCAN', keys.backlog, 0, 'MATCH', pattern, 'COUNT', 100000)[2]
    for i = 1, #found, 2 do
      if not holds_chunks(found[i]) then total = total + queue_length(keys, found[i]) end
    end
  end
  return total
end

local results, by_pool, at = {}, {}, 2
while at <= #ARGV do
  local known_version, pool, name, priority, timeout, age, max_queued, entries = unpack(ARGV, at, at + 7)
  local first, result, count = at + 8, ACCEPTED, 0
  at = first + 3 * entries
  for i = first, at - 1, 3 do count = count + count_items(ARGV[i]) end
  local revision = revision_of(name)
  waiting[revision] = waiting[revision] or count_waiting(pool, revision)
  if known_version ~= version then
    result = STALE_REGISTRY
  elseif max_queued ~= '0' and waiting[revision] + count > tonumber(max_queued) then
    result = QUEUE_FULL
  else
    by_pool[pool] = by_pool[pool] or {keys = stage_keys(pool, 'preprocess'), added_bytes = {}}
    local keys, added_bytes = by_pool[pool].keys, by_pool[pool].added_bytes
    local terms = string.format('%d:%d', priority, now + timeout)
    local score = queue_score(priority, now - age) -- A replayed item keeps its position in the queue.
    for i = first, at - 1, 3 do
      redis.call('HSET', item_key(ARGV[i]), 'pool', pool, 'terms', terms, 'score', score)
      redis.call('PEXPIRE', item_key(ARGV[i]), timeout + ARGV[1])
      enqueue(keys, 'preprocess', name, ARGV[i], ARGV[i + 1], 0, ARGV[i + 2], terms, score)
    end
    added_bytes[name] = 0
    waiting[revision] = waiting[revision] + count
  end
  results[#results + 1] = result
end
for pool, each in pairs(by_pool) do
  announce_entries(each.keys, each.added_bytes)
  record_activity(pool)
end
return results
