-- Changes the `CrashRecord`s of the circuit breakers, if any change is given, and reads them all.
--
-- ARGV: for each change: revision, the record that it must have now ('' for none, '*' for any), its new
--   record ('' for none), and the new record's TTL in milliseconds
-- Returns the number of changes that were made; the time; and each revision followed by its record.

local changes = 0
for at = 1, #ARGV, 4 do
  local revision, expected, record, ttl = unpack(ARGV, at, at + 3)
  local stored = redis.call('HGET', CRASH_RECORDS, revision) or ''
  if stored ~= record and (expected == stored or expected == '*') then
    run_even_if_full()
    if record == '' then
      redis.call('HDEL', CRASH_RECORDS, revision)
    else
      redis.call('HSET', CRASH_RECORDS, revision, record)
      if redis.call('PTTL', CRASH_RECORDS) < tonumber(ttl) then redis.call('PEXPIRE', CRASH_RECORDS, ttl) end
    end
    changes = changes + 1
  end
end
return {changes, now, redis.call('HGETALL', CRASH_RECORDS)}
