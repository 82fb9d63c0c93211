-- Spends all of a call's claims or none, after checking that the store has forgotten nothing.
--
-- KEYS[1] is the store's own record. Then each claim has its own key, its batch, and a bitmap of the
-- batches that there have been. Keys expire by the wall clock, which can step; a batch goes all at
-- once and leaves its bit, which shows that it went early.
-- ARGV: the time; the store's id and count of spendings as the caller last saw them; an id for a
-- store that has none; then, for each claim, whether it is an approval, when it was made, when it
-- became usable, how long to keep it, its batch's bit, and whether an approval shows that it is new.
-- Returns the verdict (0 spent, -1 unknown, n if claim n is a replay), id, count and time of the last loss.
local now, seen_id, seen_count = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local record = redis.call('HMGET', KEYS[1], 'id', 'born', 'count', 'lost', 'evicted', 'format')
if record[6] and record[6] ~= '1' then
  return redis.error_reply('ERR a newer tenuo-agent uses this store; upgrade this one')
end
local id, born, count, lost = record[1], tonumber(record[2]), tonumber(record[3]), tonumber(record[4])
if not id then
  id, born, count, lost = ARGV[4], now, 0, 0
  redis.call('HSET', KEYS[1], 'format', 1, 'id', id, 'born', born, 'count', count, 'lost', lost)
end

local function lose(time)
  if time > lost then
    lost = time
    redis.call('HSET', KEYS[1], 'lost', lost)
  end
end

if seen_id ~= '' and seen_id ~= id then
  lose(born)
  -- It was emptied, or the caller comes from another store, in which it may have spent until now. That counts
  -- only while it is news, or a replica that cannot save what it saw would keep all the others refusing.
  local left = 'left:' .. seen_id
  if seen_count > tonumber(redis.call('HGET', KEYS[1], left) or -1) then
    redis.call('HSET', KEYS[1], left, ARGV[3])
    lose(now)
  end
elseif seen_id == id and seen_count > count then
  -- It came back from an older snapshot, or a replica that lagged took over.
  count = seen_count
  redis.call('HSET', KEYS[1], 'count', ARGV[3])
  lose(now)
end

if #KEYS == 1 then
  local stats = redis.pcall('INFO', 'stats')
  local evicted = type(stats) == 'string' and string.match(stats, 'evicted_keys:(%d+)')
  if evicted and evicted ~= record[5] then
    if record[5] and evicted ~= '0' then lose(now) end
    redis.call('HSET', KEYS[1], 'evicted', evicted)
  end
  return {0, id, count, lost}
end

local claims, verdict = {}, 0
for n = 1, (#KEYS - 1) / 3 do
  local key, batch, batches = unpack(KEYS, 3 * n - 1, 3 * n + 1)
  local approval, made, usable, keep, bit, vouched = unpack(ARGV, 6 * n - 1, 6 * n + 4)
  local name, has_batch = redis.sha1hex(key), redis.call('EXISTS', batch) == 1
  if redis.call('EXISTS', key) == 1 or redis.call('SISMEMBER', batch, name) == 1 then
    return {n, id, count, lost}
  end
  local expired = not has_batch and redis.call('GETBIT', batches, bit) == 1
  -- A new store may be an emptied one that no replica remembers, so it takes no older approval.
  local predates = approval == '1' and tonumber(made) < born
  if tonumber(usable) <= lost or predates or (expired and vouched == '0') then verdict = -1 end
  claims[n] = function()
    redis.call('SET', key, 'committed', 'EX', keep)
    -- A batch that came back would seem to hold all that it ever did.
    if not expired then redis.call('SADD', batch, name) end
    if not has_batch then
      redis.call('EXPIRE', batch, keep)
      redis.call('SETBIT', batches, bit, 1)
    end
  end
end
if verdict == 0 then
  count = redis.call('HINCRBY', KEYS[1], 'count', 1)
  for _, spend in ipairs(claims) do spend() end
end
return {verdict, id, count, lost}
