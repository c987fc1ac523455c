"""Turns an exception from torch or from a model into an `ExportError` that names the cause and the author's line."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from serrate.exporting import ExportError

_LIBRARIES = {"torch", "torchrec", "fbgemm_gpu", "serrate", "sympy"}
_LONGEST_REPORT = 400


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
    if isinstance(error, GuardOnDataDependentSymNode):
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
    first_paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}{_place(error)}: {first_paragraph:.{_LONGEST_REPORT}}"


def _place(error: Exception) -> str:
    """The innermost line of the model's own code, if the error passed through one."""
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=False)
    packages = [(frame.f_globals.get("__name__", "torch").partition(".")[0], line) for (frame, _), line in frames]
    own = [line for package, line in packages if package not in _LIBRARIES | sys.stdlib_module_names]
    return f" at {line_of(own[-1])}" if own else ""
