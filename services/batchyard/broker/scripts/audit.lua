-- Finds the items that a gateway awaits and Redis no longer has. It says so on the gateway's own list, so
-- that a reply which is already on its way comes first.
-- ARGV: ids...

run_even_if_full()
for _, id in ipairs(ARGV) do
  if redis.call('EXISTS', item_key(id)) == 0 then lose(id, 'Redis lost it, or its answer') end
end
