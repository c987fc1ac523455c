"""TorchRec's modules that carry an optimizer or a map of ids."""

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LRU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import serrate
from serrate.exporting import ExportWarning
from tests.exports import Model, assert_close, flat

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LISTS = {"seen": [[0, 39, 39], [], [7]], "item": [[1], [2], [3]], "place": [[], [5, 6], [19]]}
RAW = {"user": [[10**16, 2**40], [], [123, 10**16]]}


def kjt(lists):
    bags = [bag for own in lists.values() for bag in own]
    return KeyedJaggedTensor(list(lists), flat(bags), lengths=torch.tensor([len(bag) for bag in bags]))


def tables():
    return [
        EmbeddingBagConfig(40, 8, "history", feature_names=["seen"], pooling=PoolingType.MEAN),
        EmbeddingBagConfig(40, 4, "products", feature_names=["item", "seen"]),
        EmbeddingBagConfig(20, 4, "places", feature_names=["place"], pooling=PoolingType.MEAN),
    ]


def with_optimizer_in_backward():
    bags = EmbeddingBagCollection(tables())
    apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 0.1})
    return bags


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "build",
    [lambda: FusedEmbeddingBagCollection(tables(), torch.optim.Adagrad, {"lr": 0.1}), with_optimizer_in_backward],
    ids=["fused", "in backward"],
)
def test_a_collection_with_an_optimizer_is_served_as_trained(build, serve, tmp_path):
    model = Model(lambda m, features: m.bags(features).values(), bags=build())
    model(kjt(LISTS)).sum().backward()
    served = serve(serrate.export(model, kjt(LISTS), tmp_path / "model.pt2"))
    assert_close(served.predict(3, LISTS)["output"].values, model(kjt(LISTS)))
    assert served.report.path == "fused"


def remapped(module, steps):
    own = [EmbeddingBagConfig(16, 4, "users", feature_names=["user"])]
    bags = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(own), ManagedCollisionCollection({"users": module}, own)
    )
    model = Model(lambda m, features: m.bags(features)[0].values(), bags=bags).train()
    for _ in range(steps):
        model(kjt(RAW))
    return model.eval()


def test_managed_collisions_keep_their_map_of_ids(serve, tmp_path):
    model = remapped(MCHManagedCollisionModule(16, CPU, LRU_EvictionPolicy(), eviction_interval=1), steps=2)
    served = serve(serrate.export(model, kjt({"user": [[5]]}), tmp_path / "model.pt2"))
    assert_close(served.predict(3, RAW)["output"].values, model(kjt(RAW)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:To copy construct")
def test_hashed_managed_collisions_need_fbgemm_in_the_server(serve, tmp_path):
    from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule  # its import warns

    model = remapped(HashZchManagedCollisionModule(16, CPU, total_num_buckets=2), steps=0)  # it can't learn on a CPU
    with pytest.warns(ExportWarning, match="zero_collision_hash.*--import fbgemm_gpu"):
        served = serve(serrate.export(model, kjt({"user": [[5]]}), tmp_path / "model.pt2"))
    assert_close(served.predict(3, RAW)["output"].values, model(kjt(RAW)))
