-- The buffer's rules. Each call is one atomic operation, named by ARGV[1], on the run whose keys
-- start with KEYS[1]. Below, B is the items in a batch and S the staleness limit.
--
-- An item is leased, then queued, then in an update, then trained; until its update it may be dropped.
-- In a run with a replay none is stale, and the latest that were trained stay in the stream.
-- In a run that keeps all, each is deposited with no lease, and none is ever dropped.

local FORMAT = '1'
local LEASE_MS = 6000
local PRODUCER_SECONDS = 3600
local MAX_REPORTS = 10000
local READ_BLOCKS, READ_BYTES = 256, 8 * 2^20

local prefix = KEYS[1]
local RUN = prefix .. 'run'              -- hash: settings, epoch, version and the ledger's totals
local DROPPED = prefix .. 'dropped'      -- hash: reason -> items
local STALE = prefix .. 'stale'          -- hash: stream -> items dropped as stale
local COUNTERS = prefix .. 'counters'    -- hash: name -> count
local TICKETS = prefix .. 'tickets'      -- hash: ticket -> {items, stream}, and its number once leased
local EXPIRY = prefix .. 'expiry'        -- sorted set: ticket by the time at which it lapses
local LINE = prefix .. 'line'            -- sorted set: waiting ticket by turn
local LEASES = prefix .. 'leases'        -- sorted set: leased ticket by version
local ITEMS = prefix .. 'items'          -- stream: the blocks
local ENTRIES = prefix .. 'entries'      -- hash: entry id -> {items, taken, settled, stream}
local QUEUE = prefix .. 'queue'          -- sorted set: entry id by version, while it has items to take
local RETAINED = prefix .. 'retained'    -- list: {entry id, items} of the replay, oldest first
local DEPOSITED = prefix .. 'deposited'  -- set: the key of every item that was deposited
local BATCHES = prefix .. 'batches'      -- hash: version -> the portions taken for its update
local EPISODES = prefix .. 'episodes'    -- list: those put since the last commit
local REPORTED = prefix .. 'reported'    -- list: those of the last commit, in case it is repeated
local EVENTS = prefix .. 'events'        -- channel: wakes the calls that wait
local GROUP = 'learner'
local BY_VERSION = {leased = prefix .. 'leased', queued = prefix .. 'queued'} -- hashes: version -> items

local call = redis.call
local run = {}
local TOTALS = {'produced', 'trained', 'leased', 'queued', 'in_update'}
local NUMBERS = {'epoch', 'version', 'next_take', 'batch', 'staleness', 'drop_share', 'ended', 'grants', 'replay', 'retained', 'keep_all', unpack(TOTALS)}
for i, value in ipairs(call('HMGET', RUN, unpack(NUMBERS))) do
  run[NUMBERS[i]] = tonumber(value) or 0
end
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function refuse(status, reason)
  error({err = status .. ' ' .. reason})
end

local function set(field, value)
  run[field] = value
  call('HSET', RUN, field, value)
end

local function add(field, amount)
  set(field, run[field] + amount)
end

-- Adds to the leased or the queued items, which are also counted by version.
local function hold(state, version, items)
  add(state, items)
  if call('HINCRBY', BY_VERSION[state], version, items) == 0 then
    call('HDEL', BY_VERSION[state], version)
  end
end

local function drop(items, reason, stream)
  call('HINCRBY', DROPPED, reason, items)
  if reason == 'stale' then
    call('HINCRBY', STALE, stream, items)
  end
end

local function dropped(reason)
  return tonumber(call('HGET', DROPPED, reason)) or 0
end

local function record(hash, name)
  local text = call('HGET', hash, name)
  return text and cjson.decode(text)
end

local function fence(epoch)
  if tonumber(epoch) ~= run.epoch then
    refuse('FAILED_PRECONDITION', 'this learner is no longer the run\'s: another has registered, or Redis lost its data')
  end
end

local function ledger()
  return {run.produced, run.trained, run.leased, run.queued, run.in_update, call('HGETALL', DROPPED)}
end

