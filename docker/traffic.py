"""`traffic.py URL` sends the demo model made-up requests until it is stopped, so that the dashboard has a story."""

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


def keep_calling(url: str) -> None:
    while True:
        try:
            with urlopen(f"{url}/predict", json.dumps(made_up_request()).encode(), timeout=10) as reply:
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
