import random

import pytest
import torch

import fusedact
from fusedact.policy.device import describe
from tests.support.harness import DTYPES, random_epilogue, reference, seeds, strided

BACKWARD = "pointwise_kernel"


def operands(M, N, K, dtype):
    x, weight, bias = torch.randn(M, K), torch.randn(N, K) / K**0.5, torch.randn(N)
    return {"input": x.to(dtype), "weight": weight.to(dtype), "bias": bias.to(dtype)}


def large_kernel(world):
    return "matmul_tma" if describe(torch.empty(0, device=world.device).device).has_tma else "matmul_pointer"


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_strides_and_broadcasts(world, seed):
    rng = random.Random(seed)
    dtype, op = rng.choice(DTYPES), rng.choice(["linear", "matmul", "matmul", "bias_activation"])
    M, N, K = (rng.choice([1, 2, 7, 16, 24, 33, 72]) for _ in range(3))
    batch = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
    a, b = ([size if rng.random() < 0.7 else 1 for size in batch[rng.randint(0, len(batch)) :]] for _ in range(2))
    x = strided(rng, [K] if rng.random() < 0.1 else [*a, M, K], dtype)
    if op == "bias_activation":
        factors = {"input": x}
    else:
        shape = [K] if rng.random() < 0.1 else [N, K] if op == "linear" else [*b, K, N]
        factors = {"input": x, "weight" if op == "linear" else "other": strided(rng, shape, dtype, K**-0.5)}
    epilogue = {"bias": None} | random_epilogue(rng, reference(op)(**factors, bias=None).shape, dtype)
    if op == "bias_activation":
        epilogue = {key: value for key, value in epilogue.items() if key in ("bias", "activation", "prelu_weight")}
    arguments = factors | epilogue
    world.check(op, arguments, frozen=[key for key in arguments if rng.random() < 0.2])


@pytest.mark.parametrize("seed", seeds(16, everyday=10))
def test_random_problems_on_the_tma_kernel(triton, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16])
    M, N, K = rng.choice([136, 264, 512]), rng.choice([72, 256, 264]), rng.choice([8, 64, 136])

    def matrix(rows, cols):
        batch = rng.choice([(), (2,)])
        return torch.randn(*batch, rows, cols) if rng.random() < 0.5 else torch.randn(*batch, cols, rows).mT

    a, b = matrix(M, K).to(dtype), (matrix(K, N) / K**0.5).to(dtype)
    if b.dim() == 2 < a.dim():  # its rows then make one tall matrix, which a descriptor needs to be evenly spaced
        a = a.contiguous()
    triton.check("matmul", {"input": a, "other": b} | random_epilogue(rng, (a @ b).shape, dtype))
    assert triton.launches[0] == large_kernel(triton)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["persistent", "unaligned", "split"])
def test_each_kernel(triton, kind, dtype):
    sizes, kernels = {
        "persistent": ((1100, 250 + 6, 136), ["matmul_pointer" if dtype == torch.float32 else large_kernel(triton)]),
        "unaligned": ((300, 131, 67), ["matmul_pointer"]),
        "split": ((3, 24, 1500), ["matmul_pointer", "pointwise_kernel"]),
    }[kind]
    triton.check("linear", operands(*sizes, dtype) | {"activation": "gelu"}, kernels=[*kernels, BACKWARD])


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("extra", [None, "scale", "residual"])
@pytest.mark.parametrize("training", [False, True])
def test_sizes_that_reach_the_vendors_epilogues(fused, activation, extra, training):
    arguments = operands(300, 128, 136, torch.float32) | {"activation": activation}
    arguments |= {extra: torch.randn(128) if extra == "scale" else torch.randn(300, 128)} if extra else {}
    fused.check("linear", arguments, frozen=["scale"] if training else arguments)


def test_bias_activation_keeps_its_inputs_layout(world):
    for x in (
        torch.randn(2, 3, 4, 5).permute(0, 3, 1, 2),
        torch.randn(4, 10)[:, ::2].T,
        torch.randn(3, 1).expand(3, 4),
    ):
        got, eager = world.check(
            "bias_activation", {"input": x, "bias": torch.randn(x.shape[-1]), "activation": "relu"}
        )
        assert got.stride() == eager.stride()


def test_only_the_needed_gradient_matmuls_run(triton):
    x, weight, bias = triton.randn(8, 4), triton.randn(6, 4, grad=True), triton.randn(6, grad=True)
    y = fusedact.linear(x, weight, bias, activation="relu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y.backward(torch.ones_like(y))
    assert sum(event.name == "aten::mm" for event in profile.events()) == 1


def test_a_zero_scale_has_a_gradient(world):
    scale = world.tensor([0.0, 0.0], grad=True)
    fusedact.linear(world.tensor([[1, 2]]), world.tensor([[1, 1], [3, 0]]), scale=scale).sum().backward()
    assert scale.grad.tolist() == [3, 3]


ones = torch.ones


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fusedact.linear(ones(2, 3), ones(4, 5)), ValueError, r"input \(2, 3\) and weight \(4, 5\)"),
        (lambda: fusedact.matmul(ones(2, 3), ones(4, 5)), ValueError, r"\(2, 3\) by other \(4, 5\): the inner sizes"),
        (lambda: fusedact.matmul(ones(2, 1, 3), ones(3, 3, 1)), ValueError, "batch dimensions"),
        (lambda: fusedact.matmul(ones(()), ones(1)), ValueError, "at least one dimension"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), ones(3)), ValueError, r"bias of shape \(3,\) .* \(2, 4\)"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), residual=ones(5, 2, 4)), ValueError, "residual of shape"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3).half()), TypeError, "weight is torch.float16"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), ones(4).half()), TypeError, "bias is torch.float16"),
        (lambda: fusedact.linear(ones(2, 3), None), TypeError, "weight must be a tensor, got NoneType"),
        (lambda: fusedact.linear([1.0], ones(4, 1)), TypeError, "input must be a tensor, got list"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), scale="2"), TypeError, "scale must be a tensor"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3, device="meta")), ValueError, "weight is on meta"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), activation="prelu"), ValueError, "needs prelu_weight"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), prelu_weight=ones(1)), ValueError, "not 'prelu'"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), activation=torch.nn.ReLU), TypeError, "activation must be"),
        (lambda: fusedact.linear(ones(2, 3), ones(4, 3), activation=3), TypeError, "got int"),
    ],
)
def test_bad_input_is_refused_before_any_launch(world, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not world.launches
