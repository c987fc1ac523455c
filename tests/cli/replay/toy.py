"""A signature, and profiles recorded from requests to it, with no server."""

import json
from functools import cache

from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.serving.traffic.recorder import Recorder
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits

SIGNATURE = Signature((SparseFeature("history", 100_000), SparseFeature("item", 500)), (DenseFeature("price", (2,)),))


class Always:
    """A pace that samples every request."""

    stride = 1.0

    def gap(self, now, spent=0.0):
        return 1


@cache
def decoder(signature):
    return Decoder(signature, Limits())


def rows_of(request, signature=SIGNATURE):
    return decoder(signature).decode(json.dumps(request).encode(), Encoding.JSON).rows


def row(history=(), item=(), price=(0, 0)):
    return {"history": list(history), "item": list(item), "price": list(price)}


def recorded(requests, signature=SIGNATURE):
    """`requests` are documents or `Rows`."""
    recorder = Recorder(signature, Always())
    for request in requests:
        recorder.offer(rows_of(request, signature) if isinstance(request, dict) else request)
    return recorder.take()