local function report(episodes, counters)
  if episodes ~= '' then
    call('RPUSH', EPISODES, episodes)
  end
  for name, count in pairs(cjson.decode(counters)) do
    call('HINCRBY', COUNTERS, name, count)
  end
end

-- Admission ---------------------------------------------------------------------------------------

-- Grants whole leases, in turn, while they fit within (S + 1) B items: one more could not be trained
-- in time. Only if no batch could otherwise be made, which takes S = 0, may a lease stick out.
local function grant()
  while run.epoch > 0 and run.ended == 0 do
    local ticket = call('ZRANGE', LINE, 0, 0)[1]
    if not ticket then return end
    local asked = record(TICKETS, ticket)
    local items = asked.items
    local pending = run.leased + run.queued + run.in_update
    if pending >= run.batch and pending + items > (run.staleness + 1) * run.batch then return end
    call('ZREM', LINE, ticket)
    call('ZADD', LEASES, run.version, ticket)
    add('produced', items)
    hold('leased', run.version, items)
    asked.number = run.grants
    add('grants', 1)
    call('HSET', TICKETS, ticket, cjson.encode(asked))
    call('PUBLISH', EVENTS, 'grant ' .. ticket .. '=' .. run.version .. ' ' .. asked.number)
  end
end

-- Forgets a ticket. If it held a lease, returns what was asked for, and the lease's version.
local function settle(ticket)
  local asked, version = record(TICKETS, ticket), tonumber(call('ZSCORE', LEASES, ticket))
  if not asked then return end
  call('HDEL', TICKETS, ticket)
  for _, key in ipairs({EXPIRY, LINE, LEASES}) do
    call('ZREM', key, ticket)
  end
  if not version then return end
  hold('leased', version, -asked.items)
  return asked, version
end

-- Without a reason, it is as if the lease had never been granted.
local function cancel(ticket, reason)
  local asked = settle(ticket)
  if not asked then return end
  if reason then
    drop(asked.items, reason, asked.stream)
  else
    add('produced', -asked.items)
  end
  call('PUBLISH', EVENTS, 'items') -- the learner may be waiting for this straggler
end

-- Staleness ---------------------------------------------------------------------------------------

-- Keeps a settled entry for as long as the replay needs it, which without one is not at all.
local function retain(id, items)
  if run.replay == 0 then return call('XDEL', ITEMS, id) end
  call('RPUSH', RETAINED, cjson.encode({id, items}))
  add('retained', items)
  while true do
    local oldest = cjson.decode(call('LINDEX', RETAINED, 0))
    if run.retained - oldest[2] < run.replay then return end
    call('LPOP', RETAINED)
    call('XDEL', ITEMS, oldest[1])
    add('retained', -oldest[2])
  end
end

local function settle_items(id, entry, items)
  entry.settled = entry.settled + items
  if entry.settled < entry.items then
    call('HSET', ENTRIES, id, cjson.encode(entry))
  else
    call('HDEL', ENTRIES, id)
    call('XACK', ITEMS, GROUP, id)
    retain(id, entry.items)
  end
end

-- Drops whatever is leased or queued at this version or an older one.
local function drop_through(version)
  for _, ticket in ipairs(call('ZRANGE', LEASES, '-inf', version, 'BYSCORE')) do
    cancel(ticket, 'stale')
  end
  local found = call('ZRANGE', QUEUE, '-inf', version, 'BYSCORE', 'WITHSCORES')
  for i = 1, #found, 2 do
    local id = found[i]
    local entry = record(ENTRIES, id)
    local left = entry.items - entry.taken
    call('ZREM', QUEUE, id)
    hold('queued', found[i + 1], -left)
    drop(left, 'stale', entry.stream)
    settle_items(id, entry, left)
  end
end

