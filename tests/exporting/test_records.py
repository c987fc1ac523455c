from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import serrate
from serrate.exporting import ExportError
from tests.exports import Model


class User(NamedTuple):
    user: torch.Tensor
    age: torch.Tensor


class Clicks(NamedTuple):
    click: torch.Tensor


@dataclass(frozen=True, slots=True)
class Request:
    who: User
    price: torch.Tensor
    label: torch.Tensor | None = None

    def __post_init__(self):
        object.__setattr__(self, "price", self.price.log1p())


@dataclass
class Answer:
    rank: Clicks
    value: torch.Tensor


def answer(m, request):
    click = m.users(request.who.user).sum(1) * request.who.age
    return Answer(Clicks(click), click + request.price)


def test_named_tuples_and_dataclasses_go_in_and_come_out(serve, tmp_path):
    model = Model(answer, users=nn.Embedding(9, 2))
    request = Request(User(torch.tensor([8, 0, 3]), torch.rand(3)), torch.rand(3))
    served = serve(serrate.export(model, request, tmp_path / "model.pt2"))
    found, expected = served.predict(3, request.who._asdict() | {"price": request.price}), model(request)
    np.testing.assert_allclose(found["rank.click"].values, expected.rank.click.detach(), atol=1e-6)
    np.testing.assert_allclose(found["value"].values, expected.value.detach(), atol=1e-6)


@pytest.mark.slow
def test_a_class_is_left_as_its_author_registered_it(serve, tmp_path):
    @dataclass
    class Prices:
        price: torch.Tensor

    model, example = Model(lambda m, batch: batch.price * 2), Prices(torch.ones(2))
    serrate.export(model, example, tmp_path / "model.pt2")
    torch.export.register_dataclass(Prices)  # fails for one that is registered, and gives it no name to be saved by
    served = serve(serrate.export(model, example, tmp_path / "model.pt2"))
    assert served.predict(1, {"price": torch.tensor([4.0])})["output"].values.tolist() == [8]
    assert torch.export.export(model, (example,)).module()(example).tolist() == [2, 2]


@pytest.mark.slow
def test_a_lone_named_tuple_is_the_one_argument(serve, tmp_path):
    model, who = Model(lambda m, who: who.age * who.user), User(torch.tensor([2]), torch.tensor([3.0]))
    served = serve(serrate.export(model, who, tmp_path / "model.pt2"))
    assert served.predict(1, who._asdict())["output"].values.tolist() == [6]


def test_an_attribute_that_is_no_field_is_named(tmp_path):
    example = Answer(Clicks(torch.ones(1)), torch.ones(1))
    example.total = 2
    with pytest.raises(ExportError, match="'total', which is not one of its fields"):
        serrate.export(Model(lambda m, batch: batch.value / batch.total), example, tmp_path / "model.pt2")
