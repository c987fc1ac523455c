"""Random models, made of blocks that keep rows apart and blocks that mix them, against their eager selves.

`SERRATE_TEST_SEEDS=500` tries more of them.
"""

import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from serrate.compiler.passes.checking import EXAMPLE_ROWS
from serrate.compiler.passes.pipeline import optimise
from serrate.compiler.reading.program import read_program
from serrate.core.collate import collate
from serrate.core.settings import Batching
from serrate.graph.interpreter import interpret
from serrate.graph.pt2.archive import open_archive
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits
from tests.exports import Model, assert_close, flat, loaded, offsets, save, score

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes")  # export says so of any nn.GRU

SEEDS = int(os.environ.get("SERRATE_TEST_SEEDS", 16))
N = EXAMPLE_ROWS  # every other size equals the analysis's number of rows, so that shapes alone prove nothing
IDS, FIXED_ROWS = 20, 5


class Given:
    """A model's modules and inputs, for its blocks. Each block takes and gives (rows, N, N)."""

    def __init__(self, m, ids, length, tags_values, tags_offsets):
        self.m, self.ids, self.length, self.tags, self.offsets = m, ids, length, tags_values, tags_offsets

    rows = property(lambda self: self.ids.shape[0])
    numbers = property(lambda self: torch.arange(self.rows))
    lengths = property(lambda self: self.offsets.diff())
    owners = property(lambda self: self.numbers.repeat_interleave(self.lengths, output_size=self.tags.shape[0]))

    def summed(self, by_id):
        return torch.zeros(self.rows, N).index_add(0, self.owners, by_id)[:, None]


def attention(g, h):
    h = h.transpose(0, 1)
    return g.m.attention(h, h, h, key_padding_mask=torch.arange(N) > g.length[:, None])[0].transpose(0, 1)


def cells(g, h):
    state, states = torch.zeros(g.rows, N), torch.zeros(g.rows, N, N)
    for step in range(N):
        states[:, step] = state = torch.where(g.length[:, None] >= step, g.m.cell(h[:, step], state), state)
    return states


def dense_gates(g, h):
    weights, chosen = g.m.linear(h[:, 0]).topk(2)
    gates = torch.zeros_like(h[:, 0]).scatter(1, chosen, weights.softmax(1))
    return torch.einsum("be,eij,blj->bli", gates, g.m.experts, h)


def masked_expert(g, h):
    h = h.clone()
    h[g.ids > 9] = g.m.linear(h[g.ids > 9])
    return h


def routed_expert(g, h):
    rows, slots = torch.where(g.ids > 9)
    return h.index_add(0, rows, g.m.linear(h[rows]) * h[rows, slots, None])


def overwritten(g, h):
    h = h.clone()
    h[g.numbers, g.length] = g.m.experts[0, 0]
    h[:, 1:].mul_(0.5)
    return h[:, None].clone().squeeze_(1)


def end_to_end(g, h, shift=0):
    """Writes each step's rows after the last's, as they lie in a packed sequence."""
    rows, flat = g.rows, torch.zeros(g.rows * (N + 1), N)
    for step in range(N):
        flat[step * rows + shift : (step + 1) * rows + shift] = h[:, step]
    return flat.view(N + 1, rows, N)[1:].transpose(0, 1)


def interleaved_under_a_write(g, h):
    flat = h.flatten(0, 1).clone()
    flat[: g.rows] = h[:, 0]
    return flat.view(N, -1, N).transpose(0, 1)


def jagged_attention(g, h):
    vectors = g.m.table(g.tags)
    weights = (vectors * h[g.owners, 0]).sum(1, keepdim=True).exp()
    return h + g.summed(vectors * weights) / (g.summed(weights.expand(-1, N)) + 1)


def by_position(g, h):
    positions = torch.arange(g.tags.shape[0]) - g.offsets[g.owners]
    return h + g.summed(g.m.table(g.tags) * g.m.table(positions))


