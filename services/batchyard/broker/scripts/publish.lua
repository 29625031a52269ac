-- Replaces the registry, and notifies the pools' processes. A revision that leaves the registry is kept until
-- its last item must have expired.
--
-- ARGV: 1 to write only if Redis has no registry, version, models, pools; then for each revision and each
--   ConfigMap: key, value ('' keeps the stored value)

if ARGV[1] == '1' and redis.call('EXISTS', REGISTRY) == 1 then return end
run_even_if_full()
for key in string.gmatch(redis.call('HGET', REGISTRY, 'keys') or '', '%S+') do
  redis.call('PEXPIRE', key, LONG_TTL_MS)
end
local keys = {}
for i = 5, #ARGV, 2 do
  if ARGV[i + 1] == '' then redis.call('PERSIST', ARGV[i]) else redis.call('SET', ARGV[i], ARGV[i + 1]) end
  keys[#keys + 1] = ARGV[i]
end
redis.call('HSET', REGISTRY, 'version', ARGV[2], 'models', ARGV[3], 'keys', table.concat(keys, ' '))
for pool in string.gmatch(ARGV[4], '%S+') do
  for _, process in ipairs(redis.call('SMEMBERS', processes_key(pool))) do notify(process) end
end
