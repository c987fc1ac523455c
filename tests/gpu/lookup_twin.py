"""The Triton lookup kernel's twin, on CPU tensors. `test_triton_lookups.py` holds the two equal.

To run the back end with no Triton, patch `serrate.engine.backends.triton.lookups.launch` with `launch`, and `missing`
there with `lambda: None`. The first two arguments are named tuples with tensors among their fields, so
`torch.utils._pytree.tree_map_only(Tensor, ...)` reaches them all. Only `out` is written to.
"""

import numpy as np
import torch

from serrate.core.rows import offsets_of, ranges
from serrate.engine.backends.triton.lookups import NO_ROW, Slot, SlotSource
from serrate.graph.tables.formats import FORMATS


def launch(group, batch, out):
    """Raises IndexError where the kernel would read outside a tensor."""
    for tensor in (*group, *batch, out):
        assert not isinstance(tensor, torch.Tensor) or tensor.is_contiguous()
    assert all(tensor is None or tensor.dtype == torch.int64 for tensor in batch)
    slot, sources = Slot(*group.slots.numpy().T), SlotSource(*group.sources.numpy().T)
    rows, slots, values = len(out), len(group.slots), batch.ids.numpy().ravel()

    # One entry for each vector of the result.
    row, own = np.divmod(np.arange(rows * slots), slots)
    if batch.index is None:
        starts, sizes = row * batch.ids.shape[1], slot.source_count[own]
    else:
        bags = batch.index.numpy()[row, sources.column[slot.first_source[own]]]
        sizes = read(batch.lengths.numpy(), bags, "lengths")
        starts = read(batch.ends.numpy(), bags, "ends") - sizes
        if sizes.min() < 0 or sizes.max() > len(values):
            raise IndexError("a bag's length is outside the ids")
    if group.pooling == "none":
        sizes = (slot.place[own] < sizes).astype(np.int64)

    # One entry for each id that is read.
    vector, places = np.arange(rows * slots).repeat(sizes), ranges(slot.place[own], sizes)
    source = slot.first_source[own[vector]] + (places if batch.index is None else 0)
    positions = starts[vector] + (sources.column[source] if batch.index is None else places)
    ids, moduli = read(values, positions, "ids"), sources.modulus[source] * group.hashed
    ids = np.where(moduli, ids % np.maximum(moduli, 1), ids) + sources.shift[source]

    if group.pooling == "none":
        result, padded = out.new_zeros(rows * slots, group.kind.width), (sizes == 0) & (slot.pad_row[own] != NO_ROW)
        result[vector], result[np.flatnonzero(padded)] = vectors(group, ids), vectors(group, slot.pad_row[own[padded]])
    else:
        weights = None
        if group.position_weights is not None:
            weights = read(group.position_weights.numpy(), slot.first_weight[own[vector]] + places, "position weights")
        elif batch.id_count is not None:
            weights = read(values.view(np.float32), 2 * batch.id_count.numpy() + positions, "weights")
        kept = (ids != slot.skipped_row[own[vector]]) | (ids == NO_ROW)
        offsets = offsets_of(kept)[offsets_of(sizes)]
        result = pooled(group, vectors(group, ids[kept]), offsets, None if weights is None else weights[kept])
    out.copy_(result.view(out.shape))


def pooled(group, found, offsets, weights):
    dtype, scaled = found.dtype, found.float()
    if weights is not None:
        scaled = scaled * torch.from_numpy(weights).to(dtype).float()[:, None]
    mode, offsets = "max" if group.pooling == "max" else "sum", torch.from_numpy(offsets)
    result = torch.nn.functional.embedding_bag(
        torch.arange(len(found)), scaled, offsets, mode=mode, include_last_offset=True
    ).to(dtype)
    return result / offsets.diff().clamp(min=1).to(dtype)[:, None] if group.pooling == "mean" else result


def vectors(group, ids):
    held = read(group.matrix, ids, "matrix")
    return FORMATS[group.kind.format].decode(held).to(getattr(torch, group.kind.dtype))


def read(array, positions, name):
    if len(positions) and not 0 <= positions.min() <= positions.max() < len(array):
        raise IndexError(
            f"a read of {name} from {positions.min()} to {positions.max()}, which has {len(array)} entries"
        )
    return array[positions]
