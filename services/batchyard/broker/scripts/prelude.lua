-- Put in front of every script: the names of the keys, Redis's clock, and the steps that scripts share.

local PREFIX = 'batchyard:'
local ANYWHERE = 'any'
local FORGET_MS = 90000000 -- a little over the longest timeout that a model may have
local UNREAD_MS = 60000 -- for what a live process reads at once
local LEASE_MS = 5000 -- how long a silent process keeps its items
local RESTART_MS = 360000 -- a little over the kubelet's longest back-off

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local now_text = string.format('%d', now) -- a number is slow to pass to a command

local REGISTRY = PREFIX .. 'registry' -- hash: version, models, and the keys of its revisions and files
local TALLIES = PREFIX .. 'tallies' -- the gateways' counts of the last seconds, scored by time
local function item_key(id) return PREFIX .. 'item:' .. id end -- hash; expires just after the item's deadline
local function replies_key(gateway) return PREFIX .. 'replies:' .. gateway end
local function process_key(id) return PREFIX .. 'process:' .. id end -- its last report; expires
local function lease_key(process) return PREFIX .. 'lease:' .. process end -- its oldest open claim; expires
local function lapsed_key(process) return PREFIX .. 'lapsed:' .. process end -- what it held when it fell silent
local function bell_key(process) return PREFIX .. 'bell:' .. process end
local function orders_key(process) return PREFIX .. 'orders:' .. process end
local function processes_key(pool) return PREFIX .. pool .. ':processes' end
local function call_key(pool) return PREFIX .. pool .. ':call' end -- when it was last asked for anything; expires

-- A queue is named "place/revision/kind". It holds tickets "item:size:bytes:priority:deadline", scored by
-- priority and then by time of admission.
local function stage_keys(pool, stage)
  local base = PREFIX .. pool .. ':' .. stage
  return {
    backlog = base .. ':backlog', -- hash: the bytes of tensors in each queue that holds anything
    held = base .. ':held', -- claimed items, scored by deadline
    queue = function(name) return base .. ':tickets:' .. name end,
    listeners = function(place) return base .. ':listeners:' .. place end, -- who wants to hear of new work
    readers = function(place) return base .. ':readers:' .. place end, -- scored by the end of their leases
    takers = function(place) return base .. ':takers:' .. place end, -- the readers that want more tensors
    places = base .. ':places', -- those that have had a taker of late
    patrol = base .. ':patrol', -- when lost items are next looked for
  }
end

local function place_of(queue) return string.match(queue, '^[^/]+') end
local function revision_of(queue) return string.match(queue, '/([^/]+)') end
local function holds_chunks(queue) return string.sub(queue, -9) == '/(chunks)' end
local function item_of(ticket) return string.match(ticket, '^[^:]+') end
local function bytes_of(ticket) return tonumber(string.match(ticket, '^[^:]+:%d+:(%d+)')) end
local function is_overdue(ticket) return tonumber(string.match(ticket, '%d+$')) <= now end

-- A Redis at its memory limit lets a script run on if its first write is one that can only free memory.
local function run_even_if_full() redis.call('DEL', PREFIX .. 'nothing') end

-- Keeps a pool awake. Its queues alone would not: a quick request comes and goes between two looks at them.
local function note_call(pool) redis.call('SET', call_key(pool), clock[1] .. '.' .. clock[2], 'PX', LEASE_MS) end

-- These two are for sorted sets whose members each have a lease.
local function count_live(key) return redis.call('ZCOUNT', key, now, '+inf') end

local function renew(key, member)
  redis.call('ZADD', key, now + LEASE_MS, member)
  redis.call('ZREMRANGEBYSCORE', key, 0, now)
  redis.call('PEXPIRE', key, LEASE_MS)
end

local function mark_reader(keys, place, process, takes_more)
  renew(keys.readers(place), process)
  if not takes_more then return redis.call('ZREM', keys.takers(place), process) end
  renew(keys.takers(place), process)
  renew(keys.places, place)
end

