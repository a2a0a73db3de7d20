"""`rms_norm` on every route."""

import random

import pytest
import torch
import torch.nn.functional as F

import fusedact
from fusedact.dispatch import dispatch
from fusedact.ops.rms_norm import RMSNorm
from tests.support import harness
from tests.support.fake_cuda import fake_cuda_autocast
from tests.support.harness import DTYPES, saved_tensors

KERNELS = ["rms_norm_kernel", "rms_norm_backward_kernel"]


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_kernel_each_way_in_any_dtypes(world, dtype, weight_dtype):
    given = {"input": torch.randn(3, 7, 40).to(dtype), "weight": torch.randn(40).to(weight_dtype)}
    world.check("rms_norm", given | {"normalized_shape": (40,)}, kernels=KERNELS)


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts_and_epilogues(fused, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 6]) for _ in range(rng.randint(0, 3))] + [rng.choice([5, 24])]
    row, dtype = shape[-rng.randint(1, 2) :], rng.choice(DTYPES)
    given = harness.random_epilogue(rng, shape, dtype) | {"input": harness.strided(rng, shape, dtype)}
    given.pop("scale", None)
    given |= {"weight": harness.strided(rng, row, dtype)} if rng.random() < 0.7 else {}
    frozen = [name for name in given if rng.random() < 0.25]
    got, _ = fused.check("rms_norm", given | {"normalized_shape": row, "eps": 1e-3}, frozen=frozen)
    assert got.squeeze().stride() == F.rms_norm(given["input"], row).squeeze().stride()


def test_programs_walk_several_ragged_tiles(triton, monkeypatch):
    monkeypatch.setattr("fusedact.triton_kernels.norm.rms.WIDE_SUMMING_PROGRAMS", 2)
    given = {"input": torch.randn(19, 300), "weight": torch.randn(300), "bias": torch.randn(300)}
    triton.check("rms_norm", given | {"normalized_shape": (300,), "activation": "gelu"}, kernels=KERNELS)


def test_rows_wider_than_a_tile_run_without_a_kernel(triton):
    x = triton.randn(2, 8193)
    torch.testing.assert_close(fusedact.rms_norm(x, (8193,)), F.rms_norm(x, (8193,)))
    assert not triton.launches


def test_one_is_added_to_the_weight_in_float32(world):
    """In bfloat16, 1 + 2**-10 is 1."""
    x = world.tensor([[1, -1]], torch.bfloat16, grad=True)
    weight = world.tensor([2**-10, 1], torch.bfloat16, grad=True)
    op = RMSNorm(adds_one=True, dtype=torch.float32)
    with world.on_route():
        y = dispatch(op, None, op.arrange(input=x, weight=weight), (0.0,))
    y.backward(world.tensor([[0, 1]]))
    torch.testing.assert_close(y, world.tensor([[1 + 2**-10, -2]]))
    assert (x.grad.tolist(), weight.grad.tolist()) == ([[1, 1]], [0, -1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_default_eps_and_large_values(world, dtype):
    x = world.tensor([[1e-4, -1e-4], [6e4, 6e4], [0, 0]], dtype)
    torch.testing.assert_close(fusedact.rms_norm(x, (2,)), F.rms_norm(x, (2,)))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty(world, shape):
    x, weight = world.randn(*shape, grad=True), world.randn(shape[1], grad=True)
    fusedact.rms_norm(x, shape[1:], weight).sum().backward()
    assert x.grad.shape == shape and weight.grad.tolist() == [0] * shape[1]


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_backward_keeps_only_the_input(fused, activation):
    x, weight = fused.randn(6, 8, dtype=torch.bfloat16, grad=True), fused.randn(8, grad=True)
    saved, _ = saved_tensors(lambda: fusedact.rms_norm(x, (8,), weight, activation=activation))
    (kept,) = [tensor for tensor in saved if tensor.shape == x.shape]
    assert kept.dtype == x.dtype and torch.equal(kept, x)


@pytest.mark.parametrize("frozen", [(), ("input",)])
def test_what_pytorch_does_not_keep_may_be_overwritten(fused, frozen):
    given = {"input": fused.randn(6, 8), "weight": fused.randn(8), "bias": fused.randn(8)}

    def overwriting(input, weight, bias):
        input, bias = input.clone(), bias.clone()
        y = fusedact.rms_norm(input, (8,), weight, bias=bias, activation="gelu")
        for tensor in (bias, input) if frozen else (bias,):
            tensor.zero_()
        return y

    def plain(**given):
        return harness.rms_norm(normalized_shape=(8,), activation="gelu", **given)

    got, expected = (
        harness.evaluate(f, given, harness.exact_noise, frozen, fused.device) for f in (overwriting, plain)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("names", [("input", "weight"), ("input", "bias", "residual"), ("weight", "bias")], ids=str)
def test_double_backward(fused, names):
    shapes = {"input": (3, 8), "weight": (8,), "bias": (8,), "residual": (3, 8)}
    given = {name: fused.randn(*shapes[name], grad=name in names) for name in {"input", *names}}
    leaves = [given[name] for name in names]

    def second(function):
        y = function(normalized_shape=(8,), activation="silu", **given)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    with fused.on_route():
        torch.testing.assert_close(second(fusedact.rms_norm), second(harness.rms_norm), rtol=1e-4, atol=1e-4)


def test_compile(fused):
    x, weight = fused.randn(5, 8, dtype=torch.bfloat16, grad=True), fused.randn(8, grad=True)

    def function(x):
        return fusedact.rms_norm(x, x.shape[-1:], weight, activation="silu")

    def step(function):
        y = function(x)
        return y, *torch.autograd.grad(y.sum(), (x, weight))

    with fused.on_route():
        got = step(torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True))
    torch.testing.assert_close(got, step(function))


@pytest.mark.parametrize("route", ["library", "unfused"])
def test_cuda_autocast_gives_pytorchs_dtype(route):
    with fake_cuda_autocast(), fusedact.options(route=route):
        x = torch.empty(4, 8, dtype=torch.bfloat16)
        assert (
            fusedact.rms_norm(x, (8,), torch.empty(8)).dtype == F.rms_norm(x, (8,), torch.empty(8, dtype=x.dtype)).dtype
        )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"normalized_shape": (3,)}, ValueError, r"normalized_shape \(3,\) must be the last sizes of input \(2, 4\)"),
        ({"normalized_shape": ()}, ValueError, "normalized_shape"),
        ({"normalized_shape": (1, 2, 4)}, ValueError, "normalized_shape"),
        ({"normalized_shape": 4}, TypeError, "tuple of sizes"),
        ({"weight": torch.ones(1)}, ValueError, r"weight of shape \(1,\) must have the shape \(4,\)"),
        ({"weight": torch.ones(4, dtype=torch.int64)}, TypeError, "weight is torch.int64"),
        ({"weight": 2.0}, TypeError, "weight must be a tensor"),
        ({"residual": torch.ones(3, 4)}, ValueError, "residual of shape"),
        ({"eps": "small"}, TypeError, "eps must be a number"),
        ({"input": None}, TypeError, "input must be a tensor"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        fusedact.rms_norm(**{"input": torch.ones(2, 4), "normalized_shape": (4,)} | changes)
