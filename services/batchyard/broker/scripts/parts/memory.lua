-- This part of submit.lua and reserve_answer.lua reads how full Redis is.

local memory_reading

-- Returns Redis's `used` and `limit` in bytes. The limit is nil if none is set, or if INFO is forbidden.
-- The script's arguments count as used already, so storing them adds little.
local function read_memory()
  if not memory_reading then
    local info = redis.pcall('INFO', 'memory')
    if type(info) ~= 'string' then info = '' end
    local limit = tonumber(string.match(info, '\nmaxmemory:(%d+)'))
    local used = tonumber(string.match(info, '\nused_memory:(%d+)'))
    memory_reading = {used = used, limit = limit ~= 0 and limit or nil}
  end
  return memory_reading
end
