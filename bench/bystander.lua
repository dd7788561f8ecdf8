-- wrk script: one quiet tenant's turns, one at a time, with a pause between. Arguments: key, seed.
function init(args)
  wrk.headers["Authorization"] = "Bearer " .. args[1]
  math.randomseed(tonumber(args[2]))
end

function delay()
  return 5
end

function request()
  local id = string.format("%d-%d", math.random(1e9), math.random(1e9))
  return wrk.format("POST", "/v1/turns", nil, '{"tenant":"bystander0","event_id":"' .. id
    .. '","provider":"openai","model":"gpt-4o","tokens":{"input":1000,"output":200}}')
end

function done(summary, latency)
  local e = summary.errors
  local errors = e.status + e.timeout + e.connect + e.read + e.write
  io.write(string.format("p99 %d max %d errors %d\n", latency:percentile(99), latency.max, errors))
end