-- How many items could no longer be trained in time: if the update at `version` took the oldest B
-- that are queued now, and if it could take the oldest B of all, leased ones too. An item of version
-- v must be in an update by v + S, and each later update has room for B.
local function doomed(version)
  local leased, queued, now_lost, lost_anyway = 0, 0, 0, 0
  for later = 0, run.staleness do
    local oldest = version - run.staleness + later
    leased = leased + (tonumber(call('HGET', BY_VERSION.leased, oldest)) or 0)
    queued = queued + (tonumber(call('HGET', BY_VERSION.queued, oldest)) or 0)
    now_lost = math.max(now_lost, leased + math.max(0, queued - run.batch) - later * run.batch)
    lost_anyway = math.max(lost_anyway, leased + queued - (later + 1) * run.batch)
  end
  return now_lost, lost_anyway
end

-- Deposits all have one version in the queue, so they are taken in the order of their ids.
local function queue_deposit(id)
  call('HSET', ENTRIES, id, cjson.encode({items = 1, taken = 0, settled = 0}))
  call('ZADD', QUEUE, 0, id)
  hold('queued', 0, 1)
end

-- Operations --------------------------------------------------------------------------------------

local operations = {}

function operations.register(id, config, batch, staleness, drop_share, spaces, checkpoint, replay, keep_all)
  local held = call('HMGET', RUN, 'id', 'format')
  if held[1] and held[1] ~= id then
    refuse('ALREADY_EXISTS', 'this Redis holds another run under the same namespace: give the buffers a new --namespace')
  elseif held[1] and held[2] ~= FORMAT then
    refuse('FAILED_PRECONDITION', 'the run in Redis was written by a newer Headrace')
  end
  checkpoint = cjson.decode(checkpoint)
  call('HSET', RUN, 'format', FORMAT, 'id', id, 'config', config)
  if spaces ~= '' then
    call('HSET', RUN, 'spaces', spaces)
  end

  -- Redis may be ahead of the checkpoint or, if it lost data, behind. What is pending in either is dropped.
  for reason, items in pairs(checkpoint.dropped) do
    call('HSET', DROPPED, reason, math.max(items, dropped(reason)))
  end
  set('replay', tonumber(replay) or 0)
  set('keep_all', tonumber(keep_all) or 0)
  local deposits = run.keep_all > 0 and call('HKEYS', ENTRIES) or {}
  if run.keep_all > 0 then -- the learner's archive has all that was trained, so none is rolled back
    set('trained', math.max(run.trained, checkpoint.trained))
  elseif run.replay > 0 then -- every stored item goes back into the replay, so none is rolled back or dropped
    local entries = call('HGETALL', ENTRIES)
    for i = 1, #entries, 2 do
      call('XACK', ITEMS, GROUP, entries[i])
      retain(entries[i], cjson.decode(entries[i + 1]).items)
    end
    set('trained', math.max(run.trained + run.queued + run.in_update, checkpoint.trained))
  else
    if run.trained > checkpoint.trained then
      drop(run.trained - checkpoint.trained, 'rolled_back')
    end
    set('trained', checkpoint.trained)
    call('DEL', ITEMS)
  end
  local settled = run.trained + #deposits
  for _, items in ipairs(call('HVALS', DROPPED)) do
    settled = settled + items
  end
  set('produced', math.max(run.produced, checkpoint.produced, settled))
  if run.produced > settled then
    drop(run.produced - settled, 'resumed')
  end
  call('DEL', TICKETS, EXPIRY, LINE, LEASES, ENTRIES, QUEUE, BATCHES, EPISODES, REPORTED, COUNTERS,
    BY_VERSION.leased, BY_VERSION.queued)
  if call('EXISTS', ITEMS) == 0 then
    call('XGROUP', 'CREATE', ITEMS, GROUP, '$', 'MKSTREAM')
  end

  if held[1] or checkpoint.version then
    set('version', math.max(run.version, checkpoint.version or 0) + 1)
  end
  local fresh = {
    version = run.version, next_take = run.version, epoch = run.epoch + 1, ended = 0, leased = 0, queued = 0,
    grants = math.max(run.grants, run.produced),
    in_update = 0, batch = tonumber(batch), staleness = tonumber(staleness), drop_share = tonumber(drop_share),
  }
  for field, value in pairs(fresh) do
    set(field, value)
  end
  for _, id in ipairs(deposits) do
    queue_deposit(id)
  end
  call('PUBLISH', EVENTS, 'all')
  return {run.epoch, run.version}
