"""Random models with every kind of rule and with stored items, rows for them, and those rows in every protocol."""

import json
import math
import random
import struct
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from serrate.core.collate import concatenate
from serrate.core.items.join import only
from serrate.core.items.stored import Items
from serrate.core.items.table import Header, ItemTable
from serrate.core.rows import Column
from serrate.core.rules import FeatureRules, OutOfRange, UnknownFeatures
from serrate.core.signature import DenseFeature, IdRange, Output, Signature, SparseFeature, Width
from serrate.core.vocabulary import Vocabulary
from serrate.errors import RequestError
from serrate.server.grpc.codec import CONTENTS_OF, decode_message
from serrate.server.grpc.messages import MESSAGES
from serrate.wire.decode import Decoder
from serrate.wire.encode import encode_each, encode_scores
from serrate.wire.oip.request import decode_request
from serrate.wire.request import Encoding, JoinLimits, Limits, Request
from serrate.wire.tensors import DATATYPE_OF, Tensors
from serrate.wire.words import word_of
from tests.wire.spellings import encoded, meaning, packed

REJECT, MODULO, DROP, FALLBACK = OutOfRange
WORDS, NUMBERS = ["a", "b", "\u00e9", 'q"\\', "", "sku-5"], [7, 2**40, 2**63, 2**64 - 1, 0, 9]
FLOATS = ["float32", "float32", "float64", "float16", "bfloat16"]


def id_rules(rng, drops):
    """With values that they take, and values that follow the policy."""
    policy = rng.choice([REJECT, FALLBACK, *[DROP, DROP] * drops])
    words, numbers = Vocabulary.of(WORDS), Vocabulary.of(NUMBERS)
    return rng.choice(
        [
            (FeatureRules(policy), range(1, 9), [9, 60, -7]),
            (FeatureRules(MODULO), range(1, 9), [60, 2**63, 2**64 - 1]),
            (FeatureRules(policy, vocabulary=words), [*WORDS[1:], "e\u0301"], ["new", "\u00fc"]),
            (FeatureRules(policy, vocabulary=numbers, base=10), NUMBERS[1:], [8]),
            (FeatureRules(rng.choice([policy, MODULO]), base=16), ["1", "0x2", "03", "8"], ["ff", "f" * 16]),
            (FeatureRules(hash=rng.choice(["murmur3", "xxh64", "sha256"])), WORDS, ["x"]),
        ]
    )


