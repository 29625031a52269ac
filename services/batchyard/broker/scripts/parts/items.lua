-- This part of every script claims and deletes items, and replies to their gateways.

local MAX_SCRIPT_BODY_BYTES = 2 ^ 16 -- large_bodies.py has it too.

-- Returns an item's body and when it was queued. A large body is '' here, and its process reads it itself:
-- passing it through a script would block Redis four times as long.
local function read_item(id, bytes)
  local limit = MAX_SCRIPT_BODY_BYTES
  if tonumber(bytes) <= limit or redis.call('HSTRLEN', item_key(id), 'body') <= limit then
    return redis.call('HMGET', item_key(id), 'body', 'since')
  end
  return {'', redis.call('HGET', item_key(id), 'since')}
end

-- Claims entries of one queue for a process, under a claim number, and drops those whose deadline has passed.
-- Returns {id, body, milliseconds queued, local receivers} for each item that the process got.
-- The caller counts the local receivers in the same script. So a receiver that starts to drain is either not
-- counted, or sees these items claimed and waits for them.
local function claim_entries(keys, upstream, name, entries, process, number, local_receivers)
  local claimed, removed_bytes = {}, 0
  -- A process that has no lease gets one, which lasts until its next heartbeat.
  redis.call('SET', lease_key(process), 0, 'PX', LEASE_MS, 'NX')
  for _, entry in ipairs(entries) do
    local bytes, id = dequeue(keys, name, entry), item_of(entry)
    removed_bytes = removed_bytes + (bytes or 0)
    local item = bytes and not is_expired(entry) and read_item(id, bytes)
    if item and item[1] then
      redis.call('HSET', item_key(id), 'holder', process, 'claim', number)
      redis.call('ZADD', keys.claimed, string.format('%d', now + redis.call('PTTL', item_key(id))), id)
      claimed[#claimed + 1] = {id, item[1], now - item[2], local_receivers}
    end
  end
  redis.call('PEXPIRE', keys.claimed, LONG_TTL_MS)
  update_backlog(keys, name, -removed_bytes)
  if keys.stage == 'preprocess' and #claimed > 1 then
    local flows = flows_key(revision_of(name))
    if redis.call('HSET', flows, 'claimed', claimed[1][1]) == 1 then
      redis.call('PEXPIRE', flows, FLOWS_TTL_MS) -- The hash may be new.
    end
  end
  -- This queue is shorter now, which may relieve the backpressure on the previous stage's queues or streams.
  if holds_chunks(name) or redis.call('EXISTS', upstream.backlog) == 1 then
    notify_listeners(upstream, ANY_DOMAIN)
  end
  return claimed
end

-- Deletes an item, whether it is queued or claimed, with those of its chunks that Redis still has. Returns
-- true if the item existed.
local function delete_item(id)
  local pool, stage, name, entry, chunks =
    unpack(redis.call('HMGET', item_key(id), 'pool', 'stage', 'queue', 'ticket', 'chunks'))
  if not pool then return end
  for number = (tonumber(chunks) or 0) - 1, 0, -1 do
    if not delete_item(string.format('%s_%08x', id, number)) then break end
  end
  local keys = stage_keys(pool, stage)
  redis.call('DEL', item_key(id))
  redis.call('ZREM', keys.claimed, id)
  update_backlog(keys, name, -(dequeue(keys, name, entry) or 0))
  return true
end

local has_fresh_ttl = {}

-- Sends a reply to the gateway whose id begins the item's id. Each list's expiry is set once for each script.
local function send_reply(id, body)
  local replies = replies_key(string.match(id, '^[^-]+'))
  redis.call('RPUSH', replies, body)
  has_fresh_ttl[replies] = has_fresh_ttl[replies] or redis.call('PEXPIRE', replies, UNREAD_TTL_MS)
end

-- Deletes an item and sends its gateway the `Reply` item_lost, so that the gateway can submit it again.
local function report_lost(id, why, blame)
  delete_item(id)
  local failure = {status = 503, code = 'item_lost', message = why}
  send_reply(id, cmsgpack.pack({type = 'reply.1', item = id, failure = failure, blame = blame}))
end
