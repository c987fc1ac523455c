"""Reads a request's `filter`, and holds it to the columns that the stored items have."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from serrate.core.items.filters import OtherItems
from serrate.core.items.stored import Items
from serrate.core.items.table import ColumnKind
from serrate.core.rules import FeatureRules
from serrate.core.search import Condition, Filter
from serrate.errors import InvalidRequest, TooLarge
from serrate.wire.arrays import flat_run, is_array, listed
from serrate.wire.wording import below, nearest, require_known_fields, shown
from serrate.wire.words import SURROGATE, word_of

_EPOCH = datetime.fromtimestamp(0, UTC)
_HOLDS = {
    "number": "finite numbers",
    "boolean": "true and false",
    "text": "strings",
    "time": 'times, such as "2026-12-31" or "2026-12-31T08:00:00Z"',
}

Read = Callable[[object, str], Any]
"""From a value and its path to what a `Condition` holds."""


class NarrowedFilter(NamedTuple):
    """In place of the filter that was sent, for a pipeline's first stage."""

    sent: object
    later_stages: Iterable[OtherItems]


def read_filter(sent: object, items: Items, key_rules: FeatureRules, most_values: int) -> Filter:
    conditions = []
    if isinstance(sent, NarrowedFilter):
        conditions = [Condition(items.key, elsewhere=other) for other in sent.later_stages]
        sent = sent.sent
    for column, test in require_object(sent).items():
        path = below("filter", column)
        if column == items.key:
            read: Read = partial(_key, items.key, key_rules)
            has_order = not key_rules.takes_words
        elif column in items.kinds:
            read, has_order = (
                partial(_value, column, items.kinds[column]),
                items.kinds[column] not in ("text", "boolean"),
            )
        else:
            raise unknown_column(column, [items.key, *items.kinds])
        conditions.append(condition := _condition(column, test, path, read, has_order, most_values))
        most_values -= len(condition.any_of or ()) + len(condition.none_of)
    return tuple(sorted(conditions, key=lambda condition: condition.column))


def require_object(sent: object) -> Mapping[Any, Any]:
    if not isinstance(sent, Mapping):
        raise InvalidRequest(
            f"'filter' must be an object with a condition for each column, not {shown(sent)}", "filter"
        )
    return sent


def unknown_column(column: object, known: Collection[str]) -> InvalidRequest:
    hint = nearest(column, known) + " (`attributes` under [items] adds a file's columns)"
    return InvalidRequest(
        f"the stored items have no column {shown(column)} to filter by{hint}", below("filter", column)
    )


def _condition(column: str, test: object, path: str, read: Read, has_order: bool, most_values: int) -> Condition:
    def values(given: object, path: str) -> tuple[Any, ...]:
        if not isinstance(given, list | tuple | set | frozenset) and not is_array(given):
            return (read(given, path),)
        run = listed(flat_run(list(given) if isinstance(given, set | frozenset) else given, path))
        if len(run) > most_values:
            raise TooLarge("the filter has more values than a request may have rows; send fewer", path)
        return tuple(read(each, f"{path}[{at}]") for at, each in enumerate(run))

    if not isinstance(test, Mapping) or is_array(test):
        return Condition(column, values(test, path))
    require_known_fields(test, ("min", "max", "not"), path)
    given = {name: value for name, value in test.items() if value is not None}
    if not given:
        raise InvalidRequest("give 'min', 'max' or 'not', or leave the column out", path)
    ends = {name: value for name, value in given.items() if name != "not"}
    if ends and not has_order:
        name = next(iter(ends))
        raise InvalidRequest(
            f"{name!r} is only for numbers and times, which {column!r} does not hold", f"{path}.{name}"
        )
    none_of = values(given["not"], f"{path}.not") if "not" in given else ()
    return Condition(column, None, none_of, **{name: read(value, f"{path}.{name}") for name, value in ends.items()})


def _key(name: str, rules: FeatureRules, value: object, path: str) -> Any:
    return word_of(value, name, rules, path)


def _value(column: str, kind: ColumnKind, value: object, path: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if kind == "time" and isinstance(value, str) and (time := _time_of(value)):
        return (time - _EPOCH) // timedelta(microseconds=1)
    if isinstance(value, bool):
        found = "boolean"
    elif isinstance(value, int | float):
        found = "number" if abs(value) < 2**1023 and math.isfinite(value) else ""
    else:
        found = "text" if isinstance(value, str) and not SURROGATE.search(value) else ""
    if found == kind or (found and kind == "null"):
        return value
    hint = "; a null is matched only by 'not'" if value is None else ""
    raise InvalidRequest(
        f"column {column!r} holds {_HOLDS.get(kind, 'single values')}; found {shown(value)}{hint}", path
    )


def _time_of(text: str) -> datetime | None:
    """One with no zone is in UTC, as the file's are taken to be."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
