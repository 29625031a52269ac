-- This part of submit.lua measures what a revision has waiting, in all stages and from all gateways.

local STAGES = {'preprocess', 'infer', 'postprocess'}

-- Returns {keys, name, length} for each of a revision's queues; their items; and their bytes in Redis.
local function find_queues(pool, revision)
  local queues, items, bytes, pattern = {}, 0, 0, '*/' .. revision .. '/*'
  for _, stage in ipairs(STAGES) do
    local keys = stage_keys(pool, stage)
    local found = redis.call('HSCAN', keys.backlog, 0, 'MATCH', pattern, 'COUNT', 100000)[2]
    for i = 1, #found, 2 do
      local name = found[i]
      if not holds_chunks(name) then
        queues[#queues + 1] = {keys = keys, name = name, length = queue_length(keys, name)}
        items = items + queues[#queues].length
        if domain_of(name) == ANY_DOMAIN then bytes = bytes + found[i + 1] end
      end
    end
  end
  return queues, items, bytes
end

-- Returns a queue's number of items in each class, and the sum of those numbers.
local function read_classes(queue)
  local fields, classes, sum = redis.call('HGETALL', queue.keys.classes(queue.name)), {}, 0
  for i = 1, #fields, 2 do
    classes[fields[i]], sum = tonumber(fields[i + 1]), sum + fields[i + 1]
  end
  return classes, sum
end

-- Counts a queue's classes from its entries. Release 0.1.0 removes entries without counting them out.
local function recount_classes(queue)
  local keys, name = queue.keys, queue.name
  redis.call('DEL', keys.classes(name))
  redis.call('HDEL', keys.extra_items, name)
  for _, entry in ipairs(redis.call('ZRANGE', keys.queue(name), 0, -1)) do
    count_entry(keys, name, entry, 1)
  end
  store_class_counts(keys, name)
  queue.length = queue_length(keys, name)
end

local Waiting = {}
Waiting.__index = Waiting

local function measure_waiting(pool, revision)
  local queues, items, bytes = find_queues(pool, revision)
  -- The field `added` has the items that this script has admitted, by class.
  local fields = {queues = queues, items = items, bytes = bytes, added = {}}
  return setmetatable(fields, Waiting)
end

function Waiting:add(priority, tenant, items, bytes)
  local class = class_name(priority, tenant)
  self.items, self.bytes = self.items + items, self.bytes + bytes
  self.added[class] = (self.added[class] or 0) + items
end

-- Returns the items that were queued before this script, by class. Most submits never need to read them.
function Waiting:classes()
  if self.found then return self.found end
  local found = {[DEFAULT_CLASS] = 0}
  for _, queue in ipairs(self.queues) do
    local classes, sum = read_classes(queue)
    if sum > queue.length then
      recount_classes(queue)
      classes, sum = read_classes(queue)
    end
    classes[DEFAULT_CLASS] = queue.length - sum
    for class, items in pairs(classes) do found[class] = (found[class] or 0) + items end
  end
  self.found = found
  return found
end

-- Counts a tenant's items with priorities from `highest` to `lowest`.
function Waiting:of_tenant(tenant, highest, lowest)
  local found, items = self:classes(), 0
  for priority = highest, lowest do
    local class = class_name(priority, tenant)
    items = items + (found[class] or 0) + (self.added[class] or 0)
  end
  return items
end

-- Counts all tenants' items of a priority or a higher one.
function Waiting:down_to(priority)
  local items = 0
  for _, classes in ipairs({self:classes(), self.added}) do
    for class, each in pairs(classes) do
      if tonumber(string.sub(class, 1, 1)) <= priority then items = items + each end
    end
  end
  return items
end

-- Returns an item's score while it is in preprocess and has this priority, or else math.huge.
local function score_in_preprocess(id, priority)
  local stage, score = unpack(id and redis.call('HMGET', item_key(id), 'stage', 'score') or {})
  return stage == 'preprocess' and math.floor(score / PRIORITY_SPAN) == priority and score or math.huge
end

-- Returns the lowest time in the scores of a priority's entries, or nil if it had none before this script.
-- `claimed` is the id at the front of the last group that preprocess claimed, if that is known.
function Waiting:front(priority, claimed)
  local from, to = queue_score(priority, 0), '(' .. queue_score(priority + 1, 0)
  local lowest, has_passed_preprocess = math.huge, false
  for _, queue in ipairs(self.queues) do
    local key = queue.keys.queue(queue.name)
    local score = redis.call('ZRANGE', key, from, to, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2]
    lowest = math.min(lowest, score or lowest)
    has_passed_preprocess = has_passed_preprocess or (score and queue.keys.stage ~= 'preprocess')
  end
  -- The start of a flood may be in a worker's hands, and will then stand at the front of infer's queue.
  if not has_passed_preprocess then lowest = math.min(lowest, score_in_preprocess(claimed, priority)) end
  if lowest < math.huge then return lowest - priority * PRIORITY_SPAN end
end

