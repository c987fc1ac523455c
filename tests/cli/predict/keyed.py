"""The ranker's rows with a key to keep, and their check against the eager model."""

import csv
import io

from tests.exports import assert_close
from tests.wire.arrow.ranker import ROWS, eager

KEYED = [{"key": f"00{at}"} | row for at, row in enumerate(ROWS)]


def as_csv(rows=KEYED, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def assert_scored(found, times=1):
    assert found["key"] == [row["key"] for row in KEYED] * times
    for name, expected in eager(ROWS * times).items():
        assert_close(found[name], expected)
