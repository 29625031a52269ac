-- Reports as lost each of a gateway's items that Redis no longer has. The report goes on the gateway's list
-- of replies, so a real reply that is already there arrives first.
--
-- ARGV: item ids...

run_even_if_full()
for _, id in ipairs(ARGV) do
  if redis.call('EXISTS', item_key(id)) == 0 then report_lost(id, 'Redis lost it, or its answer') end
end
