-- This part of submit.lua decides whether a request is within the limits that all gateways share.

-- These are the values of `SubmitResult`.
local ACCEPTED, STALE_REGISTRY, QUEUE_FULL, MEMORY_FULL, OVER_QUEUE_QUOTA, OVER_RATE_QUOTA = 0, 1, 2, 3, 4, 5

local HIGHEST_PRIORITY, LOWEST_PRIORITY = 0, 2
local BURST_MS = 1000 -- A tenant that has been quiet may send this much of its rate at once.
local SMALL_BYTES = 256 * 1024 -- A revision may always hold this much, so light traffic never reads INFO.
local MAX_OVERSHOOT = 1.25 -- Light traffic is admitted until Redis uses this multiple of its maxmemory.

-- This write changes nothing, and fails if Redis is past its maxmemory.
local probe = redis.pcall('SET', PREFIX .. 'nothing', '', 'XX')
local write_error = type(probe) == 'table' and probe.err and probe

-- Returns the error with which Redis refuses the whole submit, if it does. The large bodies of a flood take
-- memory while they arrive, even if they are then refused, and that must not shut other models out.
local function refuse_everything()
  if not write_error then return end
  local used, limit = read_memory().used, read_memory().limit
  if not (used and limit) or used > MAX_OVERSHOOT * limit then return write_error end
  run_even_if_full()
end

-- Applies the rule of `has_room` in policy/admission.py.
local function has_room_in_queue(request, waiting)
  local limit, count = request.max_queued, request.count
  if not limit or waiting.items + count <= limit then return true end
  local own = waiting:of_tenant(request.tenant, HIGHEST_PRIORITY, request.priority)
  return (own + count) + (waiting:down_to(request.priority) + count) <= 2 * limit
end

-- A revision may hold as many bytes as Redis has free, so one flood gets half of the memory and three get a
-- quarter each. As in the queue, bytes of other tenants and of lower priorities count half. A revision that
-- holds next to nothing may send any request that fits.
local function has_room_in_memory(request, waiting)
  local held = waiting.bytes
  if held + request.bytes <= SMALL_BYTES then return true end
  if write_error then return false end
  if held <= SMALL_BYTES then return true end
  local memory = read_memory()
  if not (memory.limit and memory.used) then return true end
  local own_items = waiting:of_tenant(request.tenant, HIGHEST_PRIORITY, request.priority)
  local own = held * own_items / math.max(waiting.items, 1) -- This is an estimate, since classes count items.
  return (own + request.bytes) + (held + request.bytes) <= 2 * (memory.limit - memory.used)
end

local function is_within_queue_quota(request, waiting)
  local limit, count = request.quota_queued, request.count
  if not limit or waiting.items + count <= limit then return true end
  return waiting:of_tenant(request.tenant, HIGHEST_PRIORITY, LOWEST_PRIORITY) + count <= limit
end

-- Charges a request to its tenant's rate, or returns the milliseconds until it could be. This is the generic
-- cell rate algorithm. A request needs the allowance for only one input, and the rest becomes a debt.
local function charge_rate(request)
  if not request.rate then return end
  local key, input_ms = rate_key(request.model, request.tenant, request.rate), 1000 / request.rate
  local debt = math.max((tonumber(redis.call('GET', key)) or 0) - now, 0)
  local wait = debt + math.min(input_ms, BURST_MS) - BURST_MS
  if wait > 0.5 then return math.ceil(wait) end
  debt = debt + request.count * input_ms
  redis.call('SET', key, string.format('%.4f', now + debt), 'PX', string.format('%d', math.ceil(debt)))
end

-- Returns the `SubmitResult` for a new request, and the milliseconds to wait if those are known. The rate
-- comes last, so that a refused request is not charged.
local function admit(request, waiting)
  if not is_within_queue_quota(request, waiting) then return OVER_QUEUE_QUOTA end
  if not has_room_in_queue(request, waiting) then return QUEUE_FULL end
  if not has_room_in_memory(request, waiting) then return MEMORY_FULL end
  local wait = charge_rate(request)
  return wait and OVER_RATE_QUOTA or ACCEPTED, wait
end

