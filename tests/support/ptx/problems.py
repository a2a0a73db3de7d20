"""Random calls of every op. A seed gives REPEATS of them, which differ only in values and sizes.

The seeds take the families in turn. One round of them has any sizes, the next has round sizes, and the third has round
sizes and cropped operands. Compiling is most of the cost, so the sizes differ in ways that mostly reuse the kernels.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedact.triton_kernels.common.tiling import RULES, TILES, Choice
from tests.support.harness import random_epilogue, strided

Arguments = dict[str, Any]
SMOOTH = ["gelu", "gelu", "gelu_tanh", "gelu_tanh", "silu", "silu", "quick_gelu", "mish", "tanh", "sigmoid", "softplus"]
REPEATS = 12
HALVES = [torch.bfloat16, torch.float16]


class Random(random.Random):
    """With `rounds`, most sizes are multiples of 16. Triton specialises on those, and then widens its loads."""

    def __new__(cls, *_: int) -> "Random":  # Python 3.10's takes only a seed
        return super().__new__(cls)

    def __init__(self, seed: int, repeat: int) -> None:
        super().__init__(seed)
        lap = seed // len(FAMILIES) % 3
        self.rounds, self.crops = lap >= 1, lap == 2
        self.more_rows, self.more_samples, self.more_pixels = 16 * repeat, repeat % 4, 16 * (repeat // 4)

    def size(self, size: int) -> int:
        return -(-size // 16) * 16 if self.rounds and self.random() < 0.85 else size


@dataclass
class Problem:
    op: str
    arguments: Arguments
    choice: Choice = RULES
    training: bool = True
    frozen: Sequence[str] = ()
    wide_indices: bool = False  # as if the tensors had over 2**31 elements
    gradient: str = "like the output"
    multiprocessors: int = 4


def _noise(shape: Sequence[int], dtype: torch.dtype, spread: float = 1.0) -> Tensor:
    return (torch.randn(shape) * spread).to(dtype)


def _matrix(rng: Random, shape: Sequence[int], dtype: torch.dtype, spread: float = 1.0, aligned: bool = True) -> Tensor:
    kind = rng.choice(["dense"] * 5 + ["transposed", "padded"] if aligned else ["any", "any", "dense", "expanded"])
    if kind == "transposed":
        return _noise([*shape[:-2], shape[-1], shape[-2]], dtype, spread).mT
    if kind == "padded":
        return _noise([*shape[:-1], shape[-1] + 8], dtype, spread)[..., 8:]
    if kind == "expanded":
        return _noise([rng.choice([1, size]) for size in shape], dtype, spread).expand(shape)
    return strided(rng, shape, dtype, spread) if kind == "any" else _noise(shape, dtype, spread)


def _formatted(rng: Random, tensor: Tensor, channels_last: bool) -> Tensor:
    if rng.random() < 0.12:
        return strided(rng, tensor.shape, tensor.dtype, tensor.float().square().mean().sqrt().item())
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


def _epilogue(rng: Random, shape: Sequence[int], dtype: torch.dtype, channel: int = -1, last: bool = True) -> Arguments:
    """Half are those of ordinary models, and half have any operands in any layouts."""
    if rng.random() < 0.5:
        arguments = random_epilogue(rng, shape, dtype, 0 if channel == -1 else 2)
        if arguments["activation"] != "prelu" and rng.random() < 0.5:
            arguments["activation"] = rng.choice(SMOOTH)
        return arguments
    arguments = {"activation": rng.choice([*SMOOTH, "relu", "relu", None])}
    for name, chance in ("bias", 0.8), ("output_scale", 0.15):
        if rng.random() < chance:
            arguments[name] = _noise([shape[channel]], dtype)
    if rng.random() < 0.5:
        residual = _noise(shape, dtype) if channel == -1 else _formatted(rng, _noise(shape, dtype), last)
        arguments[rng.choice(["residual", "output_residual"])] = residual
    return arguments


def _tile(rng: Random, *kernels: str | None) -> Choice:
    kernel = rng.choice(kernels)
    return Choice(kernel, rng.choice([None, *TILES]) if kernel in ("tma", "pointer") else None)


def aligned_linear(rng: Random, dtype: torch.dtype, kernel: str) -> Problem:
    M, N, K = (
        rng.choice([129, 264, 400, 777, 1160]),
        8 * rng.randint(4, 50),
        8 * rng.randint(1, 32 if kernel == "shallow" else 60),
    )
    M, N, K = map(rng.size, (M + rng.more_rows, N, K))
    dtype = dtype if dtype in HALVES else rng.choice(HALVES)
    arguments = {"input": _matrix(rng, (M, K), dtype), "weight": _matrix(rng, (N, K), dtype, K**-0.5)}
    return Problem("linear", arguments | _epilogue(rng, (M, N), dtype), _tile(rng, kernel))


def matmul(rng: Random, dtype: torch.dtype) -> Problem:
    aligned = rng.random() < 0.5
    M, N, K = (8 * rng.randint(1, 30) if aligned else rng.choice([1, 2, 7, 16, 33, 48, 70, 130, 257]) for _ in range(3))
    M, N, K = map(rng.size, (M + rng.more_rows, N, rng.choice([K, K, K, 1032])))
    batch = rng.choice([(), (), (3,), (2, 2)])
    a, b = ([rng.choice([1, size, size]) for size in batch] for _ in range(2))
    arguments = {
        "input": _matrix(rng, (*a, M, K), dtype, 1.0, aligned),
        "other": _matrix(rng, (*b, K, N), dtype, K**-0.5, aligned),
    }
    epilogue = _epilogue(rng, (*torch.broadcast_shapes(a, b), M, N), dtype)
    return Problem("matmul", arguments | epilogue, _tile(rng, None, "pointer", "tma"))


def block(rng: Random, dtype: torch.dtype, two_layers: bool = False) -> Problem:
    aligned, gated = rng.random() < 0.75, rng.random() < 0.5
    dtype = rng.choice(HALVES) if two_layers else dtype
    rows = rng.choice([1, 40, 264, 300, 650])
    inner, hidden, outer = (8 * rng.randint(1, top) - (0 if aligned else rng.randint(0, 7)) for top in (24, 40, 24))
    rows, inner, hidden, outer = map(rng.size, (rows + rng.more_rows, inner, hidden, outer))
    firsts = [("gate_weight", "gate_bias"), ("up_weight", "up_bias")] if gated else [("weight1", "bias1")]
    layers = [(*names, hidden, inner) for names in firsts]
    layers.append((*(("down_weight", "down_bias") if gated else ("weight2", "bias2")), outer, hidden))
    arguments: Arguments = {"input": _matrix(rng, (rows, inner), dtype, 1.0, aligned), "activation": rng.choice(SMOOTH)}
    for weight, bias, height, width in layers:
        arguments[weight] = _matrix(rng, (height, width), dtype, width**-0.5, aligned)
        arguments[bias] = strided(rng, [height], dtype) if rng.random() < 0.6 else None
    if rng.random() < 0.4:
        arguments["residual"] = _matrix(rng, (rows, outer), dtype, 1.0, aligned)
    if rng.random() < 0.3:
        arguments["output_scale"] = strided(rng, rng.choice([[outer], [rows, 1]]), dtype)
    choice = Choice("two_layers") if two_layers else _tile(rng, None, "tma", "pointer", "pingpong")
    return Problem("gated_mlp" if gated else "mlp", arguments, choice, training=not two_layers)


def convolution(rng: Random, dtype: torch.dtype, kind: str) -> Problem:
    axes, last = (
        (1, False) if kind == "sequence" else (rng.choice([1, 2, 2, 2]), kind == "sliding" or rng.random() < 0.5)
    )
    if kind == "dense":
        groups, inner, outer = rng.choice([1, 1, 2, 3]), rng.choice([3, 8, 16, 24, 64]), rng.choice([5, 8, 32, 72, 136])
    else:
        groups, inner, outer = rng.choice([3, 8, 20, 33, 64, 72]), 1, rng.choice([1, 2, 3]) if kind == "strips" else 1
    taps = [rng.choice([2, 3, 4, 7, 15] if kind == "sequence" else [1, 2, 3, 3, 3, 4]) for _ in range(axes)]
    stride = tuple(1 if kind == "sequence" else rng.choice([1, 1, 2]) for _ in taps)
    dilation = tuple(rng.choice([1, 1, 1, 1, 2]) for _ in taps)
    padding = tuple((rng.choice([0, tap // 2, tap - 1]), rng.choice([0, tap // 2, tap // 2])) for tap in taps)
    sizes = [(tap - 1) * step + rng.randint(1, 17 if axes == 2 else 300) for tap, step in zip(taps, dilation)]
    sizes = [-(-size // 8) * 8 for size in sizes] if rng.random() < 0.3 else sizes
    sizes[0] += rng.more_pixels
    if rng.rounds:  # the stride alone changes the size
        sizes = [rng.size(size) * step for size, step in zip(sizes, stride)]
        padding = tuple(((tap - 1) * step // 2, -((1 - tap) * step // 2)) for tap, step in zip(taps, dilation))
        groups, inner, outer = (
            (groups, rng.size(inner), rng.size(outer)) if kind == "dense" else (rng.size(groups), inner, outer)
        )
    batch = rng.randint(1, 3) + rng.more_samples
    result = [(n + sum(p) - (t - 1) * d - 1) // s + 1 for n, p, t, d, s in zip(sizes, padding, taps, dilation, stride)]
    arguments = {
        "input": _formatted(rng, _noise([batch, groups * inner, *sizes], dtype), last),
        "weight": _formatted(
            rng, _noise([groups * outer, inner, *taps], dtype, (inner * math.prod(taps)) ** -0.5), last
        ),
    }
    arguments |= {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    epilogue = _epilogue(rng, (batch, groups * outer, *result), dtype, 1, last)
    return Problem(f"conv{axes}d", arguments | epilogue, _tile(rng, None, "pointer"))


def norm(rng: Random, dtype: torch.dtype) -> Problem:
    groups, last = rng.choice([1, 3, 4, 16]), rng.random() < 0.5
    channels = groups * rng.choice([1, 2, 5, 8])
    shape = (rng.randint(2, 5), channels, *rng.choice([(50,), (7, 7), (12, 16), (3, 4, 5), (33, 31)]))
    shape = (shape[0] + rng.more_samples, *shape[1:-1], rng.size(shape[-1] + rng.more_pixels))
    arguments = {
        key: value for key, value in _epilogue(rng, shape, dtype, 1, last).items() if key not in ("scale", "bias")
    }
    arguments["input"], kept = _formatted(rng, _noise(shape, dtype) + 1, last), rng.choice([dtype, torch.float32])
    if rng.random() < 0.8:
        arguments |= {"weight": strided(rng, [channels], kept), "bias": strided(rng, [channels], kept)}
    if rng.random() < 0.5:
        return Problem("group_norm", arguments | {"num_groups": groups})
    arguments |= {"running_mean": strided(rng, [channels], kept), "running_var": _noise([channels], kept).abs() + 0.5}
    return Problem("batch_norm", arguments | {"training": rng.random() < 0.8}, frozen=("running_mean", "running_var"))


def pointwise(rng: Random, dtype: torch.dtype) -> Problem:
    shape = [rng.size(rng.choice([1, 3, 8, 16, 37, 48, 130])) for _ in range(rng.choice([2, 2, 3]))]
    shape[0] += rng.more_rows
    x = _matrix(rng, shape, dtype, 1.0, rng.random() < 0.3)
    if rng.random() < 0.5:
        return Problem(
            "gated_activation",
            {"gate": x, "up": _matrix(rng, shape, dtype, 1.0, False), "activation": rng.choice(SMOOTH)},
        )
    bias = strided(rng, [rng.choice([1, size]) for size in shape], rng.choice([dtype, torch.float32]))
    return Problem("bias_activation", {"input": x, "bias": bias, "activation": rng.choice(SMOOTH)})


FAMILIES: dict[str, Callable[[Random, torch.dtype], Problem]] = {
    "tma": lambda *a: aligned_linear(*a, "tma"),
    "shallow": lambda *a: aligned_linear(*a, "shallow"),
    "pingpong": lambda *a: aligned_linear(*a, "pingpong"),
    "matmul": matmul,
    "block": block,
    "two_layers": lambda *a: block(*a, two_layers=True),
    "dense": lambda *a: convolution(*a, "dense"),
    "sliding": lambda *a: convolution(*a, "sliding"),
    "sequence": lambda *a: convolution(*a, "sequence"),
    "strips": lambda *a: convolution(*a, "strips"),
    "norm": norm,
    "pointwise": pointwise,
}


def _cropped(rng: Random, tensor: Tensor) -> Tensor:
    """The same values in the corner of a larger tensor: the first element is aligned, and the later rows may not be."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    larger = torch.empty_permuted(
        [size + rng.choice([0, 0, 1, 2, 4]) for size in tensor.shape], order, dtype=tensor.dtype
    )
    return larger.fill_(math.nan)[tuple(map(slice, tensor.shape))].copy_(tensor)


def family_of(seed: int) -> str:
    return list(FAMILIES)[seed % len(FAMILIES)]


def problem_of(seed: int, repeat: int = 0) -> Problem:
    rng = Random(seed, repeat)
    torch.manual_seed(seed + repeat)
    problem = FAMILIES[family_of(seed)](rng, rng.choice([*HALVES, *HALVES, torch.float32]))
    problem.training &= rng.random() < 0.7
    problem.frozen = [*problem.frozen, *(name for name in problem.arguments if rng.random() < 0.15)]
    problem.wide_indices = rng.random() < 0.15
    problem.gradient = rng.choice(["like the output"] * 4 + ["any strides", "expanded"])
    problem.multiprocessors = rng.choice([2, 4, 4, 7, 32 if problem.op == "matmul" else 3])
    for name, value in problem.arguments.items() if rng.crops else []:
        if torch.is_tensor(value) and value.dim() > 1 and rng.random() < (0.8 if "residual" in name else 0.3):
            problem.arguments[name] = _cropped(rng, value)
    return problem
