-- This part of submit.lua decides where a request goes in the queues, by start-time fair queueing.
--
-- An entry's score holds a virtual time, which it keeps in every stage. Each item moves its flow's time on by
-- STEP / weight, so flows with a backlog take turns. A flow with no backlog starts at the clock, which is
-- the time at the front of the revision's queues. Each priority has its own clock and flows.
--
-- A key has two flows: one for short requests and one for long lists, so that the first do not wait for the
-- second. Without a key, each list is a flow, and all single inputs share one, so that no number of them can
-- starve a list.
--
-- The clock is read from the queues, so no stage has to keep it. When nothing waits, it catches up with the
-- real time in milliseconds, which is what release 0.1.0 puts in a score.

local SHORT_REQUEST = 32 -- `SHORT_REQUEST` in policy/admission.py has the same value.
local STEP = 8 -- This is large enough for a score to hold the step of the greatest weight, which is 1000.
local CLAIMED_ITEMS = 1024 -- A flow is taken to have at most this many items in the stages' hands.
local NUDGE = 1 / 128 -- This is about the least difference that a score can hold.
local LAST_TIME = 0.9 * PRIORITY_SPAN -- A clock restarts here, before it reaches the next priority.

local Schedule = {}
Schedule.__index = Schedule

-- Reads the clock of one priority of a revision. `latest` is the end of the last turn that was given out.
local function open_schedule(revision, priority, waiting)
  local key = flows_key(revision)
  local times, claimed = unpack(redis.call('HMGET', key, priority, 'claimed'))
  local clock, latest = string.match(times or '0 0', '(%S+) (%S+)')
  local front = waiting:front(priority, claimed)
  -- A replay can put an old time at the front. The clock does not follow it back, or a flow that began then
  -- would go ahead of all the others for long.
  clock = front and math.max(clock, front) or math.max(latest, now)
  if not front and clock > LAST_TIME then
    redis.call('DEL', key)
    clock, latest = now, now
  end
  local schedule = {key = key, priority = priority, waiting = waiting, has_backlog = front ~= nil, flows = {}}
  schedule.clock, schedule.front, schedule.latest = clock, front or clock, math.max(latest, clock)
  return setmetatable(schedule, Schedule)
end

-- Returns a stored flow, whose next turn is at `finish`. It has a backlog if it has `last`, the id of its
-- last entry.
function Schedule:read_flow(name, request)
  local stored = self.has_backlog and redis.call('HGET', self.key, name)
  local finish, last = string.match(stored or '0 -', '(%S+) (%S+)')
  finish = tonumber(finish)
  if finish <= self.clock - NUDGE then return {finish = finish} end
  -- A flow owes only for its items that are queued or claimed, and for its last entry. It would owe more
  -- after a cancellation, or after it was served while a slower queue of the revision held the clock back.
  local has_backlog = redis.call('EXISTS', item_key(last)) == 1
  local unqueued = count_items(last) + (has_backlog and CLAIMED_ITEMS or 0)
  if finish > self.clock + unqueued * request.step then
    local queued = self.waiting:of_tenant(request.tenant, self.priority, self.priority)
    finish = math.min(finish, self.clock + (queued + unqueued) * request.step)
  end
  return {finish = finish, last = has_backlog and last or nil}
end

function Schedule:flow(request, kind)
  local name = class_name(self.priority, request.tenant) .. ':' .. kind
  self.flows[name] = self.flows[name] or self:read_flow(name, request)
  return self.flows[name]
end

-- Gives a request the next turn of one of its tenant's flows, and returns when that starts.
function Schedule:take_turn(request, nudge)
  local is_short, cost = request.count <= SHORT_REQUEST, request.count * request.step
  local flow = self:flow(request, is_short and 'short' or 'long')
  local start, was_idle = math.max(flow.finish, self.clock + nudge), not flow.last
  flow.finish, flow.last = start + cost, request.last_id
  self.latest = math.max(self.latest, flow.finish)
  if not is_short then return start end
  if request.tenant ~= '' then -- The key's next list pays for this turn, so that two flows get one share.
    local long = self:flow(request, 'long')
    if long.last then long.finish = long.finish + cost end
  end
  -- An occasional request does not wait for entries that are behind the clock.
  return was_idle and start - (self.clock - self.front) or start
end

-- Returns the virtual time of a request's first input.
function Schedule:start_time(request)
  -- A replay's time can be ahead of the clock only if Redis has lost the clock, or the flow was behind.
  if request.virtual_time then return math.min(request.virtual_time, self.clock) end
  if request.goes_first then
    self.front = self.front - NUDGE
    return self.front
  end
  if request.tenant == '' and request.count > 1 then
    -- A new flow pays for its first entry in advance, so that a stream of them cannot hold the front.
    -- A short one does not wait for entries that are behind the clock.
    local from = request.count <= SHORT_REQUEST and self.front or self.clock
    local start = from + count_items(request.first_id) * request.step
    self.latest = math.max(self.latest, start + request.count * request.step)
    return start
  end
  -- While all that waits fits in one batch, the oldest entry stays in front, since it times the batch's wait.
  return self:take_turn(request, self.waiting.items >= request.max_batch and -NUDGE or NUDGE)
end

function Schedule:save()
  local fields = {self.priority, string.format('%.4f %.4f', self.clock, self.latest)}
  for name, flow in pairs(self.flows) do
    if flow.last then
      fields[#fields + 1] = name
      fields[#fields + 1] = string.format('%.4f %s', flow.finish, flow.last)
    end
  end
  redis.call('HSET', self.key, unpack(fields))
  redis.call('PEXPIRE', self.key, FLOWS_TTL_MS)
end

