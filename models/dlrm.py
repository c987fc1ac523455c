"""Trains TorchRec's DLRM on made-up clicks, and exports it.

    python models/dlrm.py

Every id has a hidden appeal. A click grows likelier with the appeal of a row's ids, and with two of its numbers.
"""

import argparse
import shlex
from pathlib import Path

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import serrate

KEYS, IDS, WIDTH, NUMBERS = ["ad", "site", "interests"], 1000, 16, 4


def made_up_clicks(appeal: Tensor, rows: int) -> tuple[tuple[Tensor, KeyedJaggedTensor], Tensor]:
    """The model's inputs, and whether each row was a click. `appeal` is (keys, ids)."""
    numbers, lengths = torch.randn(rows, NUMBERS), torch.ones(len(KEYS), rows, dtype=torch.int64)
    lengths[KEYS.index("interests")] = torch.randint(5, (rows,))
    bags = torch.repeat_interleave(lengths.ravel())  # (ids,) key after key, and row after row within a key
    values = torch.randint_like(bags, IDS)
    logit = (numbers[:, 0] - numbers[:, 1]).index_add(0, bags % rows, appeal[bags // rows, values])
    return (numbers, KeyedJaggedTensor(KEYS, values, lengths=lengths.ravel())), torch.bernoulli(logit.sigmoid())


def train() -> tuple[nn.Module, tuple[Tensor, KeyedJaggedTensor]]:
    """The model, and some held-out inputs."""
    torch.manual_seed(0)
    appeal = torch.randn(len(KEYS), IDS)
    tables = [EmbeddingBagConfig(name=key, num_embeddings=IDS, embedding_dim=WIDTH) for key in KEYS]
    model = DLRM(
        embedding_bag_collection=EmbeddingBagCollection(tables),
        dense_in_features=NUMBERS,
        dense_arch_layer_sizes=[32, WIDTH],
        over_arch_layer_sizes=[32, 1],
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(400):
        inputs, clicks = made_up_clicks(appeal, 1024)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(*inputs).squeeze(1), clicks).backward()
        optimizer.step()

    inputs, clicks = made_up_clicks(appeal, 5000)
    right = (model(*inputs).squeeze(1) > 0) == clicks
    print(f"Held-out accuracy: {right.float().mean():.3f} (guessing gets 0.5)")
    return model, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a DLRM on made-up clicks, and export it.")
    parser.add_argument("-o", "--output", type=Path, default=Path("dlrm.pt2"), help="the archive to write")
    output = parser.parse_args().output
    model, example = train()
    serrate.export(model, example, output)
    print(f"Serve it with: serrate serve {shlex.quote(str(output))}")


if __name__ == "__main__":
    main()
