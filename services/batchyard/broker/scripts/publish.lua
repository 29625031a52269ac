-- Replaces the registry. A revision that leaves it is kept until its last item must have ended.
-- ARGV: version, models; then id and body of each revision

for id in string.gmatch(redis.call('HGET', REGISTRY, 'revisions') or '', '%S+') do
  redis.call('PEXPIRE', revision_key(id), FORGET_MS)
end
local ids = {}
for i = 3, #ARGV, 2 do
  redis.call('SET', revision_key(ARGV[i]), ARGV[i + 1])
  ids[#ids + 1] = ARGV[i]
end
redis.call('HSET', REGISTRY, 'version', ARGV[1], 'models', ARGV[2], 'revisions', table.concat(ids, ' '))
