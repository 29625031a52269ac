-- Makes room for a large answer, and creates the list to which its process then appends the pieces. A
-- revision's unread answers may take no more of Redis's memory than they leave free, unless there is only one.
--
-- ARGV: pool, stage, shm domain, process, item id, bytes
-- Returns 0 if there is no room, or else 1. It creates no list for an item that the process no longer holds.

local ASSUMED_MAXMEMORY = 2 ^ 30 -- This is for a Redis that has no limit, or does not tell it.

-- This hash maps the id of each stored answer to "revision bytes". An entry is stale once its list has gone.
local STORED_ANSWERS = PREFIX .. 'answers'
-- This list holds an empty string, and then the pieces of one answer.
local function answer_key(id) return PREFIX .. 'answer:' .. id end

local id, bytes = ARGV[5], tonumber(ARGV[6])
run_even_if_full()
local holder, queue = unpack(redis.call('HMGET', item_key(id), 'holder', 'queue'))
if holder ~= ARGV[4] then return 1 end
local revision = revision_of(queue)

local all, own, unwritten = 0, 0, 0
local entries = redis.call('HGETALL', STORED_ANSWERS)
for i = 1, #entries, 2 do
  if redis.call('EXISTS', answer_key(entries[i])) == 0 then
    redis.call('HDEL', STORED_ANSWERS, entries[i])
  else
    local owner, size = string.match(entries[i + 1], '^(%S+) (%d+)$')
    all = all + size
    if owner == revision then own = own + size end
    -- An answer whose item has yet to be committed is still being written.
    if redis.call('EXISTS', item_key(entries[i])) == 1 then unwritten = unwritten + size end
  end
end

local used, limit = read_memory().used, read_memory().limit
local free = (used and limit and limit - used - unwritten or ASSUMED_MAXMEMORY - all) - bytes
if free < 0 or (own > 0 and own + bytes > free) then return 0 end

redis.call('HSET', STORED_ANSWERS, id, revision .. ' ' .. ARGV[6])
redis.call('PEXPIRE', STORED_ANSWERS, UNREAD_TTL_MS)
redis.call('DEL', answer_key(id))
redis.call('RPUSH', answer_key(id), '')
redis.call('PEXPIRE', answer_key(id), UNREAD_TTL_MS)
return 1
