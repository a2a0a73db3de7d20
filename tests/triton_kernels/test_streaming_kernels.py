"""The shallow and ping-pong kernels, which the tests reach by imposing them as the tuned winner.

They run as compiled, because the interpreter cannot run Gluon.
"""

import random

import pytest
import torch

from fusedact.policy.cache import Name, imposing
from fusedact.policy.device import describe
from tests.support.harness import CUDA, random_epilogue

pytest.importorskip("triton")

PINGPONG = pytest.param("pingpong", marks=pytest.mark.slow)
both = pytest.mark.parametrize("kernel", ["shallow", PINGPONG], indirect=True)
pingpong_only = pytest.mark.parametrize("kernel", [PINGPONG], indirect=True)


@pytest.fixture
def kernel(request, compiled):
    """The name of the imposed kernel's launches."""
    gpu = describe(torch.empty(0, device=compiled.device).device)
    if not gpu.has_tma or (request.param == "pingpong" and gpu.capability != 90):
        pytest.skip("this kernel is not for this GPU")
    with imposing(Name("triton", request.param)):
        yield f"matmul_{request.param}"


def matmuls(world):
    return [name for name in world.launches if name.startswith("matmul")]


def layer(M, N, K, dtype=torch.bfloat16, **rest):
    tensors = {"input": torch.randn(M, K), "weight": torch.randn(N, K) / K**0.5, "bias": torch.randn(N)}
    return {name: tensor.to(dtype) for name, tensor in tensors.items()} | rest


@both
@pytest.mark.parametrize(
    "seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(12)]
)
def test_random_problems_with_ragged_edges(compiled, kernel, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16])
    M, N = rng.choice([9, 130, 700, 1160]), rng.choice([16, 136, 264])
    K = rng.choice([8, 72, 192, 256 if kernel == "matmul_shallow" else 456])
    a, b = torch.randn(M, K), torch.randn(K, N) if rng.random() < 0.5 else torch.randn(N, K).T
    arguments = {"input": a.to(dtype), "other": (b / K**0.5).to(dtype)} | random_epilogue(rng, (N,), dtype)
    arguments |= {"residual": torch.randn(M, N).to(dtype) if rng.random() < 0.5 else None}
    compiled.check("matmul", arguments, frozen=["scale", "output_scale"] if rng.random() < 0.7 else arguments)
    assert matmuls(compiled) == [kernel]


@both
def test_a_1x1_convolution_with_a_skip_connection(compiled, kernel):
    x, skip = (torch.randn(3, 11, 13, channels).permute(0, 3, 1, 2).bfloat16() for channels in (24, 144))
    weight, bias = (torch.randn(144, 24, 1, 1) / 5).bfloat16(), torch.randn(144).bfloat16()
    compiled.check("conv2d", {"input": x, "weight": weight, "bias": bias, "residual": skip, "activation": "silu"})
    assert matmuls(compiled) == [kernel]


@pingpong_only
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("rows", "width", "hidden"), [(700, 72, 136), (130, 392, 200)])
def test_a_gated_block(compiled, kernel, training, rows, width, hidden):
    gate, up, down = layer(rows, hidden, width), layer(1, hidden, width), layer(1, width, hidden)
    arguments = {"input": gate["input"], "gate_weight": gate["weight"], "up_weight": up["weight"]}
    arguments |= {"down_weight": down["weight"], "gate_bias": gate["bias"], "up_bias": up["bias"], "activation": "silu"}
    compiled.check("gated_mlp", arguments, frozen=[] if training else arguments)
    assert matmuls(compiled)[0] == kernel


@pytest.mark.parametrize(("K", "residual", "name"), [(64, True, "shallow"), (64, False, "tma"), (192, True, "tma")])
def test_the_rules_take_the_shallow_kernel_for_a_widening_layer_with_a_residual(triton, K, residual, name):
    if CUDA:
        pytest.skip("the sizes are for the interpreter's four SMs")
    arguments = layer(1030, 256, K, residual=torch.randn(1030, 256).bfloat16() if residual else None)
    triton.check("linear", arguments | {"activation": "silu"}, frozen=arguments)
    assert matmuls(triton) == [f"matmul_{name}"]


@both
@pytest.mark.parametrize(
    "change",
    [
        lambda: {"residual": torch.randn(264, 136)},
        lambda: {"residual": torch.randn(136, 264).bfloat16().T},
        lambda: {"residual": torch.randn(264, 136).bfloat16(), "bias": torch.randn(264, 136).bfloat16()},
        lambda: {"scale": torch.randn(136)},
        lambda: {"input": torch.randn(64, 264).bfloat16().T},
    ],
    ids=["float32 residual", "transposed residual", "two full operands", "three outputs", "transposed input"],
)
def test_what_they_cannot_run_goes_to_the_tma_kernel(compiled, kernel, change):
    compiled.check("linear", layer(264, 136, 64, activation="gelu") | change())
    assert matmuls(compiled) == ["matmul_tma"]
