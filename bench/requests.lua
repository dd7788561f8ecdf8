-- wrk script. Arguments: key, kind, wallets, items in a batch (0 for single requests), random seed.
local key, kind, wallets, batch

local turn = '{"tenant":"w%d","event_id":"%s","provider":"openai","model":"gpt-4o",'
local shapes = {
  tokens = turn .. '"tokens":{"input":%d,"output":%d}}',
  usage = turn .. '"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,'
    .. '"prompt_tokens_details":{"cached_tokens":128,"audio_tokens":0},'
    .. '"completion_tokens_details":{"reasoning_tokens":16,"audio_tokens":0,'
    .. '"accepted_prediction_tokens":0,"rejected_prediction_tokens":0}}}',
  events = '{"tenant":"w%d","event_id":"%s","event_type":"page","units":%d}',
}

local function hex(digits)
  return string.format("%0" .. digits .. "x", math.random(0, 16 ^ digits - 1))
end

local function item()
  if kind == "duplicates" then
    local n = math.random(0, 19999)
    return shapes.tokens:format(n % wallets, string.format("%036d", n), 1000, 200)
  end
  -- Random ids, as long as a UUID, are the index's worst case.
  local id = hex(7) .. hex(7) .. hex(7) .. hex(7) .. hex(7) .. hex(1)
  local input, output = math.random(200, 4000), math.random(20, 800)
  return shapes[kind]:format(math.random(0, wallets - 1), id, input, output, input + output)
end

function init(args)
  key, kind, wallets, batch = args[1], args[2], tonumber(args[3]), tonumber(args[4])
  math.randomseed(tonumber(args[5]))
  wrk.headers["Authorization"] = "Bearer " .. key
  wrk.headers["Content-Type"] = "application/json"
end

function request()
  local path = kind == "events" and "/v1/events" or "/v1/turns"
  if batch == 0 then
    return wrk.format("POST", path, nil, item())
  end
  local items = {}
  for n = 1, batch do
    items[n] = item()
  end
  return wrk.format("POST", path .. "/batch", nil, '{"items":[' .. table.concat(items, ",") .. "]}")
end

function done(summary)
  io.write(string.format("answered %d in %d\n", summary.requests - summary.errors.status, summary.duration))
end
