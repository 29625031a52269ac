-- Queues requests for preprocess. Each request is admitted whole or not at all. The decisions are in
-- parts/limits.lua and parts/fair_queueing.lua, which go by what parts/waiting.lua measures.
--
-- ARGV: the milliseconds by which an item's key outlives its deadline; then for each request: a
--   `SubmissionHeader` in MessagePack; and for each of its items and blocks: id, position, body. A large
--   body is '' here, and the gateway has written it to the item's key.
-- Returns, for each request: a `SubmitResult`; and its virtual time if it was accepted, or else the
--   milliseconds to wait, or 0 if those are not known.

local ITEM_OVERHEAD_BYTES = 512 -- This is about what Redis needs for an entry, besides its body.

local function body_bytes(id, body)
  if body ~= '' then return #body end
  local bytes = redis.call('HSTRLEN', item_key(id), 'body')
  if bytes == 0 then return 0 end
  for number = 1, redis.call('HGET', item_key(id), 'pieces') or 0 do
    bytes = bytes + redis.call('HSTRLEN', item_key(id), 'piece:' .. number)
  end
  return bytes
end

-- Returns the request whose header is ARGV[at]. Its entries are in ARGV from `first` to `last`.
local function read_request(at)
  local request = cmsgpack.unpack(ARGV[at])
  request.first, request.last = at + 1, at + 3 * request.entries
  request.first_id, request.last_id = ARGV[request.first], ARGV[request.last - 2]
  request.count, request.bytes, request.step = 0, 0, STEP / request.weight
  for i = request.first, request.last, 3 do
    request.count = request.count + count_items(ARGV[i])
    local bytes = body_bytes(ARGV[i], ARGV[i + 2])
    request.bytes = request.bytes + bytes + ITEM_OVERHEAD_BYTES
    if bytes == 0 then request.has_lost_body = true end
  end
  return request
end

local function store_entries(keys, request)
  local terms = string.format('%d:%d', request.priority, now + request.timeout)
  local ttl = string.format('%d', request.timeout + ARGV[1])
  for i = request.first, request.last, 3 do
    local id, body = ARGV[i], ARGV[i + 2]
    local bytes = body_bytes(id, body)
    local score = queue_score(request.priority, request.start + ARGV[i + 1] * request.step)
    enqueue(keys, 'preprocess', request.queue, id, bytes, bytes + ITEM_OVERHEAD_BYTES, body, terms, score,
      'pool', request.pool, 'terms', terms, 'score', score)
    redis.call('PEXPIRE', item_key(id), ttl)
  end
end

local refusal = refuse_everything()
if refusal then return refusal end

local version, results, at = redis.call('HGET', REGISTRY, 'version'), {}, 2
local waiting_by_revision, schedules, accepted_by_pool = {}, {}, {}

local function submit(request)
  -- If Redis has been emptied since a body was written, the gateway must send the request again.
  if request.version ~= version or request.has_lost_body then return STALE_REGISTRY end
  local pool, revision = request.pool, revision_of(request.queue)
  local waiting = waiting_by_revision[revision] or measure_waiting(pool, revision)
  waiting_by_revision[revision] = waiting
  if not request.is_replay then
    local result, wait = admit(request, waiting)
    if result ~= ACCEPTED then return result, wait end
  end
  local name = request.priority .. revision
  schedules[name] = schedules[name] or open_schedule(revision, request.priority, waiting)
  request.start = schedules[name]:start_time(request)
  waiting:add(request.priority, request.tenant, request.count, request.bytes)
  accepted_by_pool[pool] = accepted_by_pool[pool] or {}
  table.insert(accepted_by_pool[pool], request)
  return ACCEPTED, string.format('%.4f', request.start)
end

-- No queue changes until every request is decided, so what `Waiting` reads late is what was there before.
while at <= #ARGV do
  local request = read_request(at)
  local result, detail = submit(request)
  if result ~= ACCEPTED then
    for i = request.first, request.last, 3 do
      if ARGV[i + 2] == '' then redis.call('UNLINK', item_key(ARGV[i])) end
    end
  end
  results[#results + 1], at = {result, detail or 0}, request.last + 1
end
for _, schedule in pairs(schedules) do schedule:save() end
for pool, requests in pairs(accepted_by_pool) do
  local keys, added_bytes = stage_keys(pool, 'preprocess'), {}
  for _, request in ipairs(requests) do
    store_entries(keys, request)
    added_bytes[request.queue] = (added_bytes[request.queue] or 0) + request.bytes
  end
  announce_entries(keys, added_bytes)
  record_activity(pool)
end
return results
