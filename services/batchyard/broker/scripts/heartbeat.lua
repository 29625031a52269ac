-- Renews a stage process's lease and stores its report. It also notifies the process if work is queued, so a
-- lost notification delays no item for long. At most twice a second, one heartbeat of each stage scans for
-- lost items.
--
-- ARGV: pool, stage, shm domain, process, report, the report's TTL in milliseconds, oldest open claim number,
--   1 if the process accepts new tensors, next stage or ''
-- Returns the registry's version; the process's new commands; 1 if work is queued for it; 1 if the pool has
--   a process of release 0.1.0; the number of other shm domains in which the next stage accepts tensors; and
--   how many of those have no process of this stage.

local stage, domain, process = ARGV[2], ARGV[3], ARGV[4]
local keys = stage_keys(ARGV[1], stage)

-- Reports the items whose process's lease has expired, and those that are left under a closed claim.
local function scan_claimed_items()
  for _, id in ipairs(redis.call('ZRANGE', keys.claimed, 0, -1)) do
    local holder, claim = unpack(redis.call('HMGET', item_key(id), 'holder', 'claim'))
    local oldest_claim = holder and tonumber(redis.call('GET', lease_key(holder)))
    if not holder then
      redis.call('ZREM', keys.claimed, id)
    elseif not oldest_claim then
      report_lost(id, 'the ' .. stage .. ' process that held it fell silent')
      -- The supervisor of a restarted container may still report the cause, and blame this item.
      redis.call('SADD', expired_claims_key(holder), id)
      redis.call('PEXPIRE', expired_claims_key(holder), RESTART_MS)
    elseif (tonumber(claim) or oldest_claim) < oldest_claim then
      report_lost(id, 'the ' .. stage .. ' process that held it lost touch with Redis')
    end
  end
end

-- Reports the items that are queued in an shm domain with no live process of this stage.
local function scan_unreachable_queues()
  for _, name in ipairs(redis.call('HKEYS', keys.backlog)) do
    if domain_of(name) ~= ANY_DOMAIN and count_live(keys.readers(domain_of(name))) == 0 then
      for _, entry in ipairs(redis.call('ZRANGE', keys.queue(name), 0, 1999)) do
        update_backlog(keys, name, -dequeue(keys, name, entry))
        if redis.call('EXISTS', item_key(item_of(entry))) == 1 then
          report_lost(item_of(entry), 'no ' .. stage .. ' process can reach its tensors')
        end
      end
    end
  end
end

-- Runs both scans if they are due. If none has run lately, Redis itself may have been paused, so that every
-- lease expired. The first scan then waits, to give every process time to renew its lease.
local function scan_for_lost_items()
  local due = tonumber(redis.call('GET', keys.next_scan))
  if due and now < due then return end
  redis.call('SET', keys.next_scan, now + (due and 500 or 1500), 'PX', 3500)
  if not due then return end
  scan_claimed_items()
  scan_unreachable_queues()
end

local function count_other_domains(downstream)
  local others, without_producer = 0, 0
  for _, each in ipairs(redis.call('ZRANGE', downstream.domains, 0, -1)) do
    if each ~= domain and count_live(downstream.receivers(each)) > 0 then
      others = others + 1
      if count_live(keys.receivers(each)) == 0 then without_producer = without_producer + 1 end
    end
  end
  return others, without_producer
end

local function has_older_process()
  for _, each in ipairs(redis.call('SMEMBERS', processes_key(ARGV[1]))) do
    if redis.call('EXISTS', newer_key(each)) < redis.call('EXISTS', report_key(each)) then return 1 end
  end
  return 0
end

local commands = redis.call('LRANGE', commands_key(process), 0, -1)
-- As the first write, this DEL also lets the script run in a full Redis.
redis.call('DEL', commands_key(process), expired_claims_key(process))
redis.call('SET', report_key(process), ARGV[5], 'PX', ARGV[6])
redis.call('SET', newer_key(process), 1, 'PX', ARGV[6])
redis.call('SADD', processes_key(ARGV[1]), process)
redis.call('PEXPIRE', processes_key(ARGV[1]), ARGV[6])
redis.call('SET', lease_key(process), ARGV[7], 'PX', LEASE_MS)
register_reader(keys, domain, process, ARGV[8] == '1')
start_listening(keys, domain, process)
scan_for_lost_items()
local has_queued = #readable_queues(keys, domain) > 0
if has_queued then notify(process) end
local others, without_producer = count_other_domains(stage_keys(ARGV[1], ARGV[9]))
local version = redis.call('HGET', REGISTRY, 'version')
return {version, commands, has_queued and 1 or 0, has_older_process(), others, without_producer}