class Feed:
    """`rows` give each feature a list of items, or None."""

    def __init__(self, rng):
        self.rng, self.rules, self._values, self._wild = rng, {}, {}, rng.choice([0, 0.02, 0.3])
        sparse = [
            self._ids(SparseFeature(f"s{at}", 9, rng.random() < 0.3, kjt="kjt")) for at in range(rng.randrange(3))
        ]
        for feature in sparse:
            cap = rng.choice([None, 2])
            self._change(feature.name, max_length=cap, keep=cap and rng.choice(["first", "last"]))
        key = rng.choice([SparseFeature("key", 9, kjt="kjt"), DenseFeature("key", rng.choice([(), (1,)]), "int64", 9)])
        features = [*sparse, self._ids(key), *self._histories(), *[self._numbers(f"x{at}") for at in range(2)]]
        groups = [tuple(f for f in features if isinstance(f, kind)) for kind in (SparseFeature, DenseFeature)]
        self.signature = Signature(*groups, (Output("score"),))
        self.items = self._stored() if rng.random() < 0.5 else None
        self.unknown = rng.choice(list(UnknownFeatures))
        names, first = list(self.signature.features), self._row(self.signature.features, 0.05)
        self.rows = [self._row(names, rng.choice([0, 0, 0.1])) for _ in range(rng.choice([1, 2, 4]))]
        stored = self.items.features - {"key"} if self.items and rng.random() < 0.6 else ()
        self.shared = {name: first[name] for name in names if rng.random() < 0.15 and name not in ("h", "t", "n")}
        self.shared |= {name: first[name] for name in ("h", "t", "n")} if rng.random() < 0.2 else {}
        self.rows = [row | self.shared | dict.fromkeys(stored) for row in self.rows]
        self.shared = {name: self.rows[0][name] for name in self.shared}

    def decoder(self, native=True, limits=Limits()):  # noqa: B008
        return Decoder(self.signature, limits, self.rules, native, self.unknown, self.items)

    def _change(self, name, **rules):
        self.rules[name] = replace(self.rules[name], **rules)

    def _ids(self, feature, drops=False):
        self.rules[feature.name], *self._values[feature.name] = id_rules(
            self.rng, drops or isinstance(feature, SparseFeature)
        )
        return feature

    def _histories(self):
        rng = self.rng
        width = rng.choice([None, None, Width("w", 2, rng.choice([4, 6]), rng.choice([1, 2]))])
        history = self._ids(DenseFeature("h", (4,), rng.choice(["int64", "int32"]), 9, width=width), drops=True)
        cut = {"pad": rng.choice(["left", "right"]), "keep": rng.choice(["first", "last", "last", None])}
        self._change("h", **cut, pad_id=rng.choice([0, 8]), default=rng.choice([None, (0,) * 4]))
        times = self._numbers("t", rng.choice([(4,), (4, 2)]))
        self._change("t", **cut, aligned_with=rng.choice([None, "h"]), out_of_range=REJECT)
        self.rules["n"] = FeatureRules(length_of="h", min=rng.choice([None, None, None, 1]))
        return [history, replace(times, width=width), DenseFeature("n", (), rng.choice(["int64", "float32", "uint8"]))]

    def _numbers(self, name, shape=None):
        rng = self.rng
        dtype = rng.choice([*FLOATS, "int64", "int8", "uint64", "bool"])
        feature = DenseFeature(name, shape or rng.choice([(), (1,), (2,), (2, 2)]), dtype)
        size, rules = math.prod(feature.shape), FeatureRules()
        values = [[0, 1, 5], [2, 100, 300]]
        if dtype in FLOATS:
            values = [[0.1, 2.5, 4.99, 1e-6, 3], [-1.5, 255.7, 7e4, 1e30]]
        if dtype == "bool":
            values = [[True, False], [True]]
        elif not shape and rng.random() < 0.3:
            feature = feature.with_ranges([IdRange(0, 6), *rng.choices([None, IdRange(-2, 8)], k=size - 1)])
            rules = FeatureRules(rng.choice([REJECT, MODULO, FALLBACK]))
        elif rng.random() < 0.3:
            rules = FeatureRules(min=0, max=rng.choice([None, 5]))
        fill = math.nan if dtype in FLOATS and not feature.ranges and rng.random() < 0.5 else 1
        self.rules[name], self._values[name] = replace(rules, default=rng.choice([None, (fill,) * size])), values
        return feature

    def _row(self, names, nulls, wild=None):
        rng, row, length = self.rng, {}, self.rng.choice([0, 1, 3, 4, 4, 6])
        wild = self._wild if wild is None else wild

        def nested(name, shape):
            if shape:
                return [nested(name, shape[1:]) for _ in range(shape[0])]
            if self.rules[name].default and rng.random() < nulls:
                return None
            return rng.choice(self._values[name][rng.random() < wild])

        for name in names:
            feature = self.signature.features[name]
            if name == "n":
                row[name] = [rng.choice([length, length, 2])] if rng.random() < 3 * nulls else None
            elif name in ("h", "t"):
                row[name] = nested(name, (length + (rng.random() < wild / 9), *feature.shape[1:]))
            else:
                is_list = isinstance(feature, SparseFeature) and name != "key"
                row[name] = nested(name, (rng.randrange(4),) if is_list else getattr(feature, "shape", ()) or (1,))
            row[name] = None if rng.random() < nulls else row[name]
        return row

    def _stored(self):
        others = [name for name in self.signature.features if name[0] in "sx"]
        names = {"key", *self.rng.sample(others, 2)}
        names |= {"h", "t", "n"} if not self.signature.free_widths and self.rng.random() < 0.3 else set()
        stored, keys = only(self.signature, names), list(self._values["key"][0])[:3]
        rows = [self._row(stored.features, 0, 0) | {"key": [key]} for key in keys]
        try:
            part = (
                Decoder(stored, Limits(), self.rules).decode_document({"instances": list(map(self.cells, rows))}).rows
            )
        except RequestError:
            return None
        words = [word_of(key, "key", self.rules["key"]) for key in keys]

        def table(rows, stand_in=None, **changes):
            header = Header("key", [f.name for f in stored.sparse], [f.name for f in stored.dense], len(rows))
            header.stand_in, own = stand_in, Vocabulary.of([words[row] for row in rows])
            return ItemTable(ItemTable.laid_out(header, [part.take(np.array(rows))], own, (), b"", **changes))

        tables = [table([0, 1, 2], 1 if self.rules["key"].out_of_range in (FALLBACK, DROP) else None)]
        if self.rng.random() < 0.5:  # a delta has changed one, and may have removed another
            tables.append(table([1], order=np.array([1]), hidden=np.array(self.rng.choice([[1], [1], [1, 2]]))))
        return Items(tuple(tables))

    # The forms.

    def cells(self, row):
        """As `instances` has them."""
        return {name: self._cell(name, items) for name, items in row.items()}

    def _cell(self, name, items):
        feature = self.signature.features[name]
        if items is not None and getattr(feature, "weighted", False):
            return {"values": items, "weights": _weights(items)}
        return items[0] if items and getattr(feature, "shape", None) == () else items

    def document(self, arrays=None):
        """In a random form. `arrays` makes one of a list of numbers."""
        rng, own = self.rng, [name for name in self.signature.features if name not in self.shared]
        document = {"shared": self.cells(self.shared)}
        extra = {"new": [{"a": [1, None]}]} if self.unknown is UnknownFeatures.IGNORE else {}
        if rng.random() < 0.3:
            rows = [
                {name: row[name] for name in own if row[name] is not None or rng.random() < 0.5} for row in self.rows
            ]
            return document | {"instances": [self.cells(row) | extra for row in rows]}
        inputs, run = {}, partial(self._run, arrays)
        whole = [name for name in own if all(row[name] is not None for row in self.rows)]
        if (keys := [name for name in whole if self._is_sparse(name)]) and rng.random() < 0.5:
            inputs["kjt"] = self._kjt(keys, run)
        for name in (name for name in own if name not in inputs.get("kjt", {}).get("keys", ())):
            column, matrix = [row[name] for row in self.rows], self._matrix(name) if name in whole else None
            if name in whole and self._is_flat(name) and rng.random() < 0.5:
                inputs[name] = self._flat(column, self._is_weighted(name), run, rng.choice([[], [], ["?"], [None, 3]]))
            elif matrix is not None and arrays and matrix.dtype != object and rng.random() < 0.7:
                inputs[name] = arrays(matrix)
            elif any(cell is not None for cell in column) or rng.random() < 0.3:
                inputs[name] = [self._cell(name, cell) for cell in column]
        return document | {"inputs": inputs | extra, "rows": len(self.rows)}

    def _is_sparse(self, name):
        return isinstance(self.signature.features[name], SparseFeature)

    def _is_weighted(self, name):
        return getattr(self.signature.features[name], "weighted", False)

    def _is_flat(self, name):
        return self._is_sparse(name) or (name in ("h", "t") and len(self.signature.features[name].shape) == 1)

    def _run(self, arrays, values):
        array = _array(values)
        return (
            arrays(array)
            if arrays and array is not None and array.dtype != object and self.rng.random() < 0.5
            else values
        )

    def _flat(self, lists, weighted, run, hole=()):
        lengths, hole = list(map(len, lists)), list(hole)
        offsets = list(accumulate([length + len(hole) for length in lengths], initial=len(hole)))
        form = {"values": run([item for items in lists for item in hole + items] + hole), "lengths": run(lengths)}
        form |= {"offsets": run(offsets)} if hole or self.rng.random() < 0.5 else {}
        if "offsets" in form and not hole and self.rng.random() < 0.5:
            del form["lengths"]
        if weighted:
            form["weights"] = run([weight for items in lists for weight in hole + _weights(items)] + hole)
        return form

    def _kjt(self, keys, run):
        form, columns = {"keys": keys}, [[row[name] for row in self.rows] for name in keys]
        if self.rng.random() < 0.3:  # a variable batch, with each key's lists in the opposite order
            columns = [column[::-1] for column in columns]
            form["stride_per_key_per_rank"] = [run([1, len(self.rows) - 1]) for _ in keys]
            form["inverse_indices"] = [run(list(range(len(self.rows)))[::-1]) for _ in keys]
        return form | self._flat(
            [cell for column in columns for cell in column], any(map(self._is_weighted, keys)), run
        )

    def _matrix(self, name):
        column = [row[name] for row in self.rows]
        if self._is_weighted(name) or len(set(map(len, column))) > 1 or not column[0]:
            return None
        matrix = _array(column)
        return (
            matrix[:, 0]
            if matrix is not None and getattr(self.signature.features[name], "shape", None) == ()
            else matrix
        )

    def tensors(self):
        """Arrays by their names in the Open Inference Protocol. None where that can't say what the rows hold."""
        found = {}
        for name in self.signature.features:
            column = [row[name] for row in self.rows]
            if all(cell is None for cell in column):
                continue
            if None in column:
                return None
            if (matrix := self._matrix(name)) is not None and (self.rng.random() < 0.5 or not self._is_flat(name)):
                found[name] = matrix
            elif self._is_flat(name):
                form = self._flat(column, self._is_weighted(name), list)
                found |= {f"{name}_{part}": _array(values) for part, values in form.items()}
            else:
                return None
        return found if found and all(array is not None for array in found.values()) else None

    def forms(self):
        """For each way to send the rows: its name, a function of a decoder and of what is sent, and that."""
        rng = self.rng
        yield "JSON", partial(by_route, Encoding.JSON), encoded(self.document(), Encoding.JSON)
        document = self.document(lambda array: packed(array, array.dtype, shaped=True))
        yield "msgpack", partial(by_route, Encoding.MSGPACK), encoded(document, Encoding.MSGPACK)
        yield "objects", Decoder.decode_objects, self.document(rng.choice([np.array, np.asfortranarray]))
        if tensors := self.tensors():
            size, body = as_inference_request(rng, tensors)
            yield "Open Inference", partial(by_open_inference, size), body
            yield "gRPC", by_grpc, as_message(tensors, typed=rng.random() < 0.5)


