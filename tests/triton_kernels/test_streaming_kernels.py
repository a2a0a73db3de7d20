"""The shallow and ping-pong kernels, which the tests reach by imposing them as the tuned winner."""

import importlib.util
import random
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import fusedact
from fusedact.policy.cache import Winner, imposing
from fusedact.policy.device import describe, stand_in
from tests.support.harness import CUDA, random_epilogue

pytest.importorskip("triton")

both = pytest.mark.parametrize("kernel", ["shallow", "pingpong"], indirect=True)
pingpong_only = pytest.mark.parametrize("kernel", ["pingpong"], indirect=True)


@pytest.fixture
def kernel(request, triton):
    """The name of the imposed kernel's launches."""
    gpu = describe(torch.empty(0, device=triton.device).device)
    if not gpu.has_tma or (request.param == "pingpong" and gpu.capability != 90):
        pytest.skip("this kernel is not for this GPU")
    with imposing(Winner("triton", request.param)):
        yield f"matmul_{request.param}"


def matmuls(world):
    return [name for name in world.launches if name.startswith("matmul")]


def layer(M, N, K, dtype=torch.bfloat16, **rest):
    tensors = {"input": torch.randn(M, K), "weight": torch.randn(N, K) / K**0.5, "bias": torch.randn(N)}
    return {name: tensor.to(dtype) for name, tensor in tensors.items()} | rest


@both
@pytest.mark.parametrize("seed", range(12))
def test_random_problems_with_ragged_edges(triton, kernel, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)  # of the schedule too
    dtype = rng.choice([torch.float16, torch.bfloat16])
    M, N = rng.choice([9, 130, 700, 1160]), rng.choice([16, 136, 264])
    K = rng.choice([8, 72, 192, 256 if kernel == "matmul_shallow" else 456])
    a, b = torch.randn(M, K), torch.randn(K, N) if rng.random() < 0.5 else torch.randn(N, K).T
    arguments = {"input": a.to(dtype), "other": (b / K**0.5).to(dtype)} | random_epilogue(rng, (N,), dtype)
    arguments |= {"residual": torch.randn(M, N).to(dtype) if rng.random() < 0.5 else None}
    triton.check("matmul", arguments, frozen=["scale", "output_scale"] if rng.random() < 0.7 else arguments)
    assert matmuls(triton) == [kernel]


@both
def test_a_1x1_convolution_with_a_skip_connection(triton, kernel):
    x, skip = (torch.randn(3, 11, 13, channels).permute(0, 3, 1, 2).bfloat16() for channels in (24, 144))
    weight, bias = (torch.randn(144, 24, 1, 1) / 5).bfloat16(), torch.randn(144).bfloat16()
    triton.check("conv2d", {"input": x, "weight": weight, "bias": bias, "residual": skip, "activation": "silu"})
    assert matmuls(triton) == [kernel]


@pingpong_only
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("rows", "width", "hidden"), [(700, 72, 136), (130, 392, 200)])
def test_a_gated_block(triton, kernel, training, rows, width, hidden):
    gate, up, down = layer(rows, hidden, width), layer(1, hidden, width), layer(1, width, hidden)
    arguments = {"input": gate["input"], "gate_weight": gate["weight"], "up_weight": up["weight"]}
    arguments |= {"down_weight": down["weight"], "gate_bias": gate["bias"], "up_bias": up["bias"], "activation": "silu"}
    triton.check("gated_mlp", arguments, frozen=[] if training else arguments)
    assert matmuls(triton)[0] == kernel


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
def test_what_they_cannot_run_goes_to_the_tma_kernel(triton, kernel, change):
    triton.check("linear", layer(264, 136, 64, activation="gelu") | change())
    assert matmuls(triton) == ["matmul_tma"]


# Each is a list of edits to the kernel's source.
BUGS = {
    "no turns": [("    mbarrier.wait(shared.turns.index(ME), (number // 2 & 1) ^ (1 - ME))\n", "")],
    "both consumers start": [("^ (1 - ME))", "^ 1)")],
    "the producer's parity": [("(count // SLOTS & 1) ^ 1", "count // SLOTS & 1")],
    "the consumer's parity": [("ring.full.index(slot), count // SLOTS & 1", "ring.full.index(slot), 0")],
    "a slot freed under its MMA": [("warpgroup_mma_wait(1,", "warpgroup_mma_wait(2,")],
    "the last slot not freed": [("    mbarrier.arrive(shared.steps.empty.index(previous))\n", "")],
    "the accumulator read early": [("    acc = warpgroup_mma_wait(0, deps=(acc,))\n", "")],
    "a staging buffer reused early": [("target.buffers.shape[0] - 1", "target.buffers.shape[0]")],
    "no fence before a store": [("    buffer.store(value)\n    fence_async_shared()\n", "    buffer.store(value)\n")],
    "no wait for the last store": [("    tma.store_wait(0)\n", "")],
    "a wrong byte count": [(" + PRODUCTS * b_desc.block_type.nbytes", "")],
    "the operand not awaited": [
        ("held = _receive(shared.tiles, number)", "held = number % shared.tiles.full.shape[0]")
    ],
    "the operand freed early": [
        ("mbarrier.arrive(shared.tiles.empty.index(held))", "pass"),
        (
            "= _receive(shared.tiles, number)",
            "= _receive(shared.tiles, number); shared.tiles.empty.index(held).arrive()",
        ),
    ],
}


def plant(bug, folder, monkeypatch):
    from fusedact.triton_kernels.matmul import pingpong

    source = Path(pingpong.__file__).read_text()
    for old, new in BUGS.get(bug, ()):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "planted.py").write_text(source)
    spec = importlib.util.spec_from_file_location("planted", folder / "planted.py")
    planted = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(planted)
    monkeypatch.setattr(pingpong, "matmul_pingpong", planted.matmul_pingpong)


def run_schedules(count):
    """One program takes all five tiles, so that every ring wraps around."""
    for seed in range(count):
        torch.manual_seed(seed)
        arguments = layer(5 * 128, 128, (192, 320, 64)[seed % 3], residual=torch.randn(5 * 128, 128).bfloat16())
        x, weight, bias, residual = (tensor.double() for tensor in arguments.values())
        with fusedact.record() as calls:
            y = fusedact.linear(**arguments)
        torch.testing.assert_close(y.double(), x @ weight.T + bias + residual, rtol=2**-8, atol=1e-4)
        assert "ping-pong" in calls[0].reason


@pytest.mark.skipif(CUDA, reason="a planted bug would hang a real GPU")
@pingpong_only
@pytest.mark.parametrize("bug", [None, *BUGS])
def test_the_simulator_catches_each_planted_bug(kernel, bug, tmp_path, monkeypatch):
    plant(bug, tmp_path, monkeypatch)
    caught = pytest.raises((RuntimeError, AssertionError), match=r"Fault: |Tensor-likes are not close")
    with stand_in("cpu", describe(torch.device("cpu"))._replace(multiprocessors=1)), caught if bug else nullcontext():
        run_schedules(16 if bug else 6)
