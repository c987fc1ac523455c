"""`serrate replay`: its options, and where its requests come from. What is slow to import waits until it runs."""

import json
import math
import sys
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from serrate.errors import ConfigError, RequestError
from serrate.serving.telemetry.logs import printable

if TYPE_CHECKING:
    from serrate.cli.replay.load import LoadTest
    from serrate.cli.replay.outcome import Outcome
    from serrate.cli.replay.plot import Plot
    from serrate.cli.replay.target import Described

DEFAULT_RATE = 100.0
MOST_FILE_BYTES = 2**29


def replay(
    url: Annotated[str, Argument(help="The server, or one of its predict routes.", show_default=False)],
    profile: Annotated[Path | None, Option(help="Send traffic like that in this profile.")] = None,
    file: Annotated[Path | None, Option(help="Send these JSON Lines: a row or a whole request on each.")] = None,
    model: Annotated[str | None, Option(help="Which model, where the server has several.")] = None,
    rate: Annotated[float | None, Option(help="Requests a second. By default the profile's, or 100.")] = None,
    seconds: Annotated[float, Option(help="How long to send for; in a search, at each rate.")] = 10.0,
    rows: Annotated[
        int | None, Option(min=1, max=2**31, help="Rows in a request. By default the profile's, or 1.")
    ] = None,
    packed: Annotated[bool, Option("--packed", help="Send msgpack with packed arrays, and not JSON.")] = False,
    seed: Annotated[int, Option(min=0, help="Decides the requests and their times.")] = 0,
    find_capacity: Annotated[bool, Option("--find-capacity", help="Search for the highest rate that holds.")] = False,
    p99_ms: Annotated[float, Option(help="A rate holds if 99% of requests are scored in this time.")] = 50.0,
    timeout: Annotated[float, Option(help="Seconds after which a request counts as failed.")] = 10.0,
    connections: Annotated[int, Option(min=1, help="The most connections at a time.")] = 1000,
    api_key: Annotated[str | None, Option(envvar="SERRATE_API_KEY", help="The key that the server wants.")] = None,
    ca_file: Annotated[Path | None, Option(help="PEM certificates to trust, in place of the system's.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    plot: Annotated[Path | None, Option(help="Draw the latencies to this .png, .svg or .pdf.")] = None,
) -> None:
    """Load-test a server, with requests made from a profile or from the model's signature, or read from a file."""
    for flag, value in (("--rate", rate), ("--seconds", seconds), ("--p99-ms", p99_ms), ("--timeout", timeout)):
        if value is not None and not 0 < value <= 1e6:
            raise ConfigError(f"{flag} must be above 0 and at most 1,000,000, not {value:g}")
    if file and (profile or rows or packed):
        raise ConfigError("--file is sent as it is, so it can't go with --profile, --rows or --packed")

    from serrate.cli.replay.bodies import MOST_BODIES, write_bodies
    from serrate.cli.replay.load import LoadTest
    from serrate.cli.replay.plot import Plot
    from serrate.cli.replay.target import Target
    from serrate.core.host import raise_open_file_limit
    from serrate.core.profile import misfits, read_profile
    from serrate.serving.traffic.synthesis import Synthesizer

    picture, recorded = Plot(plot) if plot else None, read_profile(profile) if profile else None
    target = Target(url, model, api_key and api_key.split(",")[0], ca_file)  # a server's variable may hold several
    described = target.describe()
    if described.feed_options:
        if rows:
            raise ConfigError(f"{described.name!r} is a pipeline, which finds its own rows; leave --rows out")
        rows = 1  # the user's
    rate = rate or (recorded and recorded.rate and float(f"{min(recorded.rate, 1e6):.3g}")) or DEFAULT_RATE
    if recorded:
        names = set(described.signature.features)
        if not (known := names & {*recorded.sparse, *recorded.dense}):
            raise ConfigError(f"{profile} has no feature of the model {described.name!r}; is it another model's?")
        if known != names:
            _warn(f"the profile lacks {', '.join(sorted(names - known)):.300}; those get plain values")
        if unknown := {name for kind in recorded.kinds for name in kind.shared} - names:
            _warn(f"the profile shares {sorted(unknown)!r:.300}, which the model lacks")
        for misfit in misfits(recorded, described.signature):
            _warn(f"{misfit}; only those are sent")
    if file:
        bodies = _read_bodies(file, described)
    else:
        count = MOST_BODIES if find_capacity else math.ceil(1.2 * rate * seconds) + 10
        synthesizer = Synthesizer(described.signature, described.limits, recorded, seed, rows)
        bodies = write_bodies(synthesizer, described, count, packed)
    requests = [
        target.request(described.name, body, f"application/{'msgpack' if packed else 'json'}") for body in bodies
    ]
    del bodies

    raise_open_file_limit()
    load = LoadTest(target, cycle(requests), seconds, timeout, connections, seed)
    _search(load, rate, p99_ms, as_json, picture) if find_capacity else _run(load, rate, as_json, picture)


def _run(load: "LoadTest", rate: float, as_json: bool, picture: "Plot | None") -> None:
    from serrate.cli.replay.text import progress, report

    with progress(rate, load.seconds) as watch:
        outcome = load.offer(rate, watch)
    summary = outcome.summary()
    print(json.dumps(summary, indent=2) if as_json else report(summary), flush=True)
    if summary["warning"]:
        _warn(summary["warning"])
    if picture:
        picture.run(outcome)
    if not outcome.latencies:
        raise ConfigError("no request was scored")


def _search(load: "LoadTest", start: float, p99_ms: float, as_json: bool, picture: "Plot | None") -> None:
    from serrate.cli.replay.capacity import LEAST_RATE, find_capacity
    from serrate.cli.replay.text import progress, report, step

    outcomes: list[Outcome] = []

    def holds(rate: float) -> bool:
        with progress(rate, load.seconds) as watch:
            outcomes.append(outcome := load.offer(rate, watch))
        line = step(outcome.summary(), outcome.holds(p99_ms))
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
        if outcome.invalid > 0.01 * len(outcome.late):
            code, _ = outcome.errors.most_common(1)[0]
            raise ConfigError(f"requests fail whatever the rate, with {code}: {outcome.first_messages[code]}")
        return outcome.holds(p99_ms)

    capacity = find_capacity(holds, start)
    # The search stopped at the lowest rate above the capacity, so that run shows whose limit it was.
    above = [outcome for outcome in reversed(outcomes) if outcome.rate > (capacity or 0)]
    warning = min(above, key=lambda outcome: outcome.rate).warning if above else None
    if as_json:
        runs = [outcome.summary() | {"holds": outcome.holds(p99_ms)} for outcome in outcomes]
        print(json.dumps({"capacity": capacity, "p99_ms": p99_ms, "warning": warning, "runs": runs}, indent=2))
    elif capacity:
        best = [outcome for outcome in outcomes if outcome.rate == capacity][-1]
        print(f"\nCapacity: {capacity:,g} requests a second, with a p99 under {p99_ms:g} ms.\n{report(best.summary())}")
    if warning:
        _warn(warning)
    if picture:
        picture.search(outcomes, p99_ms, capacity)
    if capacity is None:
        raise ConfigError(f"even {LEAST_RATE:g} request a second is not scored within {p99_ms:g} ms; raise --p99-ms")


def _read_bodies(path: Path, model: "Described") -> list[bytes]:
    from serrate.cli.lines import is_row, read_lines

    bodies, size, names = [], 0, model.signature.features
    try:
        with path.open("rb") as file:
            for number, text in (line for lines in read_lines(file.read, MOST_FILE_BYTES) for line in lines):
                if text is None or (size := size + len(text)) > MOST_FILE_BYTES:
                    _warn(f"only the lines before line {number:,} of {path} are sent, as they are held in memory")
                    break
                try:
                    if text:
                        bodies.append(
                            b'{"instances":[%s]}' % text if not model.feed_options and is_row(text, names) else text
                        )
                except RequestError as error:
                    raise ConfigError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    if not bodies:
        raise ConfigError(f"{path} holds no request")
    return bodies


def _warn(text: str) -> None:
    print(f"serrate: warning: {printable(text)}", file=sys.stderr, flush=True)
