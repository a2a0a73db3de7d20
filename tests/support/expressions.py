"""Activations written in PyTorch, as users write them, and seeded random ones."""

import operator
import random

import torch
import torch.nn.functional as F
from torch import nn


class Snake(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(shape) + 0.5)

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


class Xielu(nn.Module):
    def __init__(self):
        super().__init__()
        self.positive, self.negative = nn.Parameter(torch.tensor([0.2])), nn.Parameter(torch.tensor([-1.0]))
        self.register_buffer("beta", torch.tensor(0.5))
        self.register_buffer("eps", torch.tensor(-1e-6))

    def forward(self, x):
        positive, negative = F.softplus(self.positive), self.beta + F.softplus(self.negative)
        below = (torch.expm1(torch.min(x, self.eps)) - x) * negative + self.beta * x
        return torch.where(x > 0, positive * x * x + self.beta * x, below)


_UNARY = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.atan, torch.erf, torch.neg, torch.abs, torch.relu]
_UNARY += [F.gelu, F.silu, F.mish, F.elu, F.softplus, F.softsign, F.logsigmoid, F.hardswish, torch.asinh]
_UNARY += [
    lambda a: a.tanh().exp(),
    lambda a: a.sin() ** 3,
    lambda a: (a * a + 1).log(),
    lambda a: (a**2 + 0.5).rsqrt(),
    lambda a: 1.5 ** a.cos(),
    lambda a: F.leaky_relu(a, 0.3),
    lambda a: a.clamp(-0.7, 1.3),
    lambda a: 0.3 - a,
]
_BINARY = [operator.add, operator.sub, operator.mul, torch.maximum, torch.minimum]
_BINARY += [
    lambda a, b: a / (b * b + 1),
    lambda a, b: (a.abs() + 0.5) ** b.tanh(),
    lambda a, b: torch.where(a > 0.3, a, b),
    lambda a, b: torch.where((a <= -0.2) | (a > 0.9), b * a, a),
]


def random_expression(seed, shape):
    """A function of `z` and of up to three tensors, and the shapes of those, which broadcast to `shape`."""
    rng = random.Random(seed)
    ranks = [rng.randint(0, len(shape)) for _ in range(rng.randint(0, 3))]
    shapes = [[rng.choice([1, size]) for size in shape[len(shape) - rank :]] for rank in ranks]
    steps = [(rng.choice(_BINARY), index, rng.random() < 0.5) for index in range(len(shapes))]
    steps += [(rng.choice(_BINARY), None, False) for _ in range(rng.randint(0, 2))]
    steps += [(rng.choice(_UNARY), "unary", False) for _ in range(rng.randint(1, 3))]
    rng.shuffle(steps)
    picks = [rng.random() for _ in steps]

    def function(z, *tensors):
        values = [z]
        for (step, operand, swapped), pick in zip(steps, picks):
            if operand == "unary":
                values = [*values, step(values[-1])]
                continue
            other = values[int(pick * len(values))] * 0.8 if operand is None else tensors[operand]
            swapped = swapped and step in _BINARY[:7]  # a condition must depend on z
            values = [*values, step(other, values[-1]) if swapped else step(values[-1], other)]
        return values[-1]

    return function, shapes
