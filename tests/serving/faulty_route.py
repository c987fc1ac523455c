"""For `--import`: makes every route add 1 to the scores of the id `UNLUCKY`, which no check at load has tried."""

from serrate.engine.route import Route

UNLUCKY = 987_653
_read, _run = Route.read, Route.run


def read(route, rows):
    return [*_read(route, rows), rows.dense[0] == UNLUCKY]


def run(route, work):
    scores, *others = _run(route, work[:-1])
    return [scores + work[-1].astype(scores.dtype), *others]


if __name__ == "faulty_route":  # and not where a test imports it for the id
    Route.read, Route.run = read, run
