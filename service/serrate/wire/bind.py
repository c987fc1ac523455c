"""`Columns` into checked `Rows`: the one place where rules, padding, stored items and limits act.

`service/native/bind.cpp` must give the same.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from serrate.core.bounds import longest, max_length
from serrate.core.dense import DenseBlocks
from serrate.core.items.join import Join
from serrate.core.rows import Array, Ints, Rows, offsets_of, ranges
from serrate.core.rules import FeatureRules, OutOfRange, RuleUses
from serrate.core.signature import DenseFeature, SparseFeature
from serrate.errors import IdOutOfRange, InvalidRequest, MissingFeature, RequestError
from serrate.wire.columns import NO_INTS, Columns
from serrate.wire.forms import wrong_shape
from serrate.wire.items import RowItems, find_items
from serrate.wire.lists import Lists, widths_of
from serrate.wire.spec import InputSpec
from serrate.wire.values import Uses, ValueRules


class Bound(NamedTuple):
    rows: Rows
    uses: RuleUses
    had_unknown: bool
    retrieves: bool
    """Its one row is then the user's, with the first stored item."""
    items: RowItems | None
    """Where the model stores items' features."""


class Binder:
    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec
        self.values = {name: ValueRules(feature, spec.rules[name]) for name, feature in spec.features.items()}
        self.join = Join(spec.items, spec.signature, spec.admit_ids) if spec.items else None

    def bind(self, columns: Columns) -> Bound:
        """Raises a `RequestError`. Where `columns` collects faults instead, the bad rows hold anything."""
        return _Binding(self, columns).finish()


