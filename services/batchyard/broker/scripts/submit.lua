-- Admits requests, each whole or not at all.
-- ARGV: ms that an item outlives its deadline; then for each request: registry version, pool, queue,
--   priority, timeout in ms, age in ms, the most items that may wait (0: any number), count; then id, size,
--   body of each item
-- Returns an `Entrance` for each request.

local ADMITTED, STALE, FULL = 0, 1, 2
local version = redis.call('HGET', REGISTRY, 'version')
local waiting = {} -- by revision: its items, in any stage and from any gateway

local function count_waiting(pool, revision)
  local total, pattern = 0, '*/' .. revision .. '/*'
  for _, stage in ipairs({'preprocess', 'infer', 'postprocess'}) do
    local keys = stage_keys(pool, stage)
    local found = redis.call('HSCAN', keys.backlog, 0, 'MATCH', pattern, 'COUNT', 100000)[2]
    for i = 1, #found, 2 do
      if not holds_chunks(found[i]) then total = total + redis.call('ZCARD', keys.queue(found[i])) end
    end
  end
  return total
end

local results, called, at = {}, {}, 2
while at <= #ARGV do
  local known, pool, name, priority, timeout, age, most, count = unpack(ARGV, at, at + 7)
  local first, result = at + 8, ADMITTED
  at = first + 3 * count
  local revision = revision_of(name)
  waiting[revision] = waiting[revision] or count_waiting(pool, revision)
  if known ~= version then
    result = STALE
  elseif most ~= '0' and waiting[revision] + count > tonumber(most) then
    result = FULL
  else
    called[pool] = called[pool] or {keys = stage_keys(pool, 'preprocess'), gained = {}}
    local keys, gained = called[pool].keys, called[pool].gained
    local terms = string.format('%d:%d', priority, now + timeout)
    local score = string.format('%d', priority * 1e13 + now - age) -- an item sent again keeps its turn
    for i = first, at - 1, 3 do
      redis.call('HSET', item_key(ARGV[i]), 'pool', pool, 'terms', terms, 'score', score)
      redis.call('PEXPIRE', item_key(ARGV[i]), timeout + ARGV[1])
      enqueue(keys, 'preprocess', name, ARGV[i], ARGV[i + 1], 0, ARGV[i + 2], terms, score)
    end
    gained[name] = 0
    waiting[revision] = waiting[revision] + count
  end
  results[#results + 1] = result
end
for pool, each in pairs(called) do
  announce(each.keys, each.gained)
  note_call(pool)
end
return results
