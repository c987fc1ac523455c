"""Turns an exception from torch or from a model into an `ExportError` that names the cause and the author's line."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from serrate.exporting import ExportError

_LIBRARIES = {"torch", "torchrec", "fbgemm_gpu", "serrate", "sympy"}
_LAYERS = ("torch.nn.", "torch.distributions.", "torchrec.")
_TRACEBACK = "Traceback (most recent call last)"
_LONGEST_REPORT = 600


@contextmanager
def failing_as(what: str, unless: type[Exception] = ExportError) -> Iterator[None]:
    try:
        yield
    except (ExportError, unless):
        raise
    except Exception as error:
        raise ExportError(f"{what}: {_report(error)}") from error


def tracing_error(error: Exception) -> ExportError:
    """Gives advice only for the faults that it knows."""
    if isinstance(error, GuardOnDataDependentSymNode) and (layer := _library_line(error)):
        cause = (
            f"the call{_place(error)} leads to library code that depends on a tensor's values, in {layer}. "
            "Compute that step with tensor operators"
        )
    elif isinstance(error, GuardOnDataDependentSymNode):
        cause = (
            f"Python code depends on a tensor's values{_place(error)}. Write `torch.where` for an `if`, and tensor "
            "operators for a loop or `int()`"
        )
    elif "specialized" in str(error):
        cause = (
            "the number of rows or of ids became a constant. `len(x)`, `int()` and a loop over rows do that, as do "
            "a tensor of a fixed batch size and an `if` on one exact size; `x.shape[0]` does not"
        )
    else:
        cause = _report(error)
    return ExportError(f"torch.export can't trace the model: {cause}")


def line_of(frame: traceback.FrameSummary) -> str:
    return f"{Path(frame.filename).name}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")


def _report(error: Exception) -> str:
    """torch wraps some errors in one that quotes a graph and a traceback, and gives the reason last."""
    reason = error
    while _TRACEBACK in str(reason) and isinstance(inner := reason.__cause__ or reason.__context__, Exception):
        reason = inner
    text = " ".join(str(reason).strip().partition("\n\n")[0].split())
    if len(text) > _LONGEST_REPORT:
        text = f"{text[: _LONGEST_REPORT // 2]} ... {text[-_LONGEST_REPORT // 2 :]}"
    return f"{type(reason).__name__}{_place(error)}: {text}"


def _place(error: Exception) -> str:
    """The innermost line of the model's own code, if the error passed through one."""
    own = [line for module, line in _frames(error) if _is_own(module)]
    return f" at {line_of(own[-1])}" if own else ""


def _library_line(error: Exception) -> str | None:
    """The line of a stock layer that failed, if the model's own code only called it."""
    for module, line in reversed(_frames(error)):
        if _is_own(module):
            break
        if module.startswith(_LAYERS):
            return line_of(line)
    return None


def _frames(error: Exception) -> list[tuple[str, traceback.FrameSummary]]:
    """Outermost first, each with the name of its module."""
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=False)
    return [(frame.f_globals.get("__name__", "torch"), line) for (frame, _), line in frames]


def _is_own(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES | sys.stdlib_module_names
