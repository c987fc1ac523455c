"""A DLRM in plain torch, with tables of any heights."""

import torch
from torch import nn

from tests.exports import Model
from tests.gpu.kinds import WIDTH, Kind, id_list, numbers, padded_ids

FEATURES = "abcdef"


def dlrm(heights=(50,) * 6, width=WIDTH, seed=0):
    def forward(m, x, a_values, a_offsets, b_values, b_offsets, c, d, e, f):
        pooled = [m.bags.a(a_values, a_offsets), m.bags.b(b_values, b_offsets)]
        pooled += [m.bags[name](ids) for name, ids in zip("cdef", (c, d, e, f), strict=True)]
        vectors = torch.stack([dense := m.bottom(x), *pooled], 1)
        return m.top(torch.cat([dense, (vectors @ vectors.transpose(1, 2)).flatten(1) / width], 1))

    torch.manual_seed(seed)
    bags = nn.ModuleDict({name: nn.EmbeddingBag(rows, width) for name, rows in zip(FEATURES, heights, strict=True)})
    top = nn.Sequential(nn.Linear(width + 49, 32), nn.ReLU(), nn.Linear(32, 1))
    model = Model(forward, bags=bags, bottom=nn.Linear(WIDTH, width), top=top).requires_grad_(False)
    return Kind(model, {"x": numbers} | dict.fromkeys("ab", id_list) | dict.fromkeys("cdef", padded_ids))
