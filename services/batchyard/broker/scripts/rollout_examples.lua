-- Takes or renews the lease under which one gateway runs a candidate's examples, and records their result.
--
-- ARGV: id, gateway; and the result once there is one, which is '' or the failure
-- Returns 1 if the gateway has the lease. No one gets it while the evidence is not open, or after a result.

local key = rollout_key(ARGV[1])
local changed, result, runner, lease =
  unpack(redis.call('HMGET', key, 'changed', 'examples', 'runner', 'lease'))
if not changed or result or (runner and runner ~= ARGV[2] and tonumber(lease) > now) then return 0 end
run_even_if_full()
redis.call('HSET', key, 'runner', ARGV[2], 'lease', string.format('%d', now + LEASE_MS))
if ARGV[3] then redis.call('HSET', key, 'examples', ARGV[3], 'changed', now_text) end
return 1
