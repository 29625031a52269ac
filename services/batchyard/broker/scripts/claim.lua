-- Takes tickets from one queue. Of all who ask for a ticket, one gets its item.
-- ARGV: pool, stage, place, process, the preceding stage or '', the following one or '', the claim's number,
--   queue, tickets...
-- Returns {id, body, ms waited, neighbours} of each item won. Those whose deadline has passed are dropped.
-- A neighbour that retires is either no longer counted here, or finds these items held and waits for them.

local keys, preceding = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5])
local process, number, name, won, freed = ARGV[4], ARGV[7], ARGV[8], {}, 0
local neighbours = count_live(stage_keys(ARGV[1], ARGV[6]).takers(ARGV[3]))
stop_listening(keys, ARGV[3], process) -- it will take a snapshot when it is done
redis.call('SET', lease_key(process), 0, 'PX', LEASE_MS, 'NX') -- until its next heartbeat
for i = 9, #ARGV do
  local bytes, id = dequeue(keys, name, ARGV[i]), item_of(ARGV[i])
  freed = freed + (bytes or 0)
  local item = bytes and not is_overdue(ARGV[i]) and redis.call('HMGET', item_key(id), 'body', 'since')
  if item and item[1] then
    redis.call('HSET', item_key(id), 'holder', process, 'claim', number)
    redis.call('ZADD', keys.held, string.format('%d', now + redis.call('PTTL', item_key(id))), id)
    won[#won + 1] = {id, item[1], now - item[2], neighbours}
  end
end
redis.call('PEXPIRE', keys.held, FORGET_MS)
settle(keys, name, -freed)
-- A share has room again, or a stream may go on.
if holds_chunks(name) or redis.call('EXISTS', preceding.backlog) == 1 then wake(preceding, ANYWHERE) end
return won
