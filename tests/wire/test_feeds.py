"""Every form of a request, through every protocol and both decoders, gives the same `Rows` or the same error."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from serrate.errors import RequestError
from serrate.wire.arrow.requests import decode_table
from serrate.wire.request import Encoding
from tests.wire.feeds import Feed, compare_group, outcome, without_python
from tests.wire.fuzz import damaged_forms, group_of
from tests.wire.spellings import meaning


def test_all_forms_agree_and_the_extension_takes_every_valid_one():
    seen = Counter()
    for seed in range(500):
        feed = Feed(random.Random(seed))
        python, native, found = feed.decoder(native=False), without_python(feed.decoder()), set()
        for name, decode, sent in feed.forms():
            expected = outcome(decode, python, sent)
            assert outcome(decode, feed.decoder() if expected.code else native, sent) == expected, (seed, name, sent)
            found.add((expected.rows, expected.code))
            seen.update([name, expected.code, *(rule for _, rule in getattr(expected, "rule_uses", ()))])
            seen["stored"] += bool(getattr(expected, "items", None))
            seen["whole items"] += bool(getattr(expected, "whole", None))
        assert len(found) == 1, (seed, found)
    kinds = (
        "gRPC",
        "Open Inference",
        "stored",
        "whole items",
        "drop",
        "modulo",
        "pad",
        "max_length",
        "default",
        "id_out_of_range",
        None,
    )
    assert min(seen[kind] for kind in kinds) > 30, seen


def test_both_decoders_agree_on_damaged_requests_in_every_protocol():
    refused = []
    for seed in range(60):
        feed = Feed(rng := random.Random(seed))
        python, native = feed.decoder(native=False), feed.decoder()
        for decode, sent in damaged_forms(rng, feed, 6):
            expected = outcome(decode, python, sent)
            assert outcome(decode, native, sent) == expected, (seed, sent)
            refused.append(bool(expected.code))
    assert 0.5 < sum(refused) / len(refused) < 0.97


def test_a_group_gives_each_request_what_it_gets_alone():
    seen = Counter()
    for seed in range(700):
        feed, encoding = Feed(rng := random.Random(seed)), list(Encoding)[seed % 2]
        seen += compare_group(feed.decoder(), feed.decoder(native=False), group_of(rng, feed, encoding), encoding)
    assert min(seen[kind] for kind in ("joined", "shared", "several kinds", "ranked by key", "alone", "wrong")) > 30, (
        seen
    )


def test_an_arrow_table_gives_what_its_rows_do():
    compared = 0
    for seed in range(150):
        feed = Feed(random.Random(seed))
        decoder, rows = feed.decoder(), list(map(feed.cells, feed.rows))
        try:
            table = pa.Table.from_pylist(rows)
        except (pa.ArrowException, OverflowError):
            continue
        expected, found = (
            outcome(type(decoder).decode_document, decoder, {"instances": rows}),
            outcome(decode_table, decoder, table),
        )
        assert (found.rows, found.code) == (expected.rows, expected.code), seed
        compared += not found.code
    assert compared > 30


@pytest.mark.parametrize("native", [True, False])
def test_one_pass_finds_the_rows_that_fail_alone_with_the_same_errors(native):
    found = Counter()
    for seed in range(300):
        feed = Feed(rng := random.Random(seed))
        decoder, rows, alone = feed.decoder(native), list(map(feed.cells, feed.rows)), {}
        if feed.signature.free_widths:  # a row's width then depends on the others
            continue
        rows.insert(
            rng.randrange(len(rows)), rng.choice([rows[0], rows[0], 7, {"x0": [[[1], 2]]}, {"s0": {"value": 1}}])
        )
        for at, row in enumerate(rows):
            try:
                meaning(decoder.decode_objects({"instances": [row]}).rows, feed.signature)
            except RequestError as error:
                alone[at] = error.code, str(error), error.path.removeprefix("instances[0]").removeprefix(".")
        faults = decoder.faults_in({"instances": rows})
        assert list(faults) == list(alone), seed
        for at, fault in faults.items():
            assert (fault.row, fault.cause.code, str(fault.cause)) == (at, *alone[at][:2]), seed
            assert fault.place.startswith(alone[at][2].replace(".values", "")), seed
        found.update(bad=len(faults), good=len(rows) - len(faults))
    assert min(found.values()) > 100
