-- Admits requests, each whole or not at all.
-- ARGV: ms that an item outlives its deadline; then for each request: registry version, pool, queue,
--   priority, timeout in ms, count; then id, size, body of each item
-- Returns, for each request, 1; or 0 if it was built on a registry that has since changed.

local version = redis.call('HGET', REGISTRY, 'version')
local results, at = {}, 2
while at <= #ARGV do
  local pool, name, priority, timeout, count = unpack(ARGV, at + 1, at + 5)
  local current, first = ARGV[at] == version, at + 6
  at = first + 3 * count
  if current then
    local keys = stage_keys(pool, 'preprocess')
    local terms = string.format('%d:%d', priority, now + timeout)
    local score = string.format('%d', priority * 1e13 + now)
    for i = first, at - 1, 3 do
      redis.call('HSET', item_key(ARGV[i]), 'pool', pool, 'terms', terms, 'score', score)
      redis.call('PEXPIRE', item_key(ARGV[i]), timeout + ARGV[1])
      enqueue(keys, 'preprocess', name, ARGV[i], ARGV[i + 1], 0, ARGV[i + 2], terms, score)
    end
    announce(keys, {[name] = 0})
  end
  results[#results + 1] = current and 1 or 0
end
return results
