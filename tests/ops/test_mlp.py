import itertools

import pytest
import torch
import torch.nn.functional as F

import fusedact
from tests.ops.test_matmul import large_kernel
from tests.support import harness
from tests.support.harness import DOMAINS, DTYPES, UNPARAMETERISED, saved_tensors


def block(op, rows=(3, 7), width=8, hidden=24, dtype=torch.float32, activation="gelu"):
    centre, spread = DOMAINS.get(activation, (0.0, 1.0))
    first = torch.randn(hidden, width) * spread / width**0.5, centre + spread * torch.randn(hidden) / 4
    last = torch.randn(width, hidden) / hidden**0.5, torch.randn(width)
    if op == "mlp":
        tensors = dict(zip(["weight1", "bias1", "weight2", "bias2"], first + last))
    else:
        up = torch.randn(hidden, width) / width**0.5, torch.randn(hidden)
        names = ["gate_weight", "gate_bias", "up_weight", "up_bias", "down_weight", "down_bias"]
        tensors = dict(zip(names, first + up + last))
    tensors |= {"input": torch.randn(*rows, width), "residual": torch.randn(*rows, width)}
    return {key: tensor.to(dtype) for key, tensor in tensors.items()} | {"activation": activation}


blocks = pytest.mark.parametrize("op", ["mlp", "gated_mlp"])


@blocks
@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_every_activation(fused, op, name):
    # Two matmuls forward. Backward sums the last bias's gradient, and one matmul does all that is of hidden size.
    kernels = ["matmul_pointer", "matmul_pointer", "pointwise_kernel", "matmul_pointer"]
    fused.check(op, block(op, activation=name), kernels=kernels)


@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_gated_activation(fused, name):
    centre, spread = DOMAINS.get(name, (0.0, 1.0))
    gate, up = (centre + spread * torch.randn(3, 5, 14)).chunk(2, dim=-1)
    fused.check("gated_activation", {"gate": gate, "up": up, "activation": name}, kernels=["pointwise_kernel"] * 2)


@blocks
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_sizes_that_reach_the_large_kernels(world, op, dtype, activation):
    world.check(op, block(op, (2, 140), 72, 264, dtype, activation))
    if world.route == "triton" and dtype != torch.float32:
        assert world.launches == [large_kernel(world)] * 2 + ["pointwise_kernel", large_kernel(world)]


def test_a_cpus_kernels_do_not_replace_the_interpreted_ones(triton, monkeypatch):
    monkeypatch.setattr("fusedact.backends.vendor.onednn.available", lambda *_: pytest.fail("oneDNN was asked"))
    triton.check("mlp", block("mlp", (2, 140), 72, 264, torch.bfloat16, "gelu"))


@blocks
def test_a_large_blocks_backward_is_a_matmul_and_one_pass(triton, op, monkeypatch):
    monkeypatch.setattr("fusedact.policy.gpu_rules.LARGEST_BACKWARD_EPILOGUE", 100)
    triton.check(op, block(op, (13,)), kernels=["matmul_pointer"] * 2 + ["pointwise_kernel"] * 2)


@blocks
@pytest.mark.parametrize("activation", ["silu", "relu", "neg"])
def test_any_tensor_alone_can_train_or_be_frozen(world, op, activation):
    arguments = block(op, activation=activation)
    names = [key for key in arguments if key != "activation"]
    for name in names:
        world.check(op, arguments, frozen=[name])
        world.check(op, arguments, frozen=[key for key in names if key != name])
    world.check(op, arguments, frozen=names)


@pytest.mark.parametrize("frozen", ["gate", "up"])
def test_gated_activation_with_one_side_frozen(world, frozen):
    world.check("gated_activation", {"gate": torch.randn(5, 6), "up": torch.randn(5, 6)}, frozen=[frozen])


@blocks
@pytest.mark.parametrize("rows", [(), (1,), (0,), (2, 0)], ids=str)
def test_vectors_and_empty_batches(fused, op, rows):
    fused.check(op, block(op, rows), kernels=[] if 0 in rows else None)


@blocks
def test_a_float32_residual_stream(world, op):
    got, _ = world.check(op, block(op, (64,), dtype=torch.bfloat16) | {"residual": torch.randn(64, 8)})
    assert got.dtype == torch.float32


@pytest.mark.parametrize("interleaved", [False, True])
def test_gate_and_up_from_one_packed_weight(triton, interleaved):
    packed = (torch.randn(256, 64) / 8).half()
    gate, up = (packed[::2], packed[1::2]) if interleaved else packed.chunk(2)
    arguments = {"input": torch.randn(256, 64).half(), "down_weight": (torch.randn(64, 128) / 8).half()}
    triton.check("gated_mlp", arguments | {"gate_weight": gate, "up_weight": up})
    assert triton.launches[0] == large_kernel(triton)


def hidden_size_tensors(world, function, op, trained):
    arguments = {
        key: world.tensor(value, grad=trained is None or key in trained) if torch.is_tensor(value) else value
        for key, value in block(op).items()
    }
    return sum(tensor.numel() == 3 * 7 * 24 for tensor in saved_tensors(lambda: function(**arguments))[0])


