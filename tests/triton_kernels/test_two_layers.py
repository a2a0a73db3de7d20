"""A narrow block's two layers in one kernel."""

import random

import pytest
import torch

from fusedact.policy.cache import Name, imposing
from fusedact.triton_kernels.common.tiling import pieces
from tests.support.harness import strided


def block(op, rows, inner, hidden, outer, dtype=torch.bfloat16):
    def layer(weight, bias, fan_out, fan_in):
        return {weight: torch.randn(fan_out, fan_in) / fan_in**0.5, bias: torch.randn(fan_out)}

    if op == "mlp":
        layers = layer("weight1", "bias1", hidden, inner) | layer("weight2", "bias2", outer, hidden)
    else:
        layers = layer("gate_weight", "gate_bias", hidden, inner) | layer("up_weight", "up_bias", hidden, inner)
        layers |= layer("down_weight", "down_bias", outer, hidden)
    return {name: tensor.to(dtype) for name, tensor in (layers | {"input": torch.randn(*rows, inner)}).items()}


@pytest.mark.parametrize("op", ["mlp", "gated_mlp"])
@pytest.mark.parametrize("seed", range(12))
def test_random_blocks_with_ragged_edges(triton, op, seed):
    rng = random.Random(seed)
    dtype, rows = rng.choice([torch.float16, torch.bfloat16]), rng.choice([(5,), (130,), (3, 100)])
    inner, outer = (rng.choice([8, 24, 64, 72, 96, 128, 192]) for _ in range(2))
    hidden = rng.choice([8, 64, 136])
    arguments = block(op, rows, inner, hidden, outer, dtype)
    for name in [name for name in arguments if "bias" in name]:
        width = len(arguments[name])
        shape = rng.choice([None, (), (width,), (width,), (*rows, 1), (*rows, width)])
        arguments[name] = None if shape is None else strided(rng, shape, rng.choice([dtype, torch.float32]))
    if rng.random() < 0.6:
        arguments["residual"] = strided(rng, (*rows, outer), rng.choice([dtype, torch.float32]))
    arguments["activation"] = rng.choice(["gelu", "relu", "silu", "tanh"])
    with imposing(Name("triton", "two_layers")):
        triton.check(op, arguments, frozen=arguments, kernels=["two_layers_kernel"])


def test_an_activation_that_is_infinite_past_the_last_hidden_channel(triton):
    arguments = block("mlp", (64,), 16, 24, 16, torch.float16) | {"activation": "reciprocal"}
    arguments["bias1"] += 12
    with imposing(Name("triton", "two_layers")):
        triton.check("mlp", arguments, frozen=arguments, kernels=["two_layers_kernel"])


@pytest.mark.parametrize(
    ("sizes", "trained", "one_kernel"),
    [
        ((96, 384, 96), [], True),
        ((96, 384, 96), ["bias2"], True),
        ((96, 384, 96), ["weight2"], False),
        ((192, 64, 96), [], False),
        ((96, 64, 256), [], False),
    ],
)
def test_the_rules_take_it_for_narrow_blocks_that_keep_no_hidden_tensor(triton, sizes, trained, one_kernel):
    arguments = block("mlp", (600,), *sizes) | {"activation": "gelu"}
    triton.check("mlp", arguments, frozen=arguments.keys() - trained)
    assert (triton.launches[0] == "two_layers_kernel") == one_kernel


def test_pieces_cover_every_width_with_powers_of_two():
    assert [pieces(width) for width in (8, 64, 96, 104)] == [((0, 16),), ((0, 64),), ((0, 64), (64, 96)), ((0, 128),)]
    for width in range(1, 193):
        starts, ends = zip(*pieces(width))
        assert starts == (0, *ends[:-1]) and ends[-1] >= width > starts[-1]
        assert all(end - start in (16, 32, 64, 128) for start, end in pieces(width))
