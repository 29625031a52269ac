-- Sends a load command to each live process of a pool.
--
-- ARGV: pool, command, 1 if a pool that is scaled to zero should wake for it

if ARGV[3] == '1' then record_activity(ARGV[1]) end
for _, process in ipairs(redis.call('SMEMBERS', processes_key(ARGV[1]))) do
  redis.call('RPUSH', commands_key(process), ARGV[2])
  redis.call('PEXPIRE', commands_key(process), UNREAD_TTL_MS)
  notify(process)
end
