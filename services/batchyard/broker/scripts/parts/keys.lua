-- This part begins every script. It reads Redis's clock, and names the keys that several scripts share. The
-- package's __init__.py explains claims, leases and wakeup queues.
--
-- Old and new pods share one Redis during an upgrade, so the names of keys and hash fields never change. That
-- is why some of them, such as "bell" and "tickets", differ from the words that the code uses.

local PREFIX = 'batchyard:'
local ANY_DOMAIN = 'any'
local LONG_TTL_MS = 90000000 -- This is a little over the longest timeout that a model may have.
local UNREAD_TTL_MS = 60000 -- This is for lists that a live process reads at once.
local LEASE_MS = 5000 -- A process that is silent for this long loses its claimed items.
local RESTART_MS = 360000 -- This is a little over the kubelet's longest back-off.
local FLOWS_TTL_MS = 10000 -- A revision's flows are kept for this long after a submit or an audit.
local PRIORITY_SPAN = 1e13 -- The scores of two priorities are this far apart.

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local now_text = string.format('%d', now) -- A command takes a string faster than a number.

-- This hash has the fields `version`, `models`, and `keys`, which lists the keys that are published with it:
-- "revision:ID" for each revision, and "files:SOURCE" for each ConfigMap. The field `published` is a time in
-- microseconds, which says which of two registries is newer. Release 0.1.0 neither writes nor changes it.
local REGISTRY = PREFIX .. 'registry'

-- This sorted set holds the gateways' recent request statistics, scored by the time when they were added.
local REQUEST_STATS = PREFIX .. 'tallies'

-- This hash maps a revision's id to its `CrashRecord`. It expires with the last of them.
local CRASH_RECORDS = PREFIX .. 'breakers'

-- This hash holds one item, and expires just after the item's deadline. Its fields are:
--   pool, stage, queue   where the item is
--   body                 its encoded Payload
--   ticket, score        its entry in that queue, and the entry's score
--   terms                "priority:deadline", which stays the same in every stage
--   since                when it reached this stage
--   holder, claim        the process that has claimed it ('' while it is queued), and the claim's number
--   pieces, piece:N      the number of a stored input's pieces, and each piece; preprocess deletes them
--   chunks               how many chunks it has emitted; only a stream has this field
local function item_key(id) return PREFIX .. 'item:' .. id end

-- This list holds the replies that a gateway has yet to read.
local function replies_key(gateway) return PREFIX .. 'replies:' .. gateway end

-- This string holds a process's latest report, and expires.
local function report_key(process) return PREFIX .. 'process:' .. process end

-- This string exists while a process's lease lasts. It holds the number of the process's oldest open claim.
local function lease_key(process) return PREFIX .. 'lease:' .. process end

-- This string exists beside the report of a process that is newer than release 0.1.0.
local function newer_key(process) return PREFIX .. 'newer:' .. process end

-- This set holds the items that a process had claimed when its lease expired.
local function expired_claims_key(process) return PREFIX .. 'lapsed:' .. process end

-- This list is a process's wakeup queue. It holds at most one notification.
local function wakeup_key(process) return PREFIX .. 'bell:' .. process end

-- This list holds the load commands that a process has yet to fetch.
local function commands_key(process) return PREFIX .. 'orders:' .. process end

-- This set holds the ids of a pool's processes.
local function processes_key(pool) return PREFIX .. pool .. ':processes' end

-- This string holds the time of a pool's last request or command to load, and expires.
local function activity_key(pool) return PREFIX .. pool .. ':call' end

-- This hash holds the virtual times of a revision's priorities and flows, which fair_queueing.lua explains.
-- Its field `claimed` has the id at the front of the last group that preprocess claimed.
local function flows_key(revision) return PREFIX .. 'flows:' .. revision end

-- This string holds the time until which a tenant's inputs have used up its rate, and expires then. The rate
-- is in the name, so that a new quota starts with no debt.
local function rate_key(model, tenant, rate)
  return PREFIX .. 'rate:' .. model .. ':' .. tenant .. ':' .. rate
end

-- Returns the keys of one stage of one pool.
local function stage_keys(pool, stage)
  local base = PREFIX .. pool .. ':' .. stage
  return {
    stage = stage,
    -- A queue is a sorted set, named "domain/revision/kind". Its entries are
    -- "item:size:bytes:priority:deadline".
    queue = function(name) return base .. ':tickets:' .. name end,
    -- This hash maps the name of each non-empty queue to the bytes of its tensors, or of its inputs before
    -- preprocess.
    backlog = base .. ':backlog',
    -- This hash maps the name of each queue that holds blocks to how many more items than entries it has.
    extra_items = base .. ':extra',
    -- This hash maps each class but the default one to its number of items in a queue.
    classes = function(name) return base .. ':classes:' .. name end,
    -- This sorted set holds the claimed items, scored by the time when their keys expire.
    claimed = base .. ':held',
    -- This set holds the processes that want to be notified of new work in an shm domain.
    listeners = function(domain) return base .. ':listeners:' .. domain end,
    -- This sorted set holds the live processes of an shm domain, scored by the end of their leases.
    readers = function(domain) return base .. ':readers:' .. domain end,
    -- This sorted set holds those readers that accept new tensors, because they are ready and not draining.
    receivers = function(domain) return base .. ':takers:' .. domain end,
    -- This sorted set holds the shm domains that have had a receiver lately.
    domains = base .. ':places',
    -- This string holds the time of the next scan for lost items.
    next_scan = base .. ':patrol',
  }
end

-- Lets the script run in a Redis that is at its memory limit. Redis refuses a script only at its first write,
-- and never refuses a write that can only free memory.
local function run_even_if_full() redis.call('DEL', PREFIX .. 'nothing') end
