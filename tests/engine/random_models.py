"""Seeded models over the operators that passes and back ends take, and the numbers that callers send them."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, IDS, NOW = 12, 50, 1_790_000_000


def wide(column):
    return column.unsqueeze(1).expand(-1, WIDTH)


def dice(x, own):
    gate = own.norm(x).sigmoid()
    return gate * x + (1 - gate) * own.slopes * x


def spelled_norm(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.pow(2) + 1e-8).sum(1, keepdim=True).sqrt()


def attend(a, b):
    query, key = a.view(-1, 1, 3, 4), b.view(-1, 1, 3, 4)
    return F.scaled_dot_product_attention(query, key, key).flatten(1)


# Each takes two values of (rows, WIDTH), and a module with weights of its own.
SMOOTH = {
    "add": lambda a, b, own: a + b,
    "sub": lambda a, b, own: a - b,
    "mul": lambda a, b, own: a * b,
    "div": lambda a, b, own: a / b,
    "maximum": lambda a, b, own: torch.maximum(a, b),
    "minimum": lambda a, b, own: torch.minimum(a, b),
    "scale": lambda a, b, own: a * own.factor,
    "shift": lambda a, b, own: a - own.offset,
    "layer": lambda a, b, own: own.layer(a),
    "shifted layer": lambda a, b, own: (own.layer(a) - own.offset) * own.factor,
    "difference layer": lambda a, b, own: own.triple(torch.cat([a, b, a - b], 1)),
    "batch norm": lambda a, b, own: own.norm(own.layer(a)),
    "layer norm": lambda a, b, own: F.layer_norm(a, [WIDTH]),
    "rms norm": lambda a, b, own: F.rms_norm(a, [WIDTH], eps=1e-6),
    "spelled norm": lambda a, b, own: spelled_norm(a),
    "normalize": lambda a, b, own: F.normalize(a),
    "dice": lambda a, b, own: dice(a, own),
    "blend": lambda a, b, own: b.sigmoid() * a + (1 - b.sigmoid()) * own.factor * a,
    "softmax": lambda a, b, own: a.softmax(1),
    "log softmax": lambda a, b, own: a.log_softmax(1),
    "log of sigmoid": lambda a, b, own: (a.sigmoid() + 1e-12).log(),
    "log": lambda a, b, own: a.abs().log(),
    "log1p": lambda a, b, own: a.abs().log1p(),
    "sqrt": lambda a, b, own: a.abs().sqrt(),
    "decay": lambda a, b, own: (-a.abs()).exp(),
    "clamp": lambda a, b, own: a.clamp(-5, 1e6),
    "prelu": lambda a, b, own: F.prelu(a, own.slopes),
    "sum": lambda a, b, own: wide((a + own.offset).sum(1)),
    "mean": lambda a, b, own: wide(a.mean(1)),
    "amax": lambda a, b, own: wide(a.amax(1)),
    "min": lambda a, b, own: wide(a.min(1).values),
    "std": lambda a, b, own: wide(a.std(1)),
    "cumsum": lambda a, b, own: a.cumsum(1),
    "pool": lambda a, b, own: (a.view(-1, 3, 4) * b[:, :3].unsqueeze(2)).sum(1).repeat(1, 3),
    "dots": lambda a, b, own: (a.view(-1, 4, 3) @ b.view(-1, 3, 4)).flatten(1)[:, :WIDTH],
    "attention": lambda a, b, own: attend(a, b),
    **{
        function.__name__: lambda a, b, own, function=function: function(a)
        for function in (
            *(torch.relu, torch.sigmoid, torch.tanh, torch.sin, torch.cos, torch.square, torch.erf),
            *(F.gelu, F.silu, F.elu, F.selu, F.softplus, F.leaky_relu, F.hardswish),
        )
    },
}
STEPS = {
    "above": lambda a, b, own: (a > 3).float(),
    "where": lambda a, b, own: torch.where(a >= b, a, own.factor * b),
    "mask": lambda a, b, own: a.masked_fill(b == 0, -1e9),
    "floor": lambda a, b, own: (a / 7).floor(),
    "round": lambda a, b, own: a.round(),
    "bucket": lambda a, b, own: own.table((a.abs().clamp(1, 1e14).nan_to_num(1).log() / math.log(2)).long()).mean(2),
    "argmax": lambda a, b, own: wide(a.max(1).indices.float()),
}
FROM_TIMES = [
    lambda times: times.float(),
    lambda times: (times[:, :1] - times).clamp(min=0).float(),
    lambda times: (times // 86400).float(),
    lambda times: (times % 1000).float(),
    lambda times: (times.abs() > 2**31).float(),
    lambda times: torch.minimum(times, times.flip(1)).float(),
]


class Weights(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layer, self.triple = nn.Linear(WIDTH, WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.norm, self.table = nn.BatchNorm1d(WIDTH), nn.Embedding(IDS, 3)
        self.slopes = nn.Parameter(torch.randn(WIDTH))
        self.norm.running_mean.normal_()
        self.factor = rng.choice([0.1, 3.0, -1.0, 1e-3, 1e-9, -1e9])
        self.offset = rng.choice([1.0, 20.0, 1e-6, float(NOW), -float(NOW)])
        if rng.random() < 0.3:  # as training on raw numbers leaves them
            self.triple.weight.data[:, : 2 * WIDTH] *= 1e-9


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.operators = SMOOTH | (STEPS if seed % 2 else {})
        self.names = rng.choices(list(self.operators), k=rng.randint(2, 7))
        self.names += rng.choices(list(STEPS), k=seed % 2)
        self.sources = [(rng.choice([at + 3, rng.randrange(at + 4)]), rng.randrange(at + 4)) for at in range(8)]
        self.weights = nn.ModuleList(Weights(rng) for _ in self.names)
        self.table, self.head, self.from_times = nn.Embedding(IDS, WIDTH), nn.Linear(WIDTH, 2), rng.choice(FROM_TIMES)
        self.eval()

    def forward(self, x, y, times, item):
        values, unread = [self.table(item), self.from_times(times), y, x], {}
        for name, (a, b), own in zip(self.names, self.sources, self.weights, strict=False):
            values.append(self.operators[name](values[a], values[b], own))
            unread = {at: each for at, each in unread.items() if at != a} | {len(values) - 1: name}
        results = {f"{at} {name}": values[at] for at, name in unread.items()}
        return {name: self.head(each) if len(name) % 2 else each for name, each in results.items()}


def inputs(seed, rows):
    rng = random.Random(seed)
    floats = [
        lambda: [rng.gauss(0, 1) for _ in range(WIDTH)],
        lambda: [rng.gauss(0, 30) for _ in range(WIDTH)],
        lambda: [rng.gauss(0, 1e-4) for _ in range(WIDTH)],
        lambda: [rng.randrange(6) for _ in range(WIDTH)],
        lambda: [rng.choice([3, 0.1, 0, NOW, rng.random()])] * WIDTH,
        lambda: [NOW - 128 * rng.randrange(100) for _ in range(WIDTH)],
        lambda: [2 ** rng.randrange(40) for _ in range(WIDTH)],
        lambda: [rng.choice([-1e9, -999, 1, 0.5]) for _ in range(WIDTH)],
    ]
    times = [
        lambda: NOW - rng.randrange(10**7),
        lambda: 1000 * NOW - rng.randrange(10**10),
        lambda: rng.choice([-(2**63), 0, -1, NOW]),
        lambda: rng.randrange(2**32),
        lambda: rng.randrange(-(2**63), 2**63),
        lambda: rng.randrange(6),
    ]
    kinds = [rng.choice(floats) for _ in range(rows)]
    return {
        "x": torch.tensor([kind() for kind in kinds], dtype=torch.float32),
        "y": torch.tensor([rng.choice([kind, *floats[:1]])() for kind in kinds], dtype=torch.float32),
        "times": torch.tensor([[kind() for _ in range(WIDTH)] for kind in rng.choices(times, k=rows)]),
        "item": torch.tensor([rng.randrange(IDS) for _ in range(rows)]),
    }