end

function operations.describe()
  return call('HMGET', RUN, 'config', 'spaces', 'ended')
end

function operations.join(spaces, slots)
  if run.epoch == 0 then return false end
  if call('HSETNX', RUN, 'spaces', spaces) == 1 then
    call('PUBLISH', EVENTS, 'run')
  end
  return {call('HGET', RUN, 'spaces'), call('HINCRBY', RUN, 'slots', slots) - slots}
end

function operations.admit(ticket, items, stream)
  items = tonumber(items)
  -- A release can overtake the call that it gives up.
  if run.epoch == 0 or call('EXISTS', prefix .. 'released:' .. ticket) == 1 then return false end
  if items < 1 or items > run.batch then
    refuse('INVALID_ARGUMENT', 'a stream must have from 1 to ' .. run.batch .. ' slots, not ' .. items)
  end
  if call('HSETNX', TICKETS, ticket, cjson.encode({items = items, stream = stream})) == 1 then
    call('ZADD', LINE, call('HINCRBY', RUN, 'turn', 1), ticket)
    call('ZADD', EXPIRY, now + LEASE_MS, ticket)
  end
  grant()
  local version = call('ZSCORE', LEASES, ticket)
  return version and version .. ' ' .. record(TICKETS, ticket).number
end

function operations.renew(tickets)
  local held = {}
  for i, ticket in ipairs(cjson.decode(tickets)) do
    held[i] = call('HEXISTS', TICKETS, ticket)
    call('ZADD', EXPIRY, 'XX', now + LEASE_MS, ticket)
  end
  return held
end

function operations.release(ticket, reason, episodes, counters)
  if call('SET', prefix .. 'released:' .. ticket, 1, 'NX', 'PX', LEASE_MS) and episodes .. counters ~= '{}' then
    report(episodes, counters)
    call('LTRIM', EPISODES, -MAX_REPORTS, -1) -- in case no learner is there to take them
  end
  cancel(ticket, reason ~= '' and reason)
  grant()
end

function operations.expire()
  for _, ticket in ipairs(call('ZRANGE', EXPIRY, '-inf', now, 'BYSCORE')) do
    cancel(ticket, 'abandoned')
  end
  grant()
end

function operations.put(ticket, producer, sequence, version, block, episodes, counters)
  local last_put = prefix .. 'producer:' .. producer
  local last = call('HMGET', last_put, 'sequence', 'stored')
  if last[1] and tonumber(sequence) <= tonumber(last[1]) then
    return sequence == last[1] and tonumber(last[2]) or 0
  end
  version = tonumber(version)
  local leased_at = tonumber(call('ZSCORE', LEASES, ticket))
  if leased_at and version < leased_at then
    refuse('INVALID_ARGUMENT', 'items of version ' .. version .. ' are older than their lease')
  end

  local stored = 0
  if leased_at and version <= run.version then
    -- First, because a full Redis refuses only a script's first write.
    local id = call('XADD', ITEMS, '*', 'block', block)
    local asked = settle(ticket)
    call('HSET', ENTRIES, id, cjson.encode({items = asked.items, taken = 0, settled = 0, stream = asked.stream}))
    call('ZADD', QUEUE, version, id)
    hold('queued', version, asked.items)
    if run.queued >= run.batch then
      call('PUBLISH', EVENTS, 'items')
    end
    stored = 1
  else -- the lease is gone, or the weights were those of a learner that this Redis has forgotten
    cancel(ticket, 'resumed')
    grant()
  end
  call('HSET', last_put, 'sequence', sequence, 'stored', stored)
  call('EXPIRE', last_put, PRODUCER_SECONDS)
  report(episodes, counters)
  return stored
end

function operations.deposit(key, block)
  if run.keep_all == 0 then
    refuse('UNAVAILABLE', 'no learner has registered a run that takes deposits')
  elseif call('SISMEMBER', DEPOSITED, key) == 0 then
    if run.ended > 0 then refuse('FAILED_PRECONDITION', 'the run has ended') end
    queue_deposit(call('XADD', ITEMS, '*', 'block', block))
    call('SADD', DEPOSITED, key)
    add('produced', 1)
    call('PUBLISH', EVENTS, 'items')
  end
  return run.version + run.queued + run.in_update
