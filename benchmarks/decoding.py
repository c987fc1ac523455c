"""The decoder alone, with and without the extension: `python -m benchmarks.decoding`. It needs no model."""

import json
from statistics import median
from time import thread_time
from typing import Any

import msgspec
import numpy as np

from serrate.signature import DenseFeature, Signature, SparseFeature
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits

NAMES = [f"f{at}" for at in range(26)]
CRITEO = Signature(tuple(SparseFeature(name, 100_000, kjt="kjt") for name in NAMES), (DenseFeature("dense", (13,)),))
ROUNDS = 200


def bodies() -> dict[str, tuple[bytes, Encoding]]:
    rng = np.random.default_rng(0)
    arrays: dict[str, Any] = {name: rng.integers(100_000, size=100) for name in NAMES}
    arrays["dense"] = rng.random((100, 13)).round(4)
    columns = {name: array.tolist() for name, array in arrays.items()}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    kjt = {"keys": NAMES, "values": [id_ for name in NAMES for id_ in columns[name]], "lengths": [1] * 2600}
    texts = {
        "1 row": {"instances": rows[:1]},
        "100 rows": {"instances": rows},
        "as columns": {"inputs": columns},
        "as a KJT": {"inputs": {"kjt": kjt, "dense": columns["dense"]}},
    }
    packed = {name: {"dtype": array.dtype.name, "data": array.tobytes()} for name, array in arrays.items()}
    found = {name: (json.dumps(document).encode(), Encoding.JSON) for name, document in texts.items()}
    return found | {"packed": (msgspec.msgpack.encode({"inputs": packed}), Encoding.MSGPACK)}


def microseconds(decoder: Decoder, body: bytes, encoding: Encoding) -> float:
    times = []
    for _ in range(ROUNDS):
        start = thread_time()
        decoder.decode(body, encoding)
        times.append(thread_time() - start)
    return median(times) * 1e6


if __name__ == "__main__":
    decoders = [Decoder(CRITEO, Limits(), native=native) for native in (True, False)]
    print("| body | default | `--no-native` |\n|---|---|---|")
    for label, sent in bodies().items():
        print(f"| {label} |", *(f"{microseconds(decoder, *sent):,.0f} |" for decoder in decoders))
