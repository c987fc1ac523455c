#!/bin/sh
# Scores two items for one user on the demo model: sh clients/curl/predict.sh [URL]
# curl retries 429 and 503 by itself, and waits as Retry-After says.
exec curl --silent --show-error --fail-with-body --max-time 10 --retry 3 \
    --header 'Content-Type: application/json' \
    --header 'X-Timeout-Ms: 10000' \
    ${SERRATE_API_KEY:+--header "Authorization: Bearer $SERRATE_API_KEY"} \
    --data '{"shared": {"history": [13, 23, 53], "price": 10}, "inputs": {"item": [73, 78]}}' \
    "${1:-http://localhost:8000}/predict"
