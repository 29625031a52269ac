-- A stage process's heartbeat. It renews its lease, and rings if any work waits, so a lost call delays no
-- item for long. About once a second, one process of each stage also looks for the stage's lost items.
-- ARGV: pool, stage, place, process, report, ms that the report stands, the number of its oldest open claim,
--   1 if it wants more tensors, the following stage or ''
-- Returns the registry's version; the orders that have come for the process; 1 if work waits for it; the number
--   of other places where the following stage takes tensors, and of those that this stage is absent from.

local stage, place, process = ARGV[2], ARGV[3], ARGV[4]
local keys = stage_keys(ARGV[1], stage)

local function free_held_items()
  for _, id in ipairs(redis.call('ZRANGE', keys.held, 0, -1)) do
    local holder, claim = unpack(redis.call('HMGET', item_key(id), 'holder', 'claim'))
    local oldest = holder and tonumber(redis.call('GET', lease_key(holder)))
    if not holder then
      redis.call('ZREM', keys.held, id)
    elseif not oldest then
      lose(id, 'the ' .. stage .. ' process that held it fell silent')
      redis.call('SADD', lapsed_key(holder), id) -- its container's next supervisor may yet say why
      redis.call('PEXPIRE', lapsed_key(holder), RESTART_MS)
    elseif (tonumber(claim) or oldest) < oldest then
      lose(id, 'the ' .. stage .. ' process that held it lost touch with Redis')
    end
  end
end

local function free_stranded_items()
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    if place_of(name) ~= ANYWHERE and count_live(keys.readers(place_of(name))) == 0 then
      for _, ticket in ipairs(redis.call('ZRANGE', keys.queue(name), 0, 1999)) do
        settle(keys, name, -dequeue(keys, name, ticket))
        if redis.call('EXISTS', item_key(item_of(ticket))) == 1 then
          lose(item_of(ticket), 'no ' .. stage .. ' process can reach its tensors')
        end
      end
    end
  end
end

-- A gap in the patrols may be Redis's own, in which every lease ran out: all get time to renew theirs.
local function patrol()
  local due = tonumber(redis.call('GET', keys.patrol))
  if due and now < due then return end
  redis.call('SET', keys.patrol, now + (due and 500 or 1500), 'PX', 3500)
  if not due then return end
  free_held_items()
  free_stranded_items()
end

local function count_other_places(following)
  local others, unfed = 0, 0
  for _, each in ipairs(redis.call('ZRANGE', following.places, 0, -1)) do
    if each ~= place and count_live(following.takers(each)) > 0 then
      others = others + 1
      if count_live(keys.takers(each)) == 0 then unfed = unfed + 1 end
    end
  end
  return others, unfed
end

local orders = redis.call('LRANGE', orders_key(process), 0, -1)
redis.call('DEL', orders_key(process), lapsed_key(process)) -- which also lets this run in a full Redis
redis.call('SET', process_key(process), ARGV[5], 'PX', ARGV[6])
redis.call('SADD', processes_key(ARGV[1]), process)
redis.call('PEXPIRE', processes_key(ARGV[1]), ARGV[6])
redis.call('SET', lease_key(process), ARGV[7], 'PX', LEASE_MS)
mark_reader(keys, place, process, ARGV[8] == '1')
listen(keys, place, process)
patrol()
local waits = #readable_queues(keys, place) > 0
if waits then ring(process) end
local others, unfed = count_other_places(stage_keys(ARGV[1], ARGV[9]))
return {redis.call('HGET', REGISTRY, 'version'), orders, waits and 1 or 0, others, unfed}
