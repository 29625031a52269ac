-- What a pool's processes hold. It reads every such item, so it is not a part of the survey.
-- ARGV: pool, stages...
-- Returns, for each stage, the revision of each item.

local stages = {}
for i = 2, #ARGV do
  local revisions = {}
  for _, id in ipairs(redis.call('ZRANGE', stage_keys(ARGV[1], ARGV[i]).held, now, '+inf', 'BYSCORE')) do
    local name = redis.call('HGET', item_key(id), 'queue')
    if name then revisions[#revisions + 1] = string.match(name, '/([^/]+)') end
  end
  stages[#stages + 1] = revisions
end
return stages
