-- Moves claimed items to the next stage, or finishes them with a reply to their gateway. Only the process
-- that claimed an item can commit it, and only once.
--
-- ARGV: pool, stage, shm domain, process, next stage or ''; then for each item: id, queue ('' for a reply),
--   size, bytes, body
-- Returns the ids of the items that Redis no longer has.

local keys, downstream = stage_keys(ARGV[1], ARGV[2]), stage_keys(ARGV[1], ARGV[5])
local abandoned, added_bytes = {}, {}

local SMALL_REPLY_BYTES, REPLIES_PER_READ, MAX_UNREAD_BYTES = 4096, 128, 64 * 2 ^ 20

-- Counts a reply against the bytes that one revision may have waiting for a gateway that has fallen behind,
-- or has died. Returns false if there is no room. A gateway's next read is not counted.
local function reserve_unread(id, bytes)
  if bytes <= SMALL_REPLY_BYTES then return true end
  local replies = replies_key(string.match(id, '^[^-]+'))
  local behind = redis.call('LLEN', replies) - REPLIES_PER_READ
  if behind < 0 then return true end
  -- This list holds the running total of bytes after each counted reply. At most `behind` of them are unread.
  local totals = replies .. ':' .. revision_of(redis.call('HGET', item_key(id), 'queue'))
  if redis.call('EXISTS', totals) == 0 then redis.call('RPUSH', totals, 0) end
  redis.call('LTRIM', totals, -behind - 1, -1)
  redis.call('PEXPIRE', totals, UNREAD_TTL_MS)
  local total = redis.call('LINDEX', totals, -1) + bytes
  if total - redis.call('LINDEX', totals, 0) > MAX_UNREAD_BYTES then return false end
  return redis.call('RPUSH', totals, string.format('%d', total))
end

local function delete_pieces(id, pieces)
  for number = 1, pieces do redis.call('HDEL', item_key(id), 'piece:' .. number) end
  redis.call('HDEL', item_key(id), 'pieces')
end

run_even_if_full()
for i = 6, #ARGV, 5 do
  local id, name, size, bytes, body = unpack(ARGV, i, i + 4)
  local holder, terms, score, pieces =
    unpack(redis.call('HMGET', item_key(id), 'holder', 'terms', 'score', 'pieces'))
  if not holder then
    abandoned[#abandoned + 1] = id
  elseif holder == ARGV[4] then
    redis.call('ZREM', keys.claimed, id)
    if name == '' and not reserve_unread(id, #body) then
      report_lost(id, "its gateway had too many of this model's answers left to read")
    elseif name == '' then
      redis.call('DEL', item_key(id))
      send_reply(id, body)
    else
      if pieces then delete_pieces(id, pieces) end
      enqueue(downstream, ARGV[5], name, id, size, bytes, body, terms, score)
      added_bytes[name] = (added_bytes[name] or 0) + bytes
    end
  end
end
announce_entries(downstream, added_bytes)
return abandoned
