// Scores two items for one user on the demo model, with Node 18 or later: node clients/node/predict.mjs [URL]
const url = process.argv[2] ?? "http://localhost:8000";
const key = process.env.SERRATE_API_KEY;

async function predict(request, timeoutMs = 10_000) {
  const response = await fetch(`${url}/predict`, {
    method: "POST",
    headers: {
      "Content-Type": "application/json",
      "X-Timeout-Ms": String(timeoutMs),
      ...(key && { Authorization: `Bearer ${key}` }),
    },
    // A Number loses digits past 2^53, so hold 64-bit ids as BigInts, and send those as decimal strings.
    body: JSON.stringify(request, (_, value) => (typeof value === "bigint" ? String(value) : value)),
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (!response.ok) throw new Error(`HTTP ${response.status}: ${await response.text()}`);
  return response.json();
}

const answer = await predict({ shared: { history: [13, 23, 53], price: 10 }, inputs: { item: [73n, 78n] } });
console.log(JSON.stringify(answer));
