"""One rank of a small sharded training job: `python -m tests.exporting.sharded_training RANK`, in a scratch folder."""

import re
import sys
from pathlib import Path

import torch
from torch import distributed
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM

from serrate import export
from serrate.exporting import ExportError

DENSE = torch.linspace(-1, 1, 9).view(3, 3)
LISTS = {"user": [[0], [49], [25]], "tags": [[1, 30, 49], [], [7]]}


def recipe():
    """The Python blocks of the manual's section on sharded models: one saves, and one exports."""
    page = (Path(__file__).parents[2] / "docs/guides/exporting.md").read_text()
    section = page.partition("## From a sharded checkpoint")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def build_model(device):
    tables = [EmbeddingBagConfig(50, 8, f"t_{key}", feature_names=[key]) for key in LISTS]
    return DLRM(EmbeddingBagCollection(tables, device=torch.device(device)), 3, [8], [16, 1])


def example_inputs():
    bags = [bag for lists in LISTS.values() for bag in lists]
    values, lengths = torch.tensor([value for bag in bags for value in bag]), torch.tensor([len(bag) for bag in bags])
    return DENSE, KeyedJaggedTensor(list(LISTS), values, lengths=lengths)


def train(rank):
    distributed.init_process_group("gloo", init_method=Path("rendezvous").resolve().as_uri(), rank=rank, world_size=2)
    torch.manual_seed(rank)
    model, sharder = build_model("meta"), EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.5})
    plan = construct_module_sharding_plan(
        model.sparse_arch.embedding_bag_collection,
        {"t_user": table_wise(rank=1), "t_tags": column_wise(ranks=[0, 1])},
        sharder=sharder,
        local_size=2,
        world_size=2,
        device_type="cpu",
    )
    sharded_model = DistributedModelParallel(
        model, plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}), sharders=[sharder]
    )
    for _ in range(3):
        (sharded_model(*example_inputs()) - 1).square().sum().backward()  # The tables learn during `backward`.
    with torch.no_grad():
        torch.save(sharded_model(*example_inputs()), f"scores-{rank}.pt")
    try:
        export(sharded_model, example_inputs(), "sharded.pt2")
    except ExportError as error:
        Path(f"refusal-{rank}.txt").write_text(str(error))
    exec(recipe()[0], {"sharded_model": sharded_model})
    distributed.destroy_process_group()


if __name__ == "__main__":
    train(int(sys.argv[1]))
