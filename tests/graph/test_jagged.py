"""serrate's operators against fbgemm's own."""

import inspect

import pytest
import torch
from torch.utils import _pytree as pytree

from serrate.graph.jagged import OPERATORS

pytest.importorskip("fbgemm_gpu")


def arguments(seed):
    """For each operator, lists of arguments with empty lists and lists longer than the padding."""
    torch.manual_seed(seed)
    lengths = torch.randint(0, 5, (6,)) * bool(seed)
    offsets, total = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
    inner = torch.nn.functional.pad(torch.randint(0, 4, (total,)).cumsum(0), (1, 0))
    ids, weights, vectors, dense = (
        torch.randint(99, (total,)),
        torch.rand(total),
        torch.rand(total, 2),
        torch.rand(6, 4, 2),
    )
    keys, pooled = torch.tensor([2, 0, 0, 1], dtype=torch.int32), torch.rand(3, 6)
    padded = [[vectors, [offsets], [3], -1.0], [torch.rand(int(inner[-1]), 2), [offsets, inner], [3, 2], 0.0]]
    columns = [[pooled, *map(torch.tensor, ([0, 1, 3, 6], [2, 0, 1], [0, 3, 4, 6], [1, 2, 0]))]]
    permutes = torch.tensor([[0, 1, 0, 0, 2, 0], [0, 0, 2, 0, 4, 0]], dtype=torch.int32)
    return {
        **{f"asynchronous_{kind}_cumsum": [[lengths.int()]] for kind in ("complete", "inclusive", "exclusive")},
        "offsets_range": [[offsets[:-1], total], [offsets, total]],
        "lengths_range": [[lengths]],
        "segment_sum_csr": [[2, torch.tensor([0, 1, 1, 3], dtype=torch.int32), lengths.int()]],
        "jagged_to_padded_dense": padded,
        "jagged_to_padded_dense_forward": padded,
        "jagged_2d_to_dense": [[vectors, offsets, 3]],
        "jagged_1d_to_dense": [[ids, offsets, 3, -1]],
        "dense_to_jagged": [[dense, [offsets]]],
        "dense_to_jagged_forward": [[dense, [offsets], total]],
        "jagged_dense_elementwise_add": [[vectors, [offsets], dense]],
        "jagged_dense_elementwise_add_jagged_output": [[vectors, [offsets], dense]],
        "jagged_dense_elementwise_mul": [[vectors, [offsets], dense]],
        "permute_1D_sparse_data": [[keys, lengths, ids, weights]],
        "permute_2D_sparse_data": [[keys, lengths.view(3, 2), ids, weights], [keys, lengths.view(3, 2), ids]],
        "permute_sparse_data": [[keys, lengths.view(3, 2), ids]],
        "permute_2D_sparse_data_input1D": [[keys, lengths, ids, 2, weights]],
        "permute_pooled_embs": columns,
        "permute_pooled_embs_auto_grad": columns,
        "permute_multi_embedding": [[[pooled], permutes, torch.tensor([6]).int(), torch.tensor([4, 2]).int(), [4, 2]]],
        "regroup_keyed_tensor": [[[pooled, -pooled], [["a", "b"], ["c"]], [[2, 4], [6]], [["c", "a"], ["b"]]]],
    }


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_an_operator_matches_fbgemms_in_parameters_and_results(name):
    theirs = getattr(torch.ops.fbgemm, name).default
    assert list(inspect.signature(OPERATORS[name]).parameters) == [each.name for each in theirs._schema.arguments]
    for seed in range(8):
        for given in arguments(seed)[name]:
            torch.testing.assert_close(OPERATORS[name](*given), theirs(*given))


def assert_matches_fbgemms(name, *given):
    torch.testing.assert_close(OPERATORS[name](*given), getattr(torch.ops.fbgemm, name)(*given))


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_an_operator_keeps_narrow_dtypes_as_fbgemms_does(name):
    def narrow(tensor):
        """As far as fbgemm has a kernel for it."""
        if tensor.is_floating_point():
            return tensor if name == "permute_1D_sparse_data" else tensor.half()
        return tensor if "pooled" in name else tensor.int()

    for given in arguments(3)[name]:
        assert_matches_fbgemms(name, *pytree.tree_map_only(torch.Tensor, narrow, given))


OFFSETS, VECTORS, SWAP = torch.tensor([0, 2, 2, 5]), torch.arange(10.0).view(5, 2), torch.tensor([1, 0]).int()
NARROW = torch.ones(3, 2, 2)
EDGES = {
    "padding beyond float16": ("jagged_to_padded_dense", VECTORS.half(), [OFFSETS], [3], -1e9),
    "padding beyond float32": ("jagged_to_padded_dense", VECTORS, [OFFSETS], [3], 1e39),
    "a fraction pads ids": ("jagged_to_padded_dense", VECTORS.long(), [OFFSETS], [3], -1.7),
    "no width": ("jagged_to_padded_dense", VECTORS, [OFFSETS], [0]),
    "no rows": ("jagged_to_padded_dense", VECTORS[:0], [OFFSETS[:1]], [2]),
    "lists longer than the dense": ("dense_to_jagged", NARROW, [OFFSETS]),
    "adding a narrow dense": ("jagged_dense_elementwise_add_jagged_output", VECTORS, [OFFSETS], NARROW),
    "multiplying by a narrow dense": ("jagged_dense_elementwise_mul", VECTORS, [OFFSETS], NARROW),
    "a small sum before a large term": ("asynchronous_exclusive_cumsum", torch.tensor([1.5, 1e8, 2])),
    "no terms": ("asynchronous_exclusive_cumsum", OFFSETS[:0]),
    "a shape": ("lengths_range", torch.tensor([2, 2]), [2, 2]),
    "a matrix of terms": ("segment_sum_csr", 2, OFFSETS.int(), VECTORS),
    "a matrix of lengths": ("permute_1D_sparse_data", SWAP, torch.tensor([[2, 3]]), torch.arange(5)),
    "a key in two tensors": ("regroup_keyed_tensor", [VECTORS, -VECTORS], [["a"], ["a"]], [[2], [2]], [["a"]]),
    "a key twice in one": ("regroup_keyed_tensor", [VECTORS], [["a", "a"]], [[1, 1]], [["a"]]),
    "an empty group": ("regroup_keyed_tensor", [VECTORS], [["a"]], [[2]], [["a"], []]),
}


@pytest.mark.parametrize("call", EDGES.values(), ids=EDGES)
def test_an_operator_matches_fbgemms_at_an_edge(call):
    assert_matches_fbgemms(*call)
