"""Random models and rows, and the ways to write them. A row holds (ids, weights) or an array for each feature."""

import json
import re
from itertools import accumulate

import msgspec
import numpy as np

from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.wire.document import FIELDS
from serrate.wire.request import Encoding

DTYPES = ["float32", "float32", "float16", "float64", "bfloat16", "int64", "int32", "uint8", "bool"]


def encoded(document, encoding):
    return (msgspec.json if encoding is Encoding.JSON else msgspec.msgpack).encode(document)


def escaped(rng, document):
    """JSON with some of the characters in its strings escaped."""

    def spell(character):
        units = character.encode("utf-16-be").hex(" ", 2).split()
        coded = "".join("\\u" + rng.choice([unit, unit.upper()]) for unit in units)
        return rng.choice([coded, json.dumps(character)[1:-1], json.dumps(character, ensure_ascii=False)[1:-1]])

    def string(found):
        return '"' + "".join(map(spell, json.loads(found[0]))) + '"' if rng.random() < 0.3 else found[0]

    return re.sub(r'"(?:[^"\\]|\\.)*"', string, json.dumps(document)).encode()


def packed(values, dtype, shaped=False):
    array = np.array(values, dtype)
    return {"dtype": array.dtype.name, "data": array.tobytes()} | ({"shape": list(array.shape)} if shaped else {})


def random_signature(rng):
    weighted = rng.random() < 0.4
    width = rng.choice([0, 1, 2, 3, 5, 5, 70])
    sparse = tuple(
        SparseFeature(
            f"s-{f} é",
            ids=rng.choice([None, 3, 50, 10**6]),
            weighted=weighted and rng.random() < 0.7,
            dtype=rng.choice(["int64", "int64", "int32"]),
            min_length=int(width < 70 and rng.random() < 0.1),
            max_length=rng.choice([None, None, 3]),
            kjt="kjt",
            key=f"k{f}",
            pooled_once=rng.random() < 0.5,
        )
        for f in range(width)
    )
    dense = []
    for d in range(rng.randint(0 if sparse else 1, 2)):
        dtype = rng.choice(DTYPES)
        shape = rng.choice([(), (1,), (3,), (2, 2), (2, 1)])
        dense.append(DenseFeature(f"d.{d}", shape, dtype, rng.choice([None, 9]) if "int" in dtype else None))
    return Signature(sparse, tuple(dense), (Output("a"), Output("b")))


def random_row(rng, signature, one_id):
    row = {}
    for feature in signature.sparse:
        held = np.iinfo(feature.dtype)
        least, most = (0, feature.ids - 1) if feature.ids else (held.min, held.max)
        length = 1 if one_id else max(feature.min_length, rng.choice([0, 0, 1, 1, 2, 3]))
        ids = [rng.choice([least, most, rng.randint(least, most)]) for _ in range(length)]
        varied = feature.weighted and not one_id and rng.random() < 0.7
        row[feature.name] = (ids, [rng.randint(-8, 8) / 4 if varied else 1.0 for _ in ids])
    for feature in signature.dense:
        numbers = np.array([rng.randint(0, 8) for _ in range(int(np.prod(feature.shape)))]).reshape(feature.shape)
        numbers = numbers / 4 if "float" in feature.dtype else numbers
        row[feature.name] = numbers.astype(feature.array_dtype).tolist()
    return row


def random_case(rng):
    """A signature, rows, and the names of the features that are the same in all of them."""
    signature, one_id = random_signature(rng), rng.random() < 0.3
    rows = [random_row(rng, signature, one_id) for _ in range(rng.choice([1, 1, 2, 5]))]
    shared = {name: value for name, value in rows[0].items() if rng.random() < 0.3} if rng.random() < 0.5 else {}
    return signature, [row | shared for row in rows], frozenset(shared)


def meaning(rows, signature):
    """`Rows` in the form that `random_row` makes."""
    assert (rows.weights is not None) == signature.weighted
    assert rows.values.dtype == rows.lengths.dtype == rows.features.dtype == rows.index.dtype == np.int64
    assert rows.lengths.sum() == len(rows.values)
    assert len(rows.features) == len(rows.lengths)
    assert (rows.features[rows.index] == np.arange(len(signature.sparse))).all()
    offsets, values = [0, *accumulate(rows.lengths.tolist())], rows.values.tolist()
    weights = [1.0] * len(values) if rows.weights is None else rows.weights.tolist()
    found = [{} for _ in range(len(rows))]
    for row, bags in zip(found, rows.index.tolist(), strict=True):
        for feature, bag in zip(signature.sparse, bags, strict=True):
            span = slice(offsets[bag], offsets[bag + 1])
            row[feature.name] = (values[span], weights[span])
    for feature, array in zip(signature.dense, rows.dense, strict=True):
        shape = (array.shape[1], *feature.shape[1:]) if feature.width else feature.shape
        assert (array.dtype, array.shape) == (feature.array_dtype, (len(rows), *shape))
        for row, value in zip(found, array.tolist(), strict=True):
            row[feature.name] = value
    return found


