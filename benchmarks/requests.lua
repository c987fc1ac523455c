-- For wrk: POSTs each body of a file in turn. It says when it has read them, and ends with one line of JSON.
local requests, at = {}, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    local body = file:read(tonumber(length))
    wrk.headers["Content-Type"] = body:sub(1, 1) == "{" and "application/json" or "application/msgpack"
    wrk.method, wrk.body = "POST", body
    requests[#requests + 1] = wrk.format()
  end
  if #requests == 1 then request = nil end -- then wrk makes no copy for each connection
  print("loaded")
  io.flush()
end

function request()
  at = at % #requests + 1
  return requests[at]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"good": %d, "microseconds": %d, "median": %d, "p99": %d, "errors": %d}\n',
    summary.requests - errors.status, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout
  ))
end
