-- wrk script for whole calls: a hold, and once it is granted, its turn with raw usage, an end user
-- and a tag. Arguments: key, wallets, random seed.
local wallets
local granted = {}

local names = '{"tenant":"w%d","event_id":"%s","provider":"openai","model":"gpt-4o","user":"user-%d",'
local hold = names .. '"max_input_tokens":4000,"max_output_tokens":800}'
local turn = names .. '"tags":["chat"],"usage":{"prompt_tokens":%d,"completion_tokens":%d,'
  .. '"total_tokens":%d,"prompt_tokens_details":{"cached_tokens":128,"audio_tokens":0},'
  .. '"completion_tokens_details":{"reasoning_tokens":16,"audio_tokens":0}}}'
local head = "POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
  .. "X-Request-Id: %s\r\nContent-Length: %d\r\nAuthorization: Bearer "

local function hex(digits)
  return string.format("%0" .. digits .. "x", math.random(0, 16 ^ digits - 1))
end

function init(args)
  head = head .. args[1] .. "\r\n\r\n%s"
  wallets = tonumber(args[2])
  math.randomseed(tonumber(args[3]))
end

function request()
  local call = table.remove(granted)
  if call then
    local wallet, id, user = call:match("(%d+)-(%x+)-(%d+)")
    local input, output = math.random(200, 4000), math.random(20, 800)
    local body = turn:format(wallet, id, user, input, output, input + output)
    return head:format("/v1/turns", "turn", #body, body)
  end
  local wallet, user = math.random(0, wallets - 1), math.random(0, 9)
  local id = hex(7) .. hex(7) .. hex(7) .. hex(7) .. hex(7) .. hex(1)
  local body = hold:format(wallet, id, user)
  -- The reply repeats this header, which is how the turn learns whose hold it follows.
  return head:format("/v1/holds", wallet .. "-" .. id .. "-" .. user, #body, body)
end

function response(status, headers)
  local call = headers["x-request-id"]
  if status == 201 and call ~= "turn" then
    granted[#granted + 1] = call
  end
end

function done(summary)
  io.write(string.format("answered %d in %d\n", summary.requests - summary.errors.status, summary.duration))
end
