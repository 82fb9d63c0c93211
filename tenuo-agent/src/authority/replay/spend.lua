-- Spends all of a call's claims or none, after checking that the store has forgotten nothing.
--
-- KEYS[1] is the store's own record, and the other keys are claims.
-- ARGV: the time; the store's id and count of spendings as the caller last saw them; an id for a
-- store that has none; then, for each claim, whether it is an approval, when it was made, when it
-- became usable, and how long to keep it.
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

local verdict = 0
for n = 1, #KEYS - 1 do
  if redis.call('EXISTS', KEYS[n + 1]) == 1 then return {n, id, count, lost} end
  local approval, made, usable = ARGV[4 * n + 1] == '1', tonumber(ARGV[4 * n + 2]), tonumber(ARGV[4 * n + 3])
  -- A new store may be an emptied one that no replica remembers, so it takes no older approval.
  if usable <= lost or (approval and made < born) then verdict = -1 end
end
if verdict == 0 then
  count = redis.call('HINCRBY', KEYS[1], 'count', 1)
  for n = 1, #KEYS - 1 do
    redis.call('SET', KEYS[n + 1], 'committed', 'EX', ARGV[4 * n + 4])
  end
end
return {verdict, id, count, lost}
