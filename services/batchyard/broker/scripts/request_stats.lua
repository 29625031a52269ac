-- Adds a gateway's tally of its last second, or reads those of all gateways. Older ones drop out.
-- ARGV: ms that a tally is kept, and the tally to add, if any
-- Returns, if it added none, {ms since it came, tally} of each.

redis.call('ZREMRANGEBYSCORE', TALLIES, 0, now - ARGV[1]) -- which also lets this run in a full Redis
if ARGV[2] then
  redis.call('ZADD', TALLIES, now_text, ARGV[2])
  redis.call('PEXPIRE', TALLIES, ARGV[1])
  return
end
local found, tallies = redis.call('ZRANGE', TALLIES, 0, -1, 'WITHSCORES'), {}
for i = 1, #found, 2 do tallies[#tallies + 1] = {now - found[i + 1], found[i]} end
return tallies
