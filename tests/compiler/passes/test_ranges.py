"""A length has a range wherever the graph shows the width of the history that it counts."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import serrate
from tests.exports import Model, assert_close, save

pytest.importorskip("fbgemm_gpu")
pytestmark = pytest.mark.filterwarnings("ignore:_check_is_size:FutureWarning")  # fbgemm calls it

WIDTH = 6
OFFSETS = {
    "fbgemm's cumsum": torch.ops.fbgemm.asynchronous_complete_cumsum,
    "padded cumsum": lambda length: F.pad(length.cumsum(0), (1, 0)),
    "joined cumsum": lambda length: torch.cat([length.new_zeros(1), length.cumsum(0)]).int(),
}


def unpadding(offsets_of):
    def forward(m, history, length):
        offsets = [offsets_of(length)]
        vectors = torch.ops.fbgemm.dense_to_jagged(m.table(history), offsets)[0].tanh()
        return torch.ops.fbgemm.jagged_to_padded_dense(vectors, offsets, [WIDTH]).sum((1, 2))

    return Model(forward, table=nn.Embedding(9, 4))


@pytest.mark.parametrize("name", OFFSETS)
def test_a_length_past_its_history_is_refused_at_decode_though_ids_wrap(tmp_path, name):
    model, history = unpadding(OFFSETS[name]), torch.arange(3 * WIDTH).view(3, WIDTH)
    example = {"history": history % 9, "length": torch.tensor([0, 2, WIDTH])}
    with serrate.load(save(tmp_path / "m.pt2", model, example), device="cpu", out_of_range="modulo") as predictor:
        inputs = {"history": history.tolist(), "length": example["length"].tolist()}
        assert_close(predictor.predict(inputs=inputs)["output"], model(**example))
        for length in (-1, WIDTH + 1, 10**6):
            with pytest.raises(serrate.RequestError) as caught:
                predictor.predict(instances=[{"history": [1] * WIDTH, "length": length}])
            assert (caught.value.code, caught.value.path) == ("id_out_of_range", "instances[0].length")
