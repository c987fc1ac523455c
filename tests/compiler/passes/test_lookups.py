"""Every way to read a table becomes a lookup, and any other read says why it did not."""

import random

import pytest
import torch
from torch import nn

from serrate.core.settings import TableDtype
from tests.exports import Model, flat, load, offsets, save, score

IDS, WIDTH, LONGEST = 30, 16, 3


def padded(values, bounds, padding=0):
    return torch.ops.fbgemm.jagged_to_padded_dense(values, [bounds], [LONGEST], padding)


def summed(by_id, bounds):
    return torch.segment_reduce(by_id, "sum", offsets=bounds)


def bag(mode, **options):
    return lambda: nn.EmbeddingBag(IDS, WIDTH, mode=mode, include_last_offset=True, **options)


def table():
    return nn.Embedding(IDS, WIDTH)


# Each has a table of its own, `t`, and gets the model's arguments by name.
FUSED = {
    "sum_bag": (bag("sum"), lambda t, a: t(a["tags"], a["bounds"])),
    "mean_bag": (bag("mean", padding_idx=2), lambda t, a: t(a["tags"], a["bounds"])),
    "weighted_bag": (bag("sum"), lambda t, a: t(a["tags"], a["bounds"], a["weights"])),
    "hashed_bag": (bag("sum"), lambda t, a: t(a["tags"] % 7 + 3, a["bounds"])),
    "matrix_bag": (lambda: nn.EmbeddingBag(IDS, WIDTH), lambda t, a: t(a["fields"])),
    "first_field": (table, lambda t, a: t(a["fields"][:, 0])),
    "last_field": (table, lambda t, a: t(a["fields"].unbind(1)[-1].int())),
    "field_offsets": (table, lambda t, a: t(a["fields"] + torch.tensor([0, 10, 20]))),
    "reversed_fields": (table, lambda t, a: t(a["fields"].flip(1))),
    "from_floats": (table, lambda t, a: t(a["floats"][:, 1:].long())),
    "subscript": (table, lambda t, a: t.weight[a["fields"][:, 1]]),
    "index_select": (table, lambda t, a: t.weight.index_select(0, a["fields"].flatten()).view(-1, 3, WIDTH)),
    "padded_ids": (table, lambda t, a: t(padded(a["tags"], a["bounds"], 5))),
    "padded_vectors": (table, lambda t, a: padded(t(a["tags"]), a["bounds"])),
    "jagged": (table, lambda t, a: summed(t(a["tags"]).tanh(), a["bounds"])),
}
# With the operator that the reason must name, if there is one to name.
UNFUSED = {
    "crossed": (lambda t, a: t((a["fields"][:, 0] * a["fields"][:, 1]).view(-1, 1) // 4), "aten.floor_divide"),
    "with_a_start": (lambda t, a: t(torch.cat([torch.ones_like(a["fields"]), a["fields"]], 1)), "aten.ones_like"),
    "with_a_constant": (lambda t, a: t(torch.cat([torch.arange(2).expand(a["rows"], 2), a["fields"]], 1)), "aten.cat"),
    "sorted": (lambda t, a: t(a["fields"].gather(1, a["floats"].argsort(1))), "aten.gather"),
    "positions": (lambda t, a: t(torch.arange(3).expand_as(a["fields"])), None),
    "repeated_positions": (lambda t, a: t(torch.arange(3).repeat(a["rows"], 1)), None),
}


def model_of(tables, reads):
    def forward(m, fields, floats, tags_values, tags_offsets, tags_weights):
        given = {"fields": fields, "floats": floats, "rows": fields.shape[0]}
        given |= {"tags": tags_values, "bounds": tags_offsets, "weights": tags_weights}
        return {name: read(getattr(m, name), given) for name, read in reads.items()}

    return Model(forward, **tables)


def rows_from(seed, lengths):
    rng = random.Random(seed)
    return [
        {
            "fields": rng.choices(range(10), k=3),
            "floats": [rng.uniform(0, IDS - 1) for _ in range(3)],
            "tags": {"values": rng.choices(range(IDS), k=length), "weights": [rng.random() for _ in range(length)]},
        }
        for length in lengths
    ]


def arguments(rows):
    ids, weights = ([row["tags"][part] for row in rows] for part in ("values", "weights"))
    dense = {name: torch.tensor([row[name] for row in rows]) for name in ("fields", "floats")}
    return dense | {"tags_values": flat(ids), "tags_offsets": offsets(ids), "tags_weights": flat(weights, torch.float)}


EXAMPLE, REQUESTS = rows_from(0, [2, 1, 4, 3]), [rows_from(1, [0, 40, 3]), rows_from(2, [0]), rows_from(3, [1, 5])]


def largest_errors(served, model):
    errors = dict.fromkeys(model(**arguments(EXAMPLE)), 0)
    for rows, scores in zip(REQUESTS, score(served, *[{"instances": rows} for rows in REQUESTS]), strict=True):
        for name, expected in model(**arguments(rows)).items():
            assert torch.tensor(scores[name]).shape == expected.shape
            errors[name] = max(errors[name], (torch.tensor(scores[name]) - expected).abs().max().item())
    return errors


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    pytest.importorskip("fbgemm_gpu")
    torch.manual_seed(0)
    model = model_of({name: make() for name, (make, _) in FUSED.items()}, {n: read for n, (_, read) in FUSED.items()})
    return model, save(tmp_path_factory.mktemp("fused") / "model.pt2", model, arguments(EXAMPLE))


def test_every_form_of_lookup_is_fused_and_batched(fused):
    model, archive = fused
    served = load(archive)
    assert {each.name: each.reason for each in served.report.tables if each.fused} == {
        f"{name}.weight": None for name in FUSED
    }
    assert (served.report.path, served.report.mixing) == ("fused", None)
    assert max(largest_errors(served, model).values()) < 1e-4


def test_table_dtype_reaches_every_form(fused):
    model, archive = fused
    served = load(archive, table_dtype=TableDtype.INT8)
    assert served.report.weight_bytes < len(FUSED) * IDS * WIDTH * 4 / 2
    assert {name for name, error in largest_errors(served, model).items() if 1e-4 < error < 0.3} == set(FUSED)


def test_any_other_read_scores_as_exported_and_its_reason_names_the_operator(tmp_path):
    torch.manual_seed(0)
    model = model_of({name: table() for name in UNFUSED}, {name: read for name, (read, _) in UNFUSED.items()})
    served = load(save(tmp_path / "model.pt2", model, arguments(EXAMPLE)))
    reasons = {each.name.removesuffix(".weight"): each.reason for each in served.report.tables if not each.fused}
    for name, (_, operator) in UNFUSED.items():
        assert operator in reasons[name] if operator else "aten." not in reasons[name], name
    assert max(largest_errors(served, model).values()) < 1e-5
