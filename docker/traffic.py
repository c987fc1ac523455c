"""`traffic.py URL` sends the demo made-up requests until it is stopped, so that the dashboard has a story."""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import urlopen

CALLERS = 4
ITEMS = 1000
MISTAKES = ({"item": [ITEMS]}, {"itme": [1]})


def made_up_request() -> dict[str, object]:
    """One user and some candidates. One request in fifty is wrong."""
    user = {"history": random.sample(range(ITEMS), random.randrange(20)), "price": random.uniform(0, 100)}
    candidates = {"item": random.sample(range(ITEMS), random.choice([1, 10, 100, 500]))}
    return {"shared": user, "inputs": random.choice(MISTAKES) if random.random() < 0.02 else candidates}


def made_up_feed() -> dict[str, object]:
    history = random.sample(range(ITEMS), random.randrange(20))
    filter = {"in_stock": True, "price": {"max": random.uniform(10, 100)}}
    return {"shared": {"history": history}, "top_k": 10, "filter": filter, "exclude": history}


def keep_calling(url: str) -> None:
    while True:
        route, body = ("/models/feed", made_up_feed()) if random.random() < 0.25 else ("", made_up_request())
        try:
            with urlopen(f"{url}{route}/predict", json.dumps(body).encode(), timeout=10) as reply:
                reply.read()
        except HTTPError as refusal:
            refusal.close()
        except OSError as error:
            print(f"no answer from {url}: {error}", file=sys.stderr)
            time.sleep(5)
        time.sleep(random.expovariate(25))


if __name__ == "__main__":
    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(keep_calling, [sys.argv[1]] * CALLERS))