local function readable_queues(keys, place)
  local names = {}
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    if place_of(name) == place or place_of(name) == ANYWHERE then names[#names + 1] = name end
  end
  return names
end

-- Tells a process to take a snapshot, unless a call is already waiting for it. The call is a Celery task
-- with no arguments, in kombu's own envelope, so that it is sent in the same atomic step as the work.
local function ring(process)
  local bell = bell_key(process)
  if redis.call('EXISTS', bell) == 1 then return end
  local id = process .. ':' .. clock[1] .. '.' .. clock[2]
  redis.call('LPUSH', bell, cjson.encode({
    body = 'W1tdLCB7fSwge31d', -- [[], {}, {}]
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {lang = 'py', task = 'batchyard.drain', id = id},
    properties = {body_encoding = 'base64', delivery_tag = id, delivery_info = {exchange = '', routing_key = bell}},
  }))
  redis.call('PEXPIRE', bell, UNREAD_MS)
end

local function listen(keys, place, process)
  for _, each in ipairs({place, ANYWHERE}) do
    if redis.call('SADD', keys.listeners(each), process) == 1 then
      redis.call('PEXPIRE', keys.listeners(each), FORGET_MS)
    end
  end
end

local function stop_listening(keys, place, process)
  redis.call('SREM', keys.listeners(place), process)
  redis.call('SREM', keys.listeners(ANYWHERE), process)
end

-- Rings for all who listen, and not for one: that one might lack the model.
local function wake(keys, place)
  for _, process in ipairs(redis.call('SMEMBERS', keys.listeners(place))) do ring(process) end
  redis.call('DEL', keys.listeners(place))
end

-- Call after a queue has changed, with the bytes that it gained or lost.
local function settle(keys, name, bytes)
  if redis.call('PEXPIRE', keys.queue(name), FORGET_MS) == 1 then
    redis.call('HINCRBY', keys.backlog, name, string.format('%d', bytes))
    redis.call('PEXPIRE', keys.backlog, FORGET_MS)
  else
    redis.call('HDEL', keys.backlog, name)
  end
end

-- Call after queues have gained tickets, with the bytes that each gained.
local function announce(keys, gained)
  for name, bytes in pairs(gained) do
    settle(keys, name, bytes)
    wake(keys, place_of(name))
  end
end

-- `terms` is "priority:deadline".
local function enqueue(keys, stage, name, id, size, bytes, body, terms, score)
  local ticket = id .. ':' .. size .. ':' .. bytes .. ':' .. terms
  redis.call('HSET', item_key(id), 'body', body, 'stage', stage, 'queue', name, 'ticket', ticket,
    'since', now_text, 'holder', '')
  redis.call('ZADD', keys.queue(name), score, ticket)
end

-- Returns the ticket's bytes, or nothing if it was not in the queue.
local function dequeue(keys, name, ticket)
  if redis.call('ZREM', keys.queue(name), ticket) == 1 then return bytes_of(ticket) end
end

-- Removes an item from wherever it is, with those of its chunks that still wait. Returns true if it was there.
local function withdraw(id)
  local pool, stage, name, ticket, chunks =
    unpack(redis.call('HMGET', item_key(id), 'pool', 'stage', 'queue', 'ticket', 'chunks'))
  if not pool then return end
  for number = (tonumber(chunks) or 0) - 1, 0, -1 do
    if not withdraw(string.format('%s_%08x', id, number)) then break end
  end
  local keys = stage_keys(pool, stage)
  redis.call('DEL', item_key(id))
  redis.call('ZREM', keys.held, id)
  settle(keys, name, -(dequeue(keys, name, ticket) or 0))
  return true
end

local replied = {}
local function reply(id, body)
  local replies = replies_key(string.match(id, '^[^-]+'))
  redis.call('RPUSH', replies, body)
  replied[replies] = replied[replies] or redis.call('PEXPIRE', replies, UNREAD_MS)
end

-- Ends this attempt at an item, and tells its gateway, which will make another. The body is a `Reply`.
local function lose(id, why, blame)
  withdraw(id)
  local failure = {status = 503, code = 'item_lost', message = why}
  reply(id, cmsgpack.pack({type = 'reply.1', item = id, failure = failure, blame = blame}))
end

