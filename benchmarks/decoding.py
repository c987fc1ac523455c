"""The decoder alone, with and without the extension: `python -m benchmarks.decoding`. It needs the grpc extra."""

import json
from collections.abc import Callable, Iterator
from itertools import accumulate
from statistics import median
from time import thread_time
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from serrate.core.rules import FeatureRules, OutOfRange, Rules
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.server.grpc.codec import decode_message
from serrate.server.grpc.messages import MESSAGES
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits
from serrate.wire.tensors import DATATYPE_OF, Tensors

NAMES = [f"f{at}" for at in range(26)]
CRITEO = Signature(tuple(SparseFeature(name, 100_000, kjt="kjt") for name in NAMES), (DenseFeature("dense", (13,)),))
SEQUENCE = Signature((), (DenseFeature("history", (50,), "int64", 100_000), DenseFeature("length", (), "int64")))
ROUNDS = 200

Decode = Callable[[Decoder], object]


def sent_as(document: dict[str, Any], encoding: Encoding = Encoding.JSON) -> Decode:
    body = json.dumps(document).encode() if encoding is Encoding.JSON else msgspec.msgpack.encode(document)
    return lambda decoder: decoder.decode(body, encoding)


def flat(lists: list[list[int]], holes: bool) -> dict[str, list[int]]:
    """With `holes`, one list in ten is followed by a value that no row covers."""
    spans = [ids + [-1] * (holes and at % 10 == 0) for at, ids in enumerate(lists)]
    form = {"values": [id_ for span in spans for id_ in span], "lengths": list(map(len, lists))}
    return form | {"offsets": list(accumulate(map(len, spans[:-1]), initial=0))} if holes else form


def as_message(arrays: dict[str, Any]) -> Decode:
    message = MESSAGES["ModelInferRequest"](model_name="criteo")
    for name, array in arrays.items():
        message.inputs.add(name=name, datatype=DATATYPE_OF[array.dtype.name], shape=array.shape)
        message.raw_input_contents.append(array.tobytes())
    body, tensors = message.SerializeToString(), Tensors(CRITEO, {})
    return lambda decoder: decode_message(SimpleNamespace(tensors=tensors, decoder=decoder), body)


def forms() -> Iterator[tuple[str, Signature, Rules, Decode]]:
    rng = np.random.default_rng(0)
    arrays: dict[str, Any] = {name: rng.integers(100_000, size=100) for name in NAMES}
    numbers = rng.random((100, 13)).round(4)
    columns = {name: array.tolist() for name, array in arrays.items()} | {"dense": numbers.tolist()}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    yield "1 row", CRITEO, {}, sent_as({"instances": rows[:1]})
    yield "100 rows", CRITEO, {}, sent_as({"instances": rows})
    singles = {name: [[id_] for id_ in columns[name]] for name in NAMES}
    several = {name: [rng.integers(100_000, size=rng.integers(9)).tolist() for _ in range(100)] for name in NAMES}
    for label, lists, plain in (("one id", singles, columns), ("0 to 8 ids", several, columns | several)):
        kjt = flat([ids for name in NAMES for ids in lists[name]], holes=False) | {"keys": NAMES}
        holes = {name: flat(lists[name], holes=True) for name in NAMES}
        for form, inputs in (("as columns", plain), ("as a KJT", {"kjt": kjt}), ("flat, with holes", holes)):
            yield f"{label} {form}", CRITEO, {}, sent_as({"inputs": inputs | {"dense": columns["dense"]}})

    arrays["dense"] = numbers.astype(np.float32)
    packed = {name: {"dtype": array.dtype.name, "data": array.tobytes()} for name, array in arrays.items()}
    yield "packed msgpack", CRITEO, {}, sent_as({"inputs": packed}, Encoding.MSGPACK)
    yield "NumPy arrays", CRITEO, {}, lambda decoder: decoder.decode_objects({"inputs": arrays})
    yield "gRPC tensors", CRITEO, {}, as_message(arrays)

    histories = [rng.integers(1, 100_000, size=rng.integers(51)).tolist() for _ in range(100)]
    padded = {"history": [ids + [0] * (50 - len(ids)) for ids in histories], "length": list(map(len, histories))}
    yield "histories, padded by the caller", SEQUENCE, {}, sent_as({"inputs": padded})
    rules = {"history": FeatureRules(pad="right"), "length": FeatureRules(length_of="history")}
    yield "histories, with `pad` and `length_of`", SEQUENCE, rules, sent_as({"inputs": {"history": histories}})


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


def microseconds(cases: list[tuple[Decoder, Decode]], rounds: int = ROUNDS) -> list[float]:
    """The cases take turns, so that a noisy second falls on all of them."""
    times: list[list[float]] = [[] for _ in cases]
    for _ in range(rounds // 10):
        for own, (decoder, decode) in zip(times, cases, strict=True):
            for _ in range(10):
                start = thread_time()
                decode(decoder)
                own.append(thread_time() - start)
    return [median(own) * 1e6 for own in times]


if __name__ == "__main__":
    labels, signatures, rule_sets, decodes = zip(*forms(), strict=True)
    native, python = (
        [Decoder(signature, Limits(), rules, is_native) for signature, rules in zip(signatures, rule_sets, strict=True)]
        for is_native in (True, False)
    )
    quick, slow = (
        microseconds([*zip(native, decodes, strict=True)]),
        microseconds([*zip(python, decodes, strict=True)], 20),
    )
    print("| body | default | `--no-native` |\n|---|---|---|")
    for label, with_it, without in zip(labels, quick, slow, strict=True):
        print(f"| {label} | {with_it:,.1f} | {without:,.0f} |")
    print("\n| rule | 1 row | 100 rows |\n|---|---|---|")
    for label, decoder, rows in with_rules():
        times = microseconds([(decoder, sent_as({"instances": rows[:count]})) for count in (1, 100)])
        print(f"| {label} |", *(f"{each:,.1f} |" for each in times))