def _weights(items):
    return [0.5 + at for at in range(len(items))]


def _array(values):
    """None where no one dtype holds them."""
    flat = np.array(values, object).ravel().tolist()
    kinds = set(map(type, flat)) or {int}
    if kinds == {int} and (min(flat, default=0) >= 0 or max(flat) < 2**63):
        return np.array(values, "uint64" if max(flat, default=0) >= 2**63 else "int64")
    dtype = {frozenset([str]): object, frozenset([bool]): bool}.get(frozenset(kinds))
    return np.array(values, dtype or float) if dtype or kinds in ({float}, {int, float}) else None


def _datatype(array):
    return "BYTES" if array.dtype == object else DATATYPE_OF[array.dtype.name]


def _raw(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(word)) + word for word in map(str.encode, array.ravel()))


def as_inference_request(rng, tensors):
    inputs, binary = [], b""
    for name, array in tensors.items():
        inputs.append({"name": name, "datatype": _datatype(array), "shape": array.shape})
        if rng.random() < 0.5:
            inputs[-1]["parameters"], binary = {"binary_data_size": len(_raw(array))}, binary + _raw(array)
        else:
            inputs[-1]["data"] = rng.choice([array, array.ravel()]).tolist()
    head = json.dumps({"inputs": inputs, "id": "1"}).encode()
    return len(head), head + binary