def capped_expert(g, h):
    wanted = g.length >= 0
    return torch.where((wanted.cumsum(0) <= 2)[:, None, None], g.m.linear(h), h)


def own_diagonal(g, h):
    numbers = g.numbers
    return h + h[numbers, numbers, None]


ROW_WISE = {
    "cross": lambda g, h: h * g.m.linear(h) + h,
    "vector of weights": lambda g, h: h + F.linear(h.transpose(0, 1), g.m.experts[0, 0]).t()[..., None],
    "attention": attention,
    "causal attention": lambda g, h: F.scaled_dot_product_attention(h, h, g.m.table(g.ids), is_causal=True),
    "recurrent": lambda g, h: g.m.gru(h)[0],
    "cells": cells,
    "convolution": lambda g, h: g.m.norm(g.m.convolution(h)),
    "dense gates": dense_gates,
    "masked expert": masked_expert,
    "routed expert": routed_expert,
    "overwritten": overwritten,
    "padding mask": lambda g, h: h.masked_fill((g.ids < 3)[..., None], -1),
    "last item": lambda g, h: h + h[g.numbers, g.length - 1, None],
    "chosen items": lambda g, h: h[g.numbers[:, None], g.ids % N],
    "gathered": lambda g, h: h.gather(1, (g.ids % N)[..., None].expand(-1, -1, N)),
    "repeated weights": lambda g, h: h * g.m.experts[:1].repeat_interleave(g.rows, 0),
    "two copies": lambda g, h: torch.sub(*g.m.linear(torch.cat([h, h * h])).chunk(2)),
    "distance": lambda g, h: torch.hstack([h[:, 1:], F.pairwise_distance(h, g.m.table(g.ids))[:, None]]),
    "error": lambda g, h: F.mse_loss(h, g.m.table(g.ids), reduction="none"),
    "bag": lambda g, h: h + g.m.bag(g.tags, g.offsets)[:, None] / (g.lengths[:, None, None] + 1),
    "jagged attention": jagged_attention,
    "by position": by_position,
}
MIXING = {
    "longest": lambda g, h: h * (g.length / (g.length.max() + 1))[:, None, None],
    "longest list": lambda g, h: h + g.lengths.max(),
    "all ids": lambda g, h: h + g.tags.shape[0],
    "offsets": lambda g, h: h + g.offsets[1:, None, None],
    "place of an id": lambda g, h: h + g.summed(g.m.table(torch.arange(g.tags.shape[0]) % IDS)),
    "row number": lambda g, h: h + g.numbers[:, None, None],
    "first row": lambda g, h: h - h[:1],
    "mean error": lambda g, h: h + F.mse_loss(h, g.m.table(g.ids)),
    "in-batch negatives": lambda g, h: h + (h[:, 0] @ h[:, 1].T).logsumexp(1)[:, None, None],
    "rows as a sequence": lambda g, h: g.m.attention(h, h, h)[0],
    "view for a transpose": lambda g, h: h.reshape(N, -1, N).transpose(0, 1),
    "interleaved copies": lambda g, h: h.repeat(2, 1, 1).view(-1, 2, N, N).sum(1),
    "end to end, one place off": lambda g, h: end_to_end(g, h, shift=1),
    "interleaved under a write": interleaved_under_a_write,
    "flat last item": lambda g, h: h + h.flatten(0, 1)[g.numbers * N + g.length - 1][:, None],
    "capped expert": capped_expert,
    "own diagonal": own_diagonal,
    "gathered diagonal": lambda g, h: h + h[:, 0].gather(0, g.numbers[None]).t()[..., None],
    "scattered diagonal": lambda g, h: h + h[:, 0].scatter(0, g.numbers[None], 1.0)[:, None],
    "across the picked": lambda g, h: h.index_put((g.length > 0,), h[g.length > 0].cumsum(0)),
}