@pytest.mark.parametrize(
    ("op", "trained", "ours", "eager"),
    [
        ("mlp", None, 1, 2),
        ("gated_mlp", None, 2, 4),
        ("mlp", ["weight2"], 1, 1),
        ("gated_mlp", ["down_weight"], 1, 1),
        ("gated_mlp", ["up_weight"], 1, 1),
        ("gated_mlp", ["input"], 2, 3),
        ("mlp", ["bias2", "residual"], 0, 0),
    ],
)
def test_hidden_size_tensors_kept_for_backward(fused, op, trained, ours, eager):
    assert hidden_size_tensors(fused, getattr(fusedact, op), op, trained) == ours
    assert hidden_size_tensors(fused, harness.reference(op), op, trained) == eager


@blocks
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_training_on_a_cpu_allocates_no_more_hidden_size_tensors_than_eager(op, activation):
    """Each large one is mapped afresh, which can cost more than computing its values."""
    arguments = block(op, activation=activation)
    leaves = [tensor.requires_grad_() for tensor in arguments.values() if isinstance(tensor, torch.Tensor)]

    def allocations(route):
        profile = torch.autograd.profiler.profile(profile_memory=True)
        with fusedact.options(route=route), fusedact.record() as calls, profile:
            torch.autograd.grad(getattr(fusedact, op)(**arguments).sum(), leaves)
        assert calls[0].route == route
        sizes = [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return sizes.count(21 * 24 * 4)

    assert 0 < allocations("library") <= allocations("unfused")


@blocks
def test_inference_writes_no_preactivation(triton, op, monkeypatch):
    arguments = {key: triton.tensor(value) if torch.is_tensor(value) else value for key, value in block(op).items()}
    shapes, allocate = [], torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda shape, *a, **k: shapes.append(shape) or allocate(shape, *a, **k))
    getattr(fusedact, op)(**arguments)
    assert shapes == [(3, 7, 24), (3, 7, 8)]


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *itertools.product(["mlp"], ["weight1", "bias1", "weight2", "bias2", "residual"]),
        *itertools.product(["gated_mlp"], ["gate_weight", "up_weight", "down_weight", "up_bias"]),
    ],
)
def test_a_bad_shape_names_the_tensor_at_fault(world, op, name):
    with pytest.raises(ValueError, match=rf"{op}: {name}.*\(5, 5\)"):
        getattr(fusedact, op)(**block(op) | {name: torch.ones(5, 5)})


def test_other_bad_input():
    with pytest.raises(ValueError, match="mlp does not take 'prelu'"):
        fusedact.mlp(**block("mlp", activation="prelu"))
    with pytest.raises(ValueError, match=r"up_weight .* must have the shape of gate_weight"):
        fusedact.gated_mlp(torch.ones(2, 3), torch.ones(4, 3), torch.ones(5, 3), torch.ones(3, 4))
    with pytest.raises(ValueError, match=r"gate \(2,\) and up \(3,\)"):
        fusedact.gated_activation(torch.ones(2), torch.ones(3))


def train(ops, steps, device):
    """The losses of a two-layer transformer, with one block of each kind, that learns to count."""
    torch.manual_seed(0)
    shapes = {"embed": (16, 32), "qkv": (2, 96, 32), "inner": (3, 64, 32), "outer": (2, 32, 64), "bias": (64,)}
    p = {key: (torch.randn(shape) / 8).to(device).requires_grad_() for key, shape in shapes.items()}
    optimizer, losses = torch.optim.Adam(p.values(), 2e-3), []
    for _ in range(steps):
        tokens = ((torch.randint(16, (4, 1)) + torch.randint(1, 4, (4, 1)) * torch.arange(9)) % 16).to(device)
        x = p["embed"][tokens[:, :-1]]
        for layer in range(2):
            q, k, v = F.linear(F.layer_norm(x, (32,)), p["qkv"][layer]).chunk(3, dim=-1)
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
            normed, outer = F.layer_norm(x, (32,)), p["outer"][layer]
            if layer == 0:
                x = ops.mlp(normed, p["inner"][0], p["bias"], outer, None, activation="gelu", residual=x)
            else:
                x = ops.gated_mlp(normed, p["inner"][1], p["inner"][2], outer, residual=x)
        loss = F.cross_entropy((x @ p["embed"].T).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_a_transformer_follows_the_unfused_loss_curve(fused):
    steps = 5 if fused.route == "triton" and fused.device == "cpu" else 200
    with fused.on_route():
        losses = train(fusedact, steps, fused.device)
    torch.testing.assert_close(losses, train(harness, steps, fused.device), rtol=1e-3, atol=1e-4)
    assert steps < 200 or losses[-20:].mean() < losses[0] / 3


def test_gated_activation_promotes(world):
    y = fusedact.gated_activation(world.tensor([-1, 2], torch.bfloat16), world.tensor([3, 1.001]), activation="relu")
    assert torch.equal(y, world.tensor([0, 2.002]))