def as_message(tensors, typed=False):
    message = MESSAGES["ModelInferRequest"](model_name="m")
    for name, array in tensors.items():
        tensor, items = (
            message.inputs.add(name=name, datatype=_datatype(array), shape=array.shape),
            array.ravel().tolist(),
        )
        if typed:
            contents = getattr(tensor.contents, CONTENTS_OF[tensor.datatype])
            contents.extend(map(str.encode, items) if array.dtype == object else items)
        else:
            message.raw_input_contents.append(_raw(array))
    return message.SerializeToString()


def by_route(encoding, decoder, body):
    return decoder.decode(body, encoding)


def by_open_inference(json_size, decoder, body):
    return decode_request(Tensors(decoder.signature, decoder.spec.rules), decoder, b"%d" % json_size, body)


def by_grpc(decoder, body):
    return decode_message(
        SimpleNamespace(tensors=Tensors(decoder.signature, decoder.spec.rules), decoder=decoder), body
    )


def outcome(decode, decoder, sent):
    """A refusal, or all that a request says. Rows are text, so that NaN equals NaN."""
    try:
        request = decode(decoder, sent)
    except RequestError as error:
        return SimpleNamespace(rows=None, code=error.code, message=str(error), path=error.path)
    fields = {name: getattr(request, name) for name in ("outputs", "packed", "rule_uses", "had_unknown")}
    items, rows = request.stored and request.stored[1].tolist(), meaning(request.rows, decoder.signature)
    ranking, fields["whole"] = request.ranking, request.rows.items and request.rows.items.positions.tolist()
    fields["keys"] = ranking and ranking.keys and ranking.keys(np.arange(len(request.rows)))
    return SimpleNamespace(rows=repr(rows), code=None, shared=request.rows.shared, items=items, **fields)


