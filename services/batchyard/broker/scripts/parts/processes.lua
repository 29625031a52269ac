-- This part of every script records which pools are in use and which processes are alive, and notifies idle
-- processes of new work.

-- Records that a pool is in use, so that it is not scaled to zero. Its queues alone would not show that,
-- because a quick request comes and goes between two of the operator's snapshots.
local function record_activity(pool)
  redis.call('SET', activity_key(pool), clock[1] .. '.' .. clock[2], 'PX', LEASE_MS)
end

-- Counts the members of a sorted set whose leases have not expired.
local function count_live(key) return redis.call('ZCOUNT', key, now, '+inf') end

-- Renews one member's lease in a sorted set, and removes the members whose leases have expired.
local function renew_member(key, member)
  redis.call('ZADD', key, now + LEASE_MS, member)
  redis.call('ZREMRANGEBYSCORE', key, 0, now)
  redis.call('PEXPIRE', key, LEASE_MS)
end

-- Records that a process is alive in its shm domain, and whether it accepts new tensors.
local function register_reader(keys, domain, process, is_receiver)
  renew_member(keys.readers(domain), process)
  if not is_receiver then return redis.call('ZREM', keys.receivers(domain), process) end
  renew_member(keys.receivers(domain), process)
  renew_member(keys.domains, domain)
end

-- Tells a process to take a snapshot, unless a notification is already waiting for it. The notification is a
-- Celery task with no arguments. It is written here, in kombu's own envelope, so that it is sent in the same
-- atomic step as the work.
local function notify(process)
  local wakeup = wakeup_key(process)
  if redis.call('EXISTS', wakeup) == 1 then return end
  local id = process .. ':' .. clock[1] .. '.' .. clock[2]
  local delivery_info = {exchange = '', routing_key = wakeup}
  redis.call('LPUSH', wakeup, cjson.encode({
    body = 'W1tdLCB7fSwge31d', -- This is "[[], {}, {}]" in base64.
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {lang = 'py', task = 'batchyard.drain', id = id},
    properties = {body_encoding = 'base64', delivery_tag = id, delivery_info = delivery_info},
  }))
  redis.call('PEXPIRE', wakeup, UNREAD_TTL_MS)
end

local function start_listening(keys, domain, process)
  for _, each in ipairs({domain, ANY_DOMAIN}) do
    if redis.call('SADD', keys.listeners(each), process) == 1 then
      redis.call('PEXPIRE', keys.listeners(each), LONG_TTL_MS)
    end
  end
end

local function stop_listening(keys, domain, process)
  redis.call('SREM', keys.listeners(domain), process)
  redis.call('SREM', keys.listeners(ANY_DOMAIN), process)
end

-- Notifies every listener of an shm domain. One would not be enough, because it might not have the model
-- loaded.
local function notify_listeners(keys, domain)
  for _, process in ipairs(redis.call('SMEMBERS', keys.listeners(domain))) do notify(process) end
  redis.call('DEL', keys.listeners(domain))
end
