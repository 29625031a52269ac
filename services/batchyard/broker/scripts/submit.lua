-- Admits requests, each whole or not at all.
-- ARGV: for each request: registry version, pool, queue, timeout in ms, count; then id, size, body of each item
-- Returns, for each request, 1; or 0 if it was built on a registry that has since changed.

local version = redis.call('HGET', REGISTRY, 'version')
local results, at = {}, 1
while at <= #ARGV do
  local pool, name, timeout, count = ARGV[at + 1], ARGV[at + 2], ARGV[at + 3], tonumber(ARGV[at + 4])
  local current, first = ARGV[at] == version, at + 5
  at = first + 3 * count
  if current then
    local keys = stage_keys(pool, 'preprocess')
    for i = first, at - 1, 3 do
      redis.call('HSET', item_key(ARGV[i]), 'pool', pool, 'admitted', now)
      redis.call('PEXPIRE', item_key(ARGV[i]), timeout)
      enqueue(keys, 'preprocess', name, ARGV[i], ARGV[i + 1], ARGV[i + 2], now)
    end
    settle(keys, name)
  end
  results[#results + 1] = current and 1 or 0
end
return results
