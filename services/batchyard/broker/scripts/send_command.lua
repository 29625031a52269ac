-- Gives an order to each live process of a pool.
-- ARGV: pool, order, 1 if a pool that sleeps is to wake for it

if ARGV[3] == '1' then note_call(ARGV[1]) end
for _, process in ipairs(redis.call('SMEMBERS', processes_key(ARGV[1]))) do
  redis.call('RPUSH', orders_key(process), ARGV[2])
  redis.call('PEXPIRE', orders_key(process), UNREAD_MS)
  ring(process)
end