class Speller:
    """Chooses among spellings at random. Without `rare`, it keeps to the common ones."""

    def __init__(self, rng, signature, encoding, rare):
        self.rng, self.signature, self.rare, self.binary = rng, signature, rare, encoding is Encoding.MSGPACK
        forms = ["cells", "packed", "lengths", "offsets", "holes" if rare else "lengths"]
        self.forms = rng.choice([forms, forms, ["packed"]])
        self.features = {feature.name: feature for feature in signature.sparse + signature.dense}

    def request(self, rows, shared):
        document = {"shared": {name: self.cell(rows[0][name]) for name in sorted(shared)}} if shared else {}
        if self.rng.random() < 0.3:
            document = dict.fromkeys(self.rng.sample(FIELDS, 3)) | document
        own = [name for name in self.features if name not in shared]
        self.rng.shuffle(own)
        if self.rng.random() < 0.5 or not (own or self.rare):
            return document | {"instances": [self.instance(row, own) for row in rows]}
        columns = {name: [row[name] for row in rows] for name in own}
        inputs = {}
        if self.rare and self.rng.random() < 0.5 and self.signature.sparse:
            inputs["kjt"] = self.kjt({name: columns.pop(name) for name in own if name.startswith("s")})
        inputs |= {name: self.column(self.features[name], cells) for name, cells in columns.items()}
        return document | {"inputs": inputs, "rows": len(rows)}

    def instance(self, row, names):
        return {name: self.cell(row[name]) for name in names if row[name] != ([], []) or self.rng.random() < 0.3}

    def id(self, value):
        if not self.rare:
            return value
        return self.rng.choice([value, str(value), value % 2**64, float(value) if abs(value) < 2**53 else value])

    def cell(self, value):
        if not isinstance(value, tuple):
            return value[0] if isinstance(value, list) and len(value) == 1 and self.rng.random() < 0.5 else value
        ids, weights = [self.id(i) for i in value[0]], value[1]
        if any(weight != 1 for weight in weights):
            return {"values": ids, "weights": weights}
        return self.rng.choice([ids, ids[0] if len(ids) == 1 else ids or None, {"values": ids}])

    def run(self, numbers, *dtypes):
        return packed(numbers, self.rng.choice(dtypes)) if self.binary and self.rng.random() < 0.5 else numbers

    def column(self, feature, cells):
        form = self.rng.choice(self.forms)
        if isinstance(feature, DenseFeature):
            if self.binary and form != "cells":
                return packed(cells, feature.array_dtype, shaped=form == "packed")
        elif form == "packed":
            if self.binary and all(weights == [1.0] for _, weights in cells):
                return packed([ids[0] for ids, _ in cells], "int64")
        elif form != "cells":
            return self.flat(cells, feature.weighted, form)
        return [self.cell(cell) for cell in cells]

    def flat(self, cells, weighted, form):
        hole = [-7] if form == "holes" else []
        values = [i for ids, _ in cells for i in hole + ids]
        lengths = [len(ids) for ids, _ in cells]
        offsets = list(accumulate([length + len(hole) for length in lengths], initial=len(hole)))
        column = dict.fromkeys(["lengths", "offsets", "weights"] if self.rng.random() < 0.2 else [])
        column["values"] = self.run(values, "int64")
        if form != "offsets":
            column["lengths"] = self.run(lengths, "int64", "int32", "uint8")
        if form != "lengths":
            column["offsets"] = self.run(offsets[:-1] if hole else offsets, "int64", "int32")
        if weighted:
            column["weights"] = self.run([w for _, weights in cells for w in hole + weights], "float32", "float64")
        return column

    def kjt(self, columns):
        kjt = {"keys": [self.features[name].key for name in columns]}
        lists = list(columns.values())
        if self.rng.random() < 0.5:
            distinct = [[cell for i, cell in enumerate(cells) if cell not in cells[i + 1 :]] for cells in lists]
            kjt["stride_per_key_per_rank"] = [[1, len(cells) - 1] for cells in distinct]
            kjt["inverse_indices"] = [list(map(d.index, cells)) for d, cells in zip(distinct, lists, strict=True)]
            lists = distinct
        weighted = any(self.features[name].weighted for name in columns)
        return kjt | self.flat([c for cells in lists for c in cells], weighted, self.rng.choice(["lengths", "offsets"]))
