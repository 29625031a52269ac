-- This part of every script reads and changes the queues, and keeps their counts in step.
--
-- The scripts move a block exactly as they move an item. They differ only in counts, which are of items.

local function domain_of(queue) return string.match(queue, '^[^/]+') end
local function revision_of(queue) return string.match(queue, '/([^/]+)') end
local function holds_chunks(queue) return string.sub(queue, -9) == '/(chunks)' end
local function item_of(entry) return string.match(entry, '^[^:]+') end
local function count_items(id) return tonumber(string.match(id, 'x(%d+)$')) or 1 end
local function bytes_of(entry) return tonumber(string.match(entry, '^[^:]+:%d+:(%d+)')) end
local function is_expired(entry) return tonumber(string.match(entry, '%d+$')) <= now end

-- A class is the items of one priority and one tenant. A tenant is the tag of a key in an item's id, or ''.
local function class_name(priority, tenant) return priority .. ':' .. tenant end
local function class_of(entry)
  local tenant, priority = string.match(entry, '^[^:k]*k?(%x*)[^:]*:%d+:%d+:(%d)')
  return class_name(priority, tenant)
end

-- This class is not counted, since it is whatever the others leave of a queue's length.
local DEFAULT_CLASS = '1:'

-- Returns the score that orders a queue: first by priority, and then by time, which may be virtual.
local function queue_score(priority, time) return string.format('%.3f', priority * PRIORITY_SPAN + time) end

-- Returns the names of the non-empty queues that a process in this shm domain can read.
local function readable_queues(keys, domain)
  local names = {}
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    if domain_of(name) == domain or domain_of(name) == ANY_DOMAIN then names[#names + 1] = name end
  end
  return names
end

-- This maps the key of a queue's classes to the changes that are yet to be stored, by class.
local class_changes = {}

local function store_class_counts(keys, name)
  if not next(class_changes) then return end
  local key = keys.classes(name)
  for class, change in pairs(class_changes[key] or {}) do
    if redis.call('HINCRBY', key, class, string.format('%d', change)) <= 0 then
      redis.call('HDEL', key, class)
    end
  end
  if class_changes[key] then redis.call('PEXPIRE', key, LONG_TTL_MS) end
  class_changes[key] = nil
end

-- Updates the backlog after a queue has changed. `bytes` is what the queue gained, or is negative for a loss.
local function update_backlog(keys, name, bytes)
  store_class_counts(keys, name)
  if redis.call('PEXPIRE', keys.queue(name), LONG_TTL_MS) == 1 then
    redis.call('HINCRBY', keys.backlog, name, string.format('%d', bytes))
    redis.call('PEXPIRE', keys.backlog, LONG_TTL_MS)
  else
    redis.call('HDEL', keys.backlog, name)
  end
end

-- Updates the backlog and notifies the listeners after queues have gained entries. `added_bytes` maps the
-- name of each such queue to the bytes that it gained.
local function announce_entries(keys, added_bytes)
  for name, bytes in pairs(added_bytes) do
    update_backlog(keys, name, bytes)
    notify_listeners(keys, domain_of(name))
  end
end

-- Returns the number of items in a queue.
local function queue_length(keys, name)
  local entries = redis.call('ZCARD', keys.queue(name))
  return entries > 0 and entries + (redis.call('HGET', keys.extra_items, name) or 0) or 0
end

-- Counts an entry in, if `sign` is 1, or out, if it is -1: in its class, and as a block's extra items.
local function count_entry(keys, name, entry, sign)
  local items, class = count_items(item_of(entry)), class_of(entry)
  if class ~= DEFAULT_CLASS then
    local changes = class_changes[keys.classes(name)] or {}
    class_changes[keys.classes(name)], changes[class] = changes, (changes[class] or 0) + sign * items
  end
  local extra = items - 1
  if extra == 0 then return end
  if redis.call('HINCRBY', keys.extra_items, name, sign * extra) <= 0 then
    redis.call('HDEL', keys.extra_items, name)
  end
  redis.call('PEXPIRE', keys.extra_items, LONG_TTL_MS)
end

local has_gained_entries = {}

-- Adds an entry to a queue. The caller must then call announce_entries.
local function add_entry(keys, name, entry, score)
  local queue = keys.queue(name)
  -- Release 0.1.0 removes entries without counting them out, so the counts restart with each empty queue.
  if not has_gained_entries[queue] and redis.call('EXISTS', queue) == 0 then
    redis.call('HDEL', keys.extra_items, name)
    redis.call('DEL', keys.classes(name))
  end
  has_gained_entries[queue] = true
  redis.call('ZADD', queue, score, entry)
  count_entry(keys, name, entry, 1)
end

-- Stores an item's payload and adds the item to a queue. The caller must then call announce_entries.
-- Any arguments after `score` are more fields and values for the item's hash.
local function enqueue(keys, stage, name, id, size, bytes, body, terms, score, ...)
  local entry = id .. ':' .. size .. ':' .. bytes .. ':' .. terms
  if body == '' then -- The item has its body already.
    redis.call('HSET', item_key(id), 'stage', stage, 'queue', name, 'ticket', entry, 'since', now_text,
      'holder', '', ...)
  else
    redis.call('HSET', item_key(id), 'body', body, 'stage', stage, 'queue', name, 'ticket', entry,
      'since', now_text, 'holder', '', ...)
  end
  add_entry(keys, name, entry, score)
end

-- Removes an entry from a queue and returns its bytes, or returns nothing if it was not there. The caller
-- must then call update_backlog.
local function dequeue(keys, name, entry)
  if redis.call('ZREM', keys.queue(name), entry) == 0 then return end
  count_entry(keys, name, entry, -1)
  return bytes_of(entry)
end
