"""Holds a large body to the limits before it is parsed, since a byte of it can become a hundred in memory.

Its bounds are generous. The exact checks come later, on what it lets through.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from serrate.errors import MalformedBody, TooLarge
from serrate.wire.assemble import HARMLESS_CELLS
from serrate.wire.general import FIELDS, GeneralReader
from serrate.wire.kjt import KJT_FIELDS
from serrate.wire.parse import parse
from serrate.wire.request import Encoding
from serrate.wire.skim import Cursor, JsonCursor, Malformed, MsgpackCursor
from serrate.wire.wording import require_known_fields

SMALL_BODY = 2**16  # too few bytes to do harm
SPARE = 2**20  # nodes or scalars, for all that is not in a row and for longer spellings
CELL_NODES, WEIGHT_NODES = 4, 2  # "name": {"values": [], "weights": []}
CELL_SCALARS = 4  # beside its ids: a length, an offset, an index, or the fields of a packed array
COLUMN_KEYS = 1 + len(KJT_FIELDS)
MOST_IGNORED_KEYS = 2**14


class Surveyor:
    """Knows how much a request for one model may hold. Nodes are lists, objects and keys."""

    def __init__(self, reader: GeneralReader) -> None:
        self.reader, self.assembler, signature = reader, reader.assembler, reader.signature
        shapes, features = [feature.shape for feature in signature.dense], len(signature.features)
        lists = sum(math.prod(shape[:depth]) for shape in shapes for depth in range(len(shape)))
        self.row_nodes = 1 + CELL_NODES * features + WEIGHT_NODES * sum(f.weighted for f in signature.sparse) + lists
        self.item_nodes = 1 + lists
        """The lists and objects in a row or a cell that stand under no key."""
        self.max_keys = 256 + COLUMN_KEYS * (features + len(reader.kjts))
        self.max_keys += MOST_IGNORED_KEYS * reader.ignores_unknown
        self.spare_nodes = SPARE + self.row_nodes
        if any(feature.name in reader.listed and len(feature.shape) > 1 for feature in signature.dense):
            self.spare_nodes += max(HARMLESS_CELLS, self.assembler.limits.max_ids)  # lists of lists, of any length
        row_scalars = CELL_SCALARS * features + sum(map(math.prod, shapes))
        self.spare_scalars = SPARE + (self.assembler.most_rows + 1) * row_scalars
        self.scalars_per_id = 1 + signature.weighted

    def admit_request(self, body: bytes, encoding: Encoding) -> None:
        if len(body) > SMALL_BODY:
            with self._survey(body, encoding) as survey:
                survey.outline(())

    def admit_json(self, text: bytes) -> None:
        """For another protocol's body, which may hold as much as a request of the most rows."""
        if len(text) > SMALL_BODY:
            with self._survey(text, Encoding.JSON) as survey:
                survey.rows = self.assembler.most_rows
                survey.count(False, survey.rows * (self.item_nodes + len(self.reader.features)))

    @contextmanager
    def _survey(self, body: bytes, encoding: Encoding) -> Iterator["Survey"]:
        try:
            yield Survey(self, JsonCursor(body) if encoding is Encoding.JSON else MsgpackCursor(body))
        except Malformed:
            parse(body, encoding, msgspec.Raw, self.assembler.limits.max_depth)  # builds nothing
            raise MalformedBody("the body has a key that is not a valid string, or is nested too deeply") from None


class Survey:
    """One body's counts."""

    def __init__(self, surveyor: Surveyor, cursor: Cursor) -> None:
        self._surveyor, self._cursor = surveyor, cursor
        self.rows = self._keys = self._nodes = self._scalars = 0

    def outline(self, path: tuple[object, ...]) -> None:
        """Follows the request's objects down to a column's fields, and counts all that lies below."""
        if len(path) > 2 or not self._cursor.at_object():
            return self.count(self._has_rows(path))
        reader = self._surveyor.reader
        for key in self._cursor.keys():  # noqa: SIM118 (it is no dict)
            if not path:
                require_known_fields({key: None}, FIELDS, "")
            elif (path == ("shared",) or (path == ("inputs",) and key not in reader.kjts)) and not reader.ignores(key):
                reader.feature(key, str(path[0]))
            self._keys += 1
            if self._keys > (limit := self._surveyor.max_keys):
                raise TooLarge(f"the body has over {limit} keys outside its rows; give each feature once")
            self.outline((*path, key))
        return None

    def count(self, has_rows: bool, inner_lists: int = 0) -> None:
        """Takes the next value, which may hold `inner_lists` beside those of its rows."""
        surveyor, nodes, scalars = self._surveyor, self._nodes, self._scalars
        for counts in self._cursor.counts():
            if has_rows:
                surveyor.assembler.admit_rows(counts.items)
                self.rows = max(self.rows, counts.items)
            self._nodes, self._scalars = nodes + counts.nodes, scalars + counts.scalars
            keyless = inner_lists + has_rows * counts.items * surveyor.item_nodes
            room = min(self.rows * surveyor.row_nodes, nodes + 2 * counts.keys + keyless)
            if self._nodes > (limit := surveyor.spare_nodes + room):
                raise TooLarge(f"the body has over {limit} lists, objects and keys, more than its rows can use")
            surveyor.assembler.admit_ids((self._scalars - surveyor.spare_scalars) // surveyor.scalars_per_id)

    def _has_rows(self, path: tuple[object, ...]) -> bool:
        """Whether a list there has an item for each row."""
        match path:
            case ("inputs", name, *_) if self._surveyor.reader.ignores(name):
                return False
            case ("instances",) | ("inputs", _):
                return True
            case ("inputs", name, "lengths"):
                return name not in self._surveyor.reader.kjts
        return False