# Each of these keeps a tensor's shape, and mixes its entries along `dim` alone.
ALONG = {
    "softmax": lambda h, dim: h.softmax(dim),
    "cumsum": lambda h, dim: h.cumsum(dim),
    "sort": lambda h, dim: h.sort(dim)[0],
    "flip": lambda h, dim: h.flip(dim),
    "roll": lambda h, dim: h.roll(1, dim),
    "mean": lambda h, dim: h - h.mean(dim, keepdim=True),
    "max": lambda h, dim: h - h.max(dim)[0].unsqueeze(dim),
    "select": lambda h, dim: h + h.select(dim, -1).unsqueeze(dim),
    "normalize": lambda h, dim: F.normalize(h, dim=dim),
    "diff": lambda h, dim: h.diff(dim=dim, prepend=h.narrow(dim, 0, 1)),
    "index_select": lambda h, dim: h + h.index_select(dim, torch.tensor([0])),
    "cosine": lambda h, dim: h + F.cosine_similarity(h, h.exp(), dim).unsqueeze(dim),
}


def along_a_dimension(rng, mixes):
    """Permutes, perhaps joins two dimensions, works along one that has the rows or one that has not, and goes back."""
    order, joined, name = rng.sample(range(3), 3), rng.choice([None, 0, 1]), rng.choice(list(ALONG))
    rows = order.index(0) - (joined is not None and order.index(0) > joined)
    count = 3 if joined is None else 2
    dim = (rows if mixes else rng.choice([dim for dim in range(count) if dim != rows])) - rng.choice([0, count])

    def block(_, h):
        h = h.permute(order)
        worked = ALONG[name](h if joined is None else h.flatten(joined, joined + 1), dim)
        return worked.reshape(h.shape).permute([order.index(dim) for dim in range(3)])

    return f"{name} along {dim} of {order}, joined at {joined}", block


def model_of(blocks):
    def forward(m, x, ids, length, tags_values, tags_offsets):
        given, h = Given(m, ids, length, tags_values, tags_offsets), x
        for block in blocks:
            h = (block(given, h) + x).tanh()
        return h

    return Model(
        forward,
        table=nn.Embedding(IDS, N),
        bag=nn.EmbeddingBag(IDS, N, include_last_offset=True),
        linear=nn.Linear(N, N),
        experts=nn.Parameter(torch.randn(N, N, N)),
        attention=nn.MultiheadAttention(N, N),
        gru=nn.GRU(N, N, batch_first=True),
        cell=nn.GRUCell(N, N),
        convolution=nn.Conv1d(N, N, 3, padding=1),
        norm=nn.BatchNorm1d(N),
    )


def rows_from(rng, count, shortest=0):
    return [
        {
            "x": [[rng.gauss(0, 1) for _ in range(N)] for _ in range(N)],
            "ids": rng.choices(range(IDS), k=N),
            "length": rng.randrange(N),
            "tags": rng.choices(range(IDS), k=rng.randint(shortest, 4)),
        }
        for _ in range(count)
    ]


def arguments(rows):
    tags = [row["tags"] for row in rows]
    dense = {name: torch.tensor([row[name] for row in rows]) for name in ("x", "ids", "length")}
    return dense | {"tags_values": flat(tags), "tags_offsets": offsets(tags)}


def mixing_in(path, rng, blocks, fixed=False):
    """Whatever is proved must give each request, in company, what the eager model gives it alone."""
    torch.manual_seed(rng.randrange(1 << 30))
    model, example = model_of(blocks), arguments(rows_from(rng, FIXED_ROWS if fixed else 4, shortest=2))
    dynamic = {name: {0: torch.export.Dim.AUTO} if name == "tags_values" or not fixed else None for name in example}
    with open_archive(save(path / "model.pt2", model, example, dynamic), None) as archive:
        optimised = optimise(read_program(archive)[0], Batching.AUTO, "exact")
        shapes = optimised.programs[0].signature.shapes
        assert (shapes.min_rows == shapes.max_rows) == fixed
        if optimised.mixing:
            return optimised.mixing
        for program in optimised.programs:
            assert not [note for note in program.notes if note.warning]
            assert_alike_in_company(program, model, rng)
    return None


