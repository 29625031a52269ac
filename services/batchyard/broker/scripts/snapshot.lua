-- Shows a process what it could claim. Changes nothing.
-- ARGV: pool, stage, the following stage or '', place, depth
-- Returns whether the following stage has a reader at this place, and {name, oldest, tickets} of each queue.

local pool, place = ARGV[1], ARGV[4]
local keys, queues = stage_keys(pool, ARGV[2]), {}
for _, name in ipairs(readable_queues(keys, place)) do
  local tickets = redis.call('ZRANGE', keys.queue(name), 0, ARGV[5] - 1)
  if #tickets > 0 then
    queues[#queues + 1] = {name, redis.call('ZSCORE', keys.queue(name), tickets[1]), table.concat(tickets, ' ')}
  end
end
return {redis.call('EXISTS', stage_keys(pool, ARGV[3]).reader(place)), queues}
