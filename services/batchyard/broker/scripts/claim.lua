-- Takes tickets from one queue. Of all who ask for a ticket, one gets its item.
-- ARGV: pool, stage, queue, holder, tickets...
-- Returns {id, body, ms waited} of each item won. Those whose deadline has passed are dropped.

local keys, name, won = stage_keys(ARGV[1], ARGV[2]), ARGV[3], {}
for i = 5, #ARGV do
  if redis.call('ZREM', keys.queue(name), ARGV[i]) == 1 then
    local id = string.match(ARGV[i], '^[^:]+')
    local item = redis.call('HMGET', item_key(id), 'body', 'since')
    if item[1] then
      redis.call('HSET', item_key(id), 'holder', ARGV[4])
      redis.call('ZADD', keys.held, now + redis.call('PTTL', item_key(id)), id)
      won[#won + 1] = {id, item[1], now - item[2]}
    end
  end
end
redis.call('PEXPIRE', keys.held, FORGET_MS)
settle(keys, name)
return won
