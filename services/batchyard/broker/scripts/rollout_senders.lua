-- Renews a gateway's lease among those that have shadow copies for a pool.
--
-- ARGV: pool, gateway
-- Returns how many gateways have such a lease.

local key = PREFIX .. ARGV[1] .. ':copy-senders'
run_even_if_full()
renew_member(key, ARGV[2])
return count_live(key)
