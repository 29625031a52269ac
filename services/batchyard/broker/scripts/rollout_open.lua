-- Lets gateways add evidence for the registry's candidates, and deletes that of all others. An update that is
-- undone and made again has the same id, and must start from nothing.
--
-- ARGV: the ids of all candidates

run_even_if_full()
local is_kept = {}
for _, id in ipairs(ARGV) do
  is_kept[id] = true
  redis.call('SADD', ROLLOUTS, id)
  redis.call('HSETNX', rollout_key(id), 'changed', now_text)
end
for _, id in ipairs(redis.call('SMEMBERS', ROLLOUTS)) do
  if not is_kept[id] then
    redis.call('SREM', ROLLOUTS, id)
    redis.call('DEL', rollout_key(id))
  end
end
