"""The timings, and their table."""

from typing import NamedTuple

from benchmarks.report import say, table

EAGER, TORCH_COMPILE = "eager torch", "torch.compile"


class Figure(NamedTuple):
    model: str
    rows: int
    entrant: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.model}, {self.rows:,} rows, {self.entrant}: {1e6 * self.seconds:,.0f} us"


def show(figures: list[Figure]) -> None:
    seconds = {figure[:3]: figure.seconds for figure in figures}
    entrants = sorted({figure.entrant for figure in figures}, key=lambda name: (name.startswith("serrate"), name))

    def cell(model: str, rows: int, entrant: str) -> str:
        own, eager = seconds.get((model, rows, entrant)), seconds.get((model, rows, EAGER))
        return f"{1e6 * own:,.0f}" + (f" ({eager / own:.1f}x)" if eager and entrant != EAGER else "") if own else "-"

    say("Microseconds a batch, from host arrays to host scores, and the speed beside eager torch's.")
    cases = sorted({figure[:2] for figure in figures})
    lines = [[model, f"{rows:,}", *(cell(model, rows, each) for each in entrants)] for model, rows in cases]
    table(["model", "rows", *entrants], lines)