class _Binding:
    def __init__(self, binder: Binder, columns: Columns) -> None:
        self._binder, self._spec, self._columns, self._rows = binder, binder.spec, columns, columns.rows
        self._shared = {name for name, column in columns.by_name.items() if column.shared}
        self._sent = frozenset(columns.by_name)
        self._uses: Uses = Counter()
        self._made_up = 0  # default and padding values
        table = self._spec.items
        self._items = find_items(columns, table, binder.values[table.key], self._uses) if table else None

    def finish(self) -> Bound:
        spec, items, join = self._spec, self._items, self._binder.join
        bags, dense = self._bags(), self._dense()
        rows = Rows(*bags, dense, frozenset(self._shared))
        if items and join:
            spec.admit_rows(self._rows, join.items.row_values)
            rows = join(rows, items.found.positions.clip(0), items.gaps)
        columns = self._columns
        return Bound(rows, dict(+self._uses), columns.had_unknown, columns.retrieves, items and items.found)

    def _lists(self, name: str) -> Lists:
        column, items, table = self._columns[name], self._items, self._spec.items
        skipped = np.zeros(len(column.lengths), np.bool_)
        if items and table and name in items.gaps:
            skipped = skipped | items.has_keys if name == table.key else column.absent
        return Lists(column, self._binder.values[name], skipped, self._uses)

    # Sparse features.

    def _bags(self) -> tuple[Ints, Array | None, Ints, Ints, Ints]:
        """The first five fields of `Rows`."""
        features = list(map(self._sparse_lists, self._spec.signature.sparse))
        counts = np.array([len(lists.lengths) for lists in features], np.int64)
        index = np.empty((self._rows, len(features)), np.int64)
        for at, (lists, first) in enumerate(zip(features, offsets_of(counts), strict=False)):
            index[:, at] = first + lists.column.cells_of(self._rows)
        weights = [
            np.ones(len(lists.items), np.float32) if lists.column.weights is None else lists.column.weights[lists.items]
            for lists in features
        ]
        return (
            np.concatenate([NO_INTS, *[lists.convert().ravel() for lists in features]]),
            np.concatenate(weights) if self._spec.signature.weighted else None,
            np.concatenate([NO_INTS, *[lists.lengths for lists in features]]),
            np.arange(len(features)).repeat(counts),
            index,
        )

    def _sparse_lists(self, feature: SparseFeature) -> Lists:
        """Drops come before the cut, so that a capped list is as full as it can be."""
        lists, most = self._lists(feature.name), max_length(feature)
        lists.convert()
        if lists.rules.max_length:
            lists.cut(lists.rules.max_length)

        def error(cell: int) -> InvalidRequest:
            found = lists.lengths[cell]
            takes = f"at least {feature.min_length}" if found < feature.min_length else f"at most {most}"
            return InvalidRequest(f"feature {feature.name!r} takes {takes} ids in a row, and this one has {found}")

        if feature.min_length or most is not None:
            wrong = (lists.lengths < feature.min_length) | (most is not None and lists.lengths > most)
            lists.refuse(wrong & ~lists.skipped, error)
        return lists

    # Dense features.

    def _dense(self) -> DenseBlocks:
        features, rules = self._spec.signature.dense, self._spec.rules
        listed = [feature for feature in features if feature.name in self._spec.listed]
        lists: dict[str, Lists] = {}
        for feature in sorted(listed, key=lambda feature: bool(rules[feature.name].aligned_with)):
            lists[feature.name] = self._shortened(feature, lists.get(rules[feature.name].aligned_with or ""))
        widths, tensors = widths_of(list(lists.values())), dict[str, Array]()
        for feature in sorted(features, key=lambda feature: rules[feature.name].length_of is not None):
            name, source = feature.name, rules[feature.name].length_of
            if source is not None:
                tensors[name] = self._counted(feature, lists[source], tensors[source].shape[1])
            else:
                own = lists[name] if name in lists else self._of_one_length(feature)
                tensors[name] = self._padded(feature, own, widths.get(name, (*feature.shape, 1)[0]))
        self._spec.admit_rows(self._rows, sum(tensors[name].size for name in self._shared & tensors.keys()))
        arrays = []
        for feature in features:
            tensor = tensors[feature.name].astype(feature.array_dtype)
            shape = (tensor.shape[1], *feature.shape[1:]) if feature.shape else ()
            arrays.append(np.broadcast_to(tensor.reshape(len(tensor), *shape), (self._rows, *shape)))
        return DenseBlocks.of([array if array.strides[0] == 0 else array.copy() for array in arrays])

    def _of_one_length(self, feature: DenseFeature) -> Lists:
        lists = self._lists(feature.name)
        wrong = lists.given & (lists.lengths != (*feature.shape, 1)[0])
        lists.refuse(wrong, lambda cell: wrong_shape(feature, f"a list of {lists.column.lengths[cell]}"))
        return lists

    def _shortened(self, feature: DenseFeature, leader: Lists | None) -> Lists:
        """Unless items may be dropped, the cut comes first, and what is cut off is not read."""
        lists = self._lists(feature.name)
        rules, most = lists.rules, longest(feature, lists.rules)
        if rules.out_of_range is OutOfRange.DROP:
            lists.convert()
        if leader:
            lists.follow(leader)
        if most is not None and rules.keep:
            lists.cut(most)
        elif most is not None:
            lists.refuse(
                lists.lengths > most,
                lambda cell: InvalidRequest(
                    f"feature {feature.name!r} takes at most {most} items in a row, and this one has "
                    f"{lists.lengths[cell]}; send fewer, or have the rule {'' if rules.pad else '`pad` and '}`keep` "
                    "say which ones stay"
                ),
            )
        return lists

    def _padded(self, feature: DenseFeature, lists: Lists, width: int) -> Array:
        """(cells, width, an item's size). A default row's length becomes that of its items that are no padding."""
        rules, cells, absent = lists.rules, len(lists.lengths), ~(lists.given | lists.skipped)
        if rules.default is None:
            message = f"dense feature {feature.name!r} is required, with shape {list(feature.shape)}"
            lists.refuse(absent, lambda _: MissingFeature(message))
        padding = (int(lists.given.sum()) * width - len(lists.items)) * lists.size if rules.pad else 0
        self._uses[feature.name, "pad"] += padding
        self._made_up += padding + int(absent.sum()) * width * lists.size
        self._spec.admit_defaults(self._made_up)
        if lists.skipped.any():
            self._spec.admit_rows(self._rows, width * lists.size)
        firsts = (width - lists.lengths) * (rules.pad == "left")
        numbers = lists.convert(firsts)
        pad_id = np.array(lists.values.held(rules.pad_id)).astype(numbers.dtype)
        tensor: Array = np.full((cells * width, lists.size), pad_id)
        tensor[ranges(np.arange(cells) * width + firsts, lists.lengths)] = numbers
        tensor = tensor.reshape(cells, width, lists.size)
        if rules.default is not None and absent.any():
            tensor[absent] = default = self._default_row(lists, absent, width * lists.size).reshape(width, lists.size)
            lists.lengths = np.where(absent, np.count_nonzero((default != pad_id).any(1)), lists.lengths)
        return tensor

    def _default_row(self, lists: Lists, absent: Array, size: int) -> Array:
        uses: Uses = Counter()
        row, dropped = lists.values.convert_all(
            [None] * size, np.arange(size), uses, lambda _, cause: lists.refuse(absent, lambda _: cause)
        )
        if len(dropped):
            lists.refuse(absent, lambda _: IdOutOfRange(f"the default of {lists.feature.name!r} is out of its range"))
        self._uses.update({use: count * int(absent.sum()) for use, count in uses.items()})
        return row

    def _counted(self, feature: DenseFeature, lists: Lists, width: int) -> Array:
        """(cells, 1, 1) the lengths of `lists`, once they are padded to `width`."""
        name, source, column = feature.name, lists.column, self._columns[feature.name]
        alike = source.shared and (column.shared or name not in self._sent)
        self._shared = self._shared | {name} if alike else self._shared - {name}
        count = 1 if alike else self._rows
        claims = Lists(column, _ANY_INTEGER, np.zeros(len(column.lengths), np.bool_), self._uses)
        claims.refuse(claims.given & (claims.lengths != 1), lambda _: wrong_shape(feature, "a list of another length"))
        claimed = np.zeros(len(column.lengths), np.int64)
        claimed[claims.lengths == 1] = claims.convert().ravel()
        tensor = np.zeros((count, 1, 1), self._binder.values[name].dtype)
        claim_cells = column.cells_of(count).tolist() if name in self._sent else [None] * count
        for row, (cell, at) in enumerate(zip(source.cells_of(count).tolist(), claim_cells, strict=True)):
            claim = None if at is None or not claims.given[at] else int(claimed[at])
            try:
                if not lists.skipped[cell]:
                    length = _length(name, lists, cell, width, claim)
                    tensor[row] = self._binder.values[name].convert(length, 0, self._uses) or 0
            except RequestError as error:
                source.refuse(cell, error) if at is None or claim is None else column.refuse(at, error)
        return tensor


def _length(name: str, lists: Lists, cell: int, width: int, claim: int | None) -> int:
    """The length after the cut. But a caller that fills the whole width may have padded, so its own claim stands."""
    assert isinstance(lists.feature, DenseFeature)
    length, sent = int(lists.lengths[cell]), int(lists.column.lengths[cell])
    if claim is None or claim == sent:
        return length
    lost_items = length < min(sent, longest(lists.feature, lists.rules) or sent)
    if not lost_items and (claim == length or (sent == length == width and 0 <= claim <= width)):
        return claim
    advice = (
        "some of them were dropped, so send the list without padding"
        if lost_items
        else "leave it out, and it is filled in"
    )
    raise InvalidRequest(
        f"feature {name!r} is the length of {lists.feature.name!r}, which has {sent} items here, not {claim}; {advice}"
    )


_ANY_INTEGER = ValueRules(DenseFeature("length", dtype="int64"), FeatureRules())
