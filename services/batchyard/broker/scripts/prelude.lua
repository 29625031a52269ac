-- Put in front of every script: the names of the keys, Redis's clock, and the steps that scripts share.

local PREFIX = 'batchyard:'
local ANYWHERE = 'any'
local FORGET_MS = 90000000 -- a little over the longest timeout that a model may have

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local REGISTRY = PREFIX .. 'registry' -- hash: version, models, revisions
local function revision_key(id) return PREFIX .. 'revision:' .. id end
local function item_key(id) return PREFIX .. 'item:' .. id end -- hash; expires at the item's deadline
local function replies_key(gateway) return PREFIX .. 'replies:' .. gateway end
local function process_key(id) return PREFIX .. 'process:' .. id end -- its last report; expires
local function processes_key(pool) return PREFIX .. pool .. ':processes' end

-- A queue is named "place/revision/kind", and holds tickets "item:size" scored by time of admission.
local function stage_keys(pool, stage)
  local base = PREFIX .. pool .. ':' .. stage
  return {
    queues = base .. ':queues', -- the names of the queues that hold anything
    held = base .. ':held', -- claimed items, scored by deadline
    queue = function(name) return base .. ':queue:' .. name end,
    bell = function(place) return base .. ':bell:' .. place end,
    reader = function(place) return base .. ':reader:' .. place end, -- exists while one is alive there
  }
end

local function place_of(queue) return string.match(queue, '^[^/]+') end

local function readable_queues(keys, place)
  local names = {}
  for _, name in ipairs(redis.call('SMEMBERS', keys.queues)) do
    if place_of(name) == place or place_of(name) == ANYWHERE then names[#names + 1] = name end
  end
  return names
end

-- Wakes one reader, unless a call is already waiting for one. The call is a Celery task with no
-- arguments, in kombu's own envelope, so that it is sent in the same atomic step as the work.
local function ring(keys, place)
  local bell = keys.bell(place)
  if redis.call('EXISTS', bell) == 1 then return end
  local id = bell .. ':' .. clock[1] .. '.' .. clock[2]
  redis.call('LPUSH', bell, cjson.encode({
    body = 'W1tdLCB7fSwge31d', -- [[], {}, {}]
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {lang = 'py', task = 'batchyard.drain', id = id},
    properties = {body_encoding = 'base64', delivery_tag = id, delivery_info = {exchange = '', routing_key = bell}},
  }))
  redis.call('PEXPIRE', bell, FORGET_MS)
end

-- Call after a queue has changed: it keeps the list of queues true, and rings while work remains.
local function settle(keys, name)
  if redis.call('PEXPIRE', keys.queue(name), FORGET_MS) == 1 then
    redis.call('SADD', keys.queues, name)
    redis.call('PEXPIRE', keys.queues, FORGET_MS)
    ring(keys, place_of(name))
  else
    redis.call('SREM', keys.queues, name)
  end
end

local function enqueue(keys, stage, name, id, size, body, admitted)
  local ticket = id .. ':' .. size
  redis.call('HSET', item_key(id), 'body', body, 'stage', stage, 'queue', name, 'ticket', ticket,
    'since', now, 'holder', '')
  redis.call('ZADD', keys.queue(name), admitted, ticket)
end

