-- Adds one second of a gateway's request statistics, or reads those of all gateways. Old ones are removed.
--
-- ARGV: how many milliseconds statistics are kept, the statistics to add (omit them to read)
-- Returns {age in milliseconds, statistics} for each member, when it reads.

-- As the first write, this removal also lets the script run in a full Redis.
redis.call('ZREMRANGEBYSCORE', REQUEST_STATS, 0, now - ARGV[1])
if ARGV[2] then
  redis.call('ZADD', REQUEST_STATS, now_text, ARGV[2])
  redis.call('PEXPIRE', REQUEST_STATS, ARGV[1])
  return
end
local found, stats = redis.call('ZRANGE', REQUEST_STATS, 0, -1, 'WITHSCORES'), {}
for i = 1, #found, 2 do stats[#stats + 1] = {now - found[i + 1], found[i]} end
return stats
