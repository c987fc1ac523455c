"""Tensor sizes in an export. Torch hands their text to SymPy, which evaluates it; here it is only parsed."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass

from serrate.errors import LoadError
from serrate.graph.pt2.schema import Range, Union, unpack


@dataclass(frozen=True)
class SizeRange:
    min: int
    max: int | None
    example: int | None
    """In the example inputs. None where the size depends on data."""
    symbol: str | None = None
    step: int = 1
    """What it grows by when the symbol grows by 1."""

    @property
    def fixed(self) -> bool:
        return self.min == self.max


def read_size(size: Union, ranges: Mapping[str, Range]) -> SizeRange:
    """An input's size, which torch only ever states as a number or as `a * symbol + b`."""
    kind, value = unpack(size)
    if kind == "as_int":
        return SizeRange(value, value, value)
    try:
        symbol, scale, shift = _linear(ast.parse(value["expr_str"], mode="eval").body)
    except (SyntaxError, ValueError):
        raise LoadError(
            f"{value['expr_str'][:80]!r} stands where a size should, and was not run: export again"
        ) from None
    bounds = ranges.get(symbol or "", Range())
    most = shift if not scale else None if bounds.max_val is None else scale * bounds.max_val + shift
    return SizeRange(scale * (bounds.min_val or 0) + shift, most, example_of(size), symbol, scale)


def example_of(size: Union) -> int | None:
    kind, value = unpack(size)
    example: int | None = value if kind == "as_int" else (value.get("hint") or {}).get("as_int")
    return example


def _linear(node: ast.expr) -> tuple[str | None, int, int]:
    """The symbol, its factor and the constant term."""
    match node:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], flags) if all(
            isinstance(flag.value, ast.Constant) for flag in flags
        ):
            return name, 1, 0
        case ast.Call(ast.Name("Integer"), [number], []):
            return None, 0, int(ast.literal_eval(number))
        case ast.Call(ast.Name("Add" | "Mul" as operation), [left, right], []):
            (first, a, b), (second, c, d) = _linear(left), _linear(right)
            if not (first and second):
                return (
                    (first or second, a + c, b + d) if operation == "Add" else (first or second, a * d + b * c, b * d)
                )
    raise ValueError("not linear in one symbol")
