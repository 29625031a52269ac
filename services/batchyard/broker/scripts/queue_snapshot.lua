-- Shows a process what it could claim, and subscribes it to notifications of new work. Entries of expired or
-- deleted items are dropped from the fronts of the queues.
--
-- ARGV: pool, stage, shm domain, process, next stage or ''
-- Returns the time; the registry's version; 1 if commands are waiting; the number of the next stage's
--   receivers in this shm domain; {name, length, front entry, when it arrived} for each queue; and {name,
--   bytes, length} for each queue of the next stage.

local pool, domain, process = ARGV[1], ARGV[3], ARGV[4]
local keys, downstream = stage_keys(pool, ARGV[2]), stage_keys(pool, ARGV[5])
redis.call('DEL', wakeup_key(process)) -- As the first write, this also lets the script run in a full Redis.
start_listening(keys, domain, process)

-- Returns a queue's first live entry and the time when it arrived, and drops the dead entries before it.
local function first_live_entry(name)
  for _ = 1, 1000 do
    local entry = redis.call('ZRANGE', keys.queue(name), 0, 0)[1]
    if not entry then return update_backlog(keys, name, 0) end
    local since = not is_expired(entry) and redis.call('HGET', item_key(item_of(entry)), 'since')
    if since then return entry, since end
    update_backlog(keys, name, -dequeue(keys, name, entry))
  end
  notify(process) -- The next snapshot drops the rest, so that this one does not block Redis for long.
end

local queues, downstream_queues = {}, {}
for _, name in ipairs(readable_queues(keys, domain)) do
  local entry, since = first_live_entry(name)
  if entry then queues[#queues + 1] = {name, queue_length(keys, name), entry, since} end
end
for _, name in ipairs(readable_queues(downstream, domain)) do
  local bytes = redis.call('HGET', downstream.backlog, name)
  downstream_queues[#downstream_queues + 1] = {name, bytes, queue_length(downstream, name)}
end
return {
  now,
  redis.call('HGET', REGISTRY, 'version'),
  redis.call('EXISTS', commands_key(process)),
  count_live(downstream.receivers(domain)),
  queues,
  downstream_queues,
}
