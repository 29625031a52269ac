-- Removes items from wherever they are.
-- ARGV: ids...

run_even_if_full()
for _, id in ipairs(ARGV) do withdraw(id) end