end

function operations.take(epoch, version)
  fence(epoch)
  local taken = call('HGET', BATCHES, version)
  if taken then return taken end
  version = tonumber(version)
  if version ~= run.next_take then
    refuse('FAILED_PRECONDITION', 'the next batch is for version ' .. run.next_take .. ', not ' .. version)
  end
  if run.queued < run.batch then return false end

  -- Dropping favours fast environments, so beyond a set share we wait, if waiting would save anything.
  local may_drop = run.replay == 0 and run.keep_all == 0
  local now_lost, lost_anyway = doomed(version)
  local candidates = run.trained + run.leased + run.queued + run.in_update + dropped('stale')
  if may_drop and now_lost > lost_anyway and dropped('stale') + now_lost > run.drop_share * candidates then
    return false
  end

  local portions, wanted = {}, run.batch
  while wanted > 0 do
    local oldest = call('ZRANGE', QUEUE, 0, 0, 'WITHSCORES')
    local id = oldest[1]
    local entry = record(ENTRIES, id)
    local items = math.min(wanted, entry.items - entry.taken)
    portions[#portions + 1] = {id, entry.taken, entry.taken + items}
    entry.taken, wanted = entry.taken + items, wanted - items
    call('HSET', ENTRIES, id, cjson.encode(entry))
    hold('queued', oldest[2], -items)
    if entry.taken == entry.items then
      call('ZREM', QUEUE, id)
    end
  end
  taken = cjson.encode(portions)
  call('HSET', BATCHES, version, taken)
  add('in_update', run.batch)
  add('next_take', 1)
  -- This leaves nothing that is too old for the next update, and no later lease can be either.
  if may_drop then
    drop_through(version - run.staleness)
  end
  grant()
  return taken
end

function operations.read_replay(epoch, start)
  fence(epoch)
  local blocks, bytes, ids = {}, 0, {}
  if run.keep_all > 0 then
    local all = call('HKEYS', ENTRIES)
    table.sort(all)
    ids = {unpack(all, start + 1, math.min(#all, start + READ_BLOCKS))}
  end
  for i, kept in ipairs(call('LRANGE', RETAINED, start, start + READ_BLOCKS - 1)) do
    ids[i] = cjson.decode(kept)[1]
  end
  for i, id in ipairs(ids) do
    blocks[i] = call('XRANGE', ITEMS, id, id)[1][2][2]
    bytes = bytes + #blocks[i]
    if bytes >= READ_BYTES then break end
  end
  return blocks
end

function operations.commit(epoch, version)
  fence(epoch)
  local portions = record(BATCHES, version)
  if tonumber(version) == run.version and portions then
    for _, portion in ipairs(portions) do
      settle_items(portion[1], record(ENTRIES, portion[1]), portion[3] - portion[2])
    end
    call('HDEL', BATCHES, version)
    add('in_update', -run.batch)
    add('trained', run.batch)
    add('version', 1)
    call('DEL', REPORTED)
    if call('EXISTS', EPISODES) == 1 then
      call('RENAME', EPISODES, REPORTED)
    end
    grant()
  elseif tonumber(version) + 1 ~= run.version then
    refuse('FAILED_PRECONDITION', 'version ' .. version .. ' is not the next to commit, or was never taken')
  end
  return {ledger(), call('LRANGE', REPORTED, 0, -1)}
end

function operations.collect(epoch)
  fence(epoch)
  local episodes = call('LRANGE', EPISODES, 0, -1)
  call('DEL', EPISODES)
  return episodes
end

function operations.finish(epoch)
  fence(epoch)
  set('ended', 1)
  call('PUBLISH', EVENTS, 'run')
end

function operations.ledger()
  return {ledger(), call('HGETALL', STALE), call('HGETALL', COUNTERS)}
end

local ok, result = pcall(operations[ARGV[1]], unpack(ARGV, 2))
if ok then return result end
return redis.error_reply(type(result) == 'table' and result.err or result)
