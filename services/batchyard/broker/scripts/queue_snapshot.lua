-- Shows a process what it could claim, and has it rung if more comes. Drops dead tickets from the fronts.
-- ARGV: pool, stage, place, process, the following stage or ''
-- Returns the time; the registry's version; whether orders wait; how many processes of the following stage take
--   tensors at this place; {name, length, front ticket, when that came} of each queue; and {name, bytes, length}
--   of each following one.

local pool, place, process = ARGV[1], ARGV[3], ARGV[4]
local keys, following = stage_keys(pool, ARGV[2]), stage_keys(pool, ARGV[5])
redis.call('DEL', bell_key(process)) -- which also lets this run in a full Redis
listen(keys, place, process)

local function live_front(name)
  for _ = 1, 1000 do
    local ticket = redis.call('ZRANGE', keys.queue(name), 0, 0)[1]
    if not ticket then return settle(keys, name, 0) end
    local since = not is_overdue(ticket) and redis.call('HGET', item_key(item_of(ticket)), 'since')
    if since then return ticket, since end
    settle(keys, name, -dequeue(keys, name, ticket))
  end
  ring(process) -- the rest next time, so that Redis is not held up
end

local queues, ahead = {}, {}
for _, name in ipairs(readable_queues(keys, place)) do
  local ticket, since = live_front(name)
  if ticket then queues[#queues + 1] = {name, redis.call('ZCARD', keys.queue(name)), ticket, since} end
end
for _, name in ipairs(readable_queues(following, place)) do
  ahead[#ahead + 1] = {name, redis.call('HGET', following.backlog, name), redis.call('ZCARD', following.queue(name))}
end
return {
  now,
  redis.call('HGET', REGISTRY, 'version'),
  redis.call('EXISTS', orders_key(process)),
  count_live(following.takers(place)),
  queues,
  ahead,
}