def compare_group(native, python, bodies, encoding):
    """Asserts that `decode_group` gives each body what Python gives it alone, and counts the ways that they went."""
    expected, seen = [outcome(partial(by_route, encoding), python, body) for body in bodies], Counter()
    joined, alone = native.decode_group(bodies, encoding, JoinLimits(2, 7, 1000))
    assert sorted([at for positions, _ in joined for at in positions] + [at for at, _ in alone]) == [
        *range(len(bodies))
    ]
    for positions, request in joined:
        for place, at in enumerate(positions):
            rows, own = request.rows.take_requests([place]), expected[at]
            assert (repr(meaning(rows, native.signature)), rows.shared) == (own.rows, own.shared), bodies[at]
            assert (len(rows) <= 2, len(request.rows) <= 7, request.had_unknown) == (True, True, own.had_unknown)
        members = sorted(random.Random(len(bodies[0])).sample(range(len(positions)), max(1, len(positions) - 1)))
        singles = [python.decode(bodies[positions[place]], encoding) for place in members]
        scores = [
            {"score": Column(np.float32([hash((place, row)) % 3 for row in range(len(own.rows))]))}
            for place, own in zip(members, singles, strict=True)
        ]
        answers = [encode_scores("m", "1", *pair, encoding) for pair in zip(scores, singles, strict=True)]
        assert encode_each("m", "1", concatenate(scores), request, members, encoding) == answers
        seen["ranked by key"] += len(members) > 1 and bool(request.ranking and request.ranking.keys)
        assert Counter(request.rule_uses) == sum((Counter(expected[at].rule_uses) for at in positions), Counter())
        seen.update(
            {"joined": len(positions) > 1, "shared": bool(request.rows.shared), "several kinds": len(joined) > 1}
        )
    for at, found in alone:
        if found:
            assert outcome(lambda decoder, own: decoder.finish(Request, *own), native, found) == expected[at], bodies[
                at
            ]
        seen["alone" if found else "wrong"] += 1
    return seen


def without_python(decoder):
    """It raises `LookupError` for a request that the extension leaves to Python, if that gets as far as the rules."""

    def bind(_):
        raise LookupError("the extension did not take this request")

    decoder.binder.bind = bind
    return decoder
