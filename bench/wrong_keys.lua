-- wrk script: turns, each with a key that does not exist.
function request()
  local key = "Bearer tl_" .. math.random(1e9)
  return wrk.format("POST", "/v1/turns", { Authorization = key }, '{"tenant":"nobody"}')
end
