-- Deletes items, whether they are queued or claimed.
--
-- ARGV: item ids...

run_even_if_full()
for _, id in ipairs(ARGV) do delete_item(id) end
