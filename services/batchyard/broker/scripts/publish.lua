-- Replaces the registry, and tells the pools. What leaves it is kept until its last item must have ended.
-- ARGV: version, models, pools; then key and value of each revision and set of files ('': leave it as it is)

for key in string.gmatch(redis.call('HGET', REGISTRY, 'keys') or '', '%S+') do
  redis.call('PEXPIRE', key, FORGET_MS)
end
local keys = {}
for i = 4, #ARGV, 2 do
  if ARGV[i + 1] == '' then redis.call('PERSIST', ARGV[i]) else redis.call('SET', ARGV[i], ARGV[i + 1]) end
  keys[#keys + 1] = ARGV[i]
end
redis.call('HSET', REGISTRY, 'version', ARGV[1], 'models', ARGV[2], 'keys', table.concat(keys, ' '))
for pool in string.gmatch(ARGV[3], '%S+') do
  for _, process in ipairs(redis.call('SMEMBERS', processes_key(pool))) do ring(process) end
end
