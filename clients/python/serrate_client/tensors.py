"""torch's and TorchRec's tensors, on any device, as NumPy arrays and the API's flat forms."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def from_tensor(tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()  # NumPy has no bfloat16 or float8, and float32 holds them exactly
    array: NDArray[Any] = tensor.numpy(force=True)
    return array


def from_nested(tensor: Any) -> dict[str, Any] | list[Any]:
    """The rows end to end, without whatever lies between them."""
    if tensor.layout != sys.modules["torch"].jagged:
        return list(tensor.unbind())
    if tensor.dim() != 2:
        raise ValueError(f"a jagged tensor must have shape (rows, ids), but this has {tensor.dim()} dimensions")
    values, offsets = from_tensor(tensor.values()), from_tensor(tensor.offsets()).astype(np.int64)
    lengths = np.diff(offsets) if tensor.lengths() is None else from_tensor(tensor.lengths()).astype(np.int64)
    starts = offsets[:-1]  # (rows,)
    if len(starts) != len(lengths) or ((starts < 0) | (lengths < 0) | (starts + lengths > len(values))).any():
        raise ValueError(f"this jagged tensor's offsets and lengths do not fit its {len(values)} values")
    shifts = starts - (np.cumsum(lengths) - lengths)  # (rows,) from a row's new place to its old one
    return {"values": values[np.arange(lengths.sum()) + shifts.repeat(lengths)], "lengths": lengths}


def from_jagged_tensor(jagged: Any) -> dict[str, Any]:
    """Takes a KJT too. It gives lengths or offsets but never both, which would mean a form with holes."""
    parts = {
        "values": jagged.values(),
        "weights": jagged.weights_or_none(),
        "lengths": jagged.lengths_or_none(),
        "offsets": jagged.offsets_or_none(),
    }
    form = {field: from_tensor(part) for field, part in parts.items() if part is not None}
    if "lengths" in form and "offsets" in form:
        offsets = form.pop("offsets")
        if offsets[:1].any() or not np.array_equal(np.diff(offsets), form["lengths"]):
            raise ValueError(f"this {type(jagged).__name__}'s lengths and offsets disagree")
    return form


def from_kjt(kjt: Any) -> dict[str, Any]:
    keys = list(kjt.keys())
    form = {"keys": keys, **from_jagged_tensor(kjt)}
    if kjt.variable_stride_per_key():
        form["stride_per_key_per_rank"] = kjt.stride_per_key_per_rank()
    if (inverse := kjt.inverse_indices_or_none()) is not None:
        # Inverse indices have keys of their own, in any order and perhaps more of them.
        by_key = dict(zip(inverse[0], from_tensor(inverse[1]), strict=True))
        if absent := [key for key in keys if key not in by_key]:
            raise ValueError(f"this KJT has no inverse indices for key {absent[0]!r}")
        form["inverse_indices"] = np.array([by_key[key] for key in keys]) if keys else []
    return form
