"""Steady load on a server, with every outcome kept."""

import json
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from itertools import count
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    number: int
    status: int | None  # None where no answer came
    answer: Any


@contextmanager
def traffic(server, body, callers=4):
    """Sends `body(number)` over and over, and yields the growing list of outcomes.

    Every other caller keeps its connection alive. A caller stops once the port is closed.
    """
    outcomes, numbers, done = [], count(), threading.Event()

    def call(keep_alive):
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            while not done.wait(0.002):
                number = next(numbers)
                try:
                    connection.request("POST", "/predict", json.dumps(body(number)).encode())
                    reply = connection.getresponse()
                    outcomes.append(Outcome(number, reply.status, json.loads(reply.read())))
                except ConnectionRefusedError:
                    return
                except (OSError, HTTPException) as error:
                    outcomes.append(Outcome(number, None, error))
                    connection.close()
                if not keep_alive:
                    connection.close()

    threads = [threading.Thread(target=call, args=(n % 2,)) for n in range(callers)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        for thread in threads:
            thread.join()


def wait_for_more(server, outcomes, scored=50):
    start = len(outcomes)
    server.wait_for(lambda: sum(outcome.status == 200 for outcome in outcomes[start:]) >= scored)
