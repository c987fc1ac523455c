"""A plan: the route for each kind of batch."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

from serrate.core.report import RouteReport
from serrate.core.rows import Rows
from serrate.engine.route import Route

SIZE_CLASSES = 14
"""Batches are told apart by `rows.bit_length()`, and the last class takes all larger ones."""
SHARED_FROM_ROWS = 8  # a request, on average; below it, hoisting costs more than it saves


@dataclass(frozen=True)
class Plan:
    routes: tuple[Route, ...]
    """By size class."""
    shared: tuple[tuple[frozenset[str], tuple[Route, ...]], ...] = ()
    """The same for batches whose requests all share some features. The first that applies is the best."""

    @classmethod
    def of(cls, route: Route) -> Self:
        return cls((route,) * SIZE_CLASSES)

    def report(self) -> tuple[RouteReport, ...]:
        found = []
        for shared, routes in ((frozenset[str](), self.routes), *self.shared):
            for route, run in groupby(range(1, SIZE_CLASSES), routes.__getitem__):
                first, last = (classes := list(run))[0], classes[-1]
                end = None if last == SIZE_CLASSES - 1 else (1 << last) - 1
                if route.program.shared == shared:
                    stages = tuple(map(str, route.methods))
                    found.append(RouteReport(1 << first - 1, end, stages, tuple(sorted(shared))))
        return tuple(found)

    def sizes_using(self, backend: str, lookups: bool = False) -> str | None:
        """In words, the batches of which that back end runs some layers or, with `lookups`, any stage."""

        def uses(size_class: int) -> bool:
            methods = self.routes[size_class].methods
            return any(method.backend == backend and (lookups or not method.is_lookup) for method in methods)

        runs = [list(run) for used, run in groupby(range(1, SIZE_CLASSES), uses) if used]
        if runs == [list(range(1, SIZE_CLASSES))]:
            return "for all batches"
        ends = [(1 << run[0] - 1, None if run[-1] == SIZE_CLASSES - 1 else (1 << run[-1]) - 1) for run in runs]
        spans = [f"{low} or more" if high is None else f"{low}-{high}" if low < high else "1" for low, high in ends]
        return f"for batches of {', '.join(spans)} rows" if spans else None

    def route_for(self, rows: Rows) -> Route:
        count, routes = len(rows.index), self.routes
        if rows.shared and count >= SHARED_FROM_ROWS * len(rows.requests or [count]):
            routes = next((own for features, own in self.shared if features <= rows.shared), routes)
        return routes[min(count.bit_length(), SIZE_CLASSES - 1)]
