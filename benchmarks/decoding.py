"""The decoder alone, with and without the extension: `python -m benchmarks.decoding`. It needs no model."""

import json
from collections.abc import Iterator
from statistics import median
from time import thread_time
from typing import Any

import msgspec
import numpy as np

from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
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


def with_rules() -> Iterator[tuple[str, Decoder, list[dict[str, Any]]]]:
    """The same 100 rows as integer ids, as strings of eight characters, and with half of the dense values missing."""
    rng = np.random.default_rng(0)
    words = [f"{number:08x}" for number in rng.choice(2**32, 100_000, replace=False)]
    signature = Signature(CRITEO.sparse, tuple(DenseFeature(f"x{at}") for at in range(13)))
    ids = [dict(zip(NAMES, row, strict=True)) for row in rng.integers(100_000, size=(100, 26)).tolist()]
    dense = [{f"x{at}": value for at, value in enumerate(row)} for row in rng.random((100, 13)).round(4).tolist()]
    plain = [own | numbers for own, numbers in zip(ids, dense, strict=True)]
    yield "integer ids", Decoder(signature, Limits()), plain
    strings = [row | {name: words[row[name]] for name in NAMES} for row in plain]
    for label, rules in {
        "`base = 16`": FeatureRules(OutOfRange.MODULO, base=16),
        "a vocabulary of 100,000": FeatureRules(vocabulary=Vocabulary.of(words)),
        **{f'`hash = "{name}"`': FeatureRules(hash=name) for name in ("murmur3", "xxh64", "sha256")},
    }.items():
        yield label, Decoder(signature, Limits(), dict.fromkeys(NAMES, rules)), strings
    gaps = [row | {name: None for name in dense[0] if rng.random() < 0.5} for row in plain]
    yield "`default`", Decoder(signature, Limits(), dict.fromkeys(dense[0], FeatureRules(default=(np.nan,)))), gaps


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
    print("\n| rule | 1 row | 100 rows |\n|---|---|---|")
    for label, decoder, rows in with_rules():
        texts = [json.dumps({"instances": rows[:count]}).encode() for count in (1, 100)]
        print(f"| {label} |", *(f"{microseconds(decoder, text, Encoding.JSON):,.1f} |" for text in texts))