def assert_alike_in_company(program, model, rng):
    """A program that hoists shared work gets requests that share those features."""
    decoder = Decoder(program.signature, Limits())
    for sizes in ([1, 2, 1], [2, 1], [1]):
        requests, decoded = [rows_from(rng, size) for size in sizes], []
        for rows in requests:
            shared = {name: rows[0][name] for name in program.shared}
            own = [{name: row[name] for name in row.keys() - shared} for row in rows]
            decoded.append(decoder.decode_document({"shared": shared, "instances": own}).rows)
            rows[:] = [row | shared for row in rows]
        batch = collate(decoded, program.signature)
        for rows, scores in zip(requests, batch.split(interpret(program, batch.rows)), strict=True):
            assert_close(scores["output"].values, model(**arguments(rows)), 1e-4)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_model_is_proved_exactly_if_all_its_blocks_keep_rows_apart(tmp_path, seed):
    rng, mixes = random.Random(seed), seed % 2
    blocks = [*rng.sample(list(ROW_WISE.items()), 2), along_a_dimension(rng, False), along_a_dimension(rng, False)]
    if mixes:
        blocks.append(rng.choice(list(MIXING.items())) if rng.random() < 0.4 else along_a_dimension(rng, True))
    names, blocks = zip(*rng.sample(blocks, len(blocks)), strict=True)
    mixing = mixing_in(tmp_path, rng, blocks, fixed=rng.random() < 0.3)
    assert bool(mixing) == mixes, (mixing, names)


@pytest.mark.parametrize("fixed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_model_of_every_row_wise_block_is_proved(tmp_path, fixed):
    assert mixing_in(tmp_path, random.Random(0), ROW_WISE.values(), fixed) is None


def test_experts_and_jagged_blocks_score_alike_in_company_on_a_real_engine(tmp_path):
    rng, model = random.Random(0), model_of([masked_expert, routed_expert, jagged_attention, by_position])
    served = loaded(tmp_path, model, arguments(rows_from(rng, 4, shortest=2)))
    requests = [rows_from(rng, size) for size in (1, 40, 3)]
    assert served.signature.shapes.rows_independent
    for rows, scores in zip(requests, score(served, *[{"instances": rows} for rows in requests]), strict=True):
        assert_close(scores["output"], model(**arguments(rows)), 1e-4)


def test_steps_written_end_to_end_are_proved(tmp_path):
    assert mixing_in(tmp_path, random.Random(0), [end_to_end]) is None


def test_weights_taken_along_a_dimension_are_proved(tmp_path):
    def block(g, h):  # export fixes the batch of any model that calls it
        return h + g.m.experts[:1].take_along_dim(g.length[:, None, None], 1)

    assert mixing_in(tmp_path, random.Random(0), [block], fixed=True) is None


@pytest.mark.parametrize("fixed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MIXING)
def test_no_mixing_block_is_proved(tmp_path, name, fixed):
    assert mixing_in(tmp_path, random.Random(0), [MIXING[name]], fixed)


def test_a_read_by_a_place_in_the_batch_is_blamed_before_the_arithmetic_that_leads_to_it(tmp_path):
    assert mixing_in(tmp_path, random.Random(0), [MIXING["flat last item"]]).operator == "aten.index"


def test_row_numbers_that_a_dtype_would_round_are_not_taken_for_rows(tmp_path):
    def block(g, h):  # from 257 rows up, some read a neighbour
        return h[torch.arange(g.rows, dtype=torch.bfloat16).long()]

    assert mixing_in(tmp_path, random.Random(0), [block])
