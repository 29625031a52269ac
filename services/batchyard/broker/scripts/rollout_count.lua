-- Adds a gateway's counts to a candidate's evidence, unless the controller has deleted that.
--
-- ARGV: id; then for each count: field, amount

local key = rollout_key(ARGV[1])
if redis.call('EXISTS', key) == 0 then return end
run_even_if_full()
for i = 2, #ARGV, 2 do redis.call('HINCRBY', key, ARGV[i], ARGV[i + 1]) end
redis.call('HSET', key, 'changed', now_text)
