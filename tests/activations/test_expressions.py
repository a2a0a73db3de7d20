"""Any elementwise module or function as an op's activation."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.activations import TABLE
from tests.support import calls, ptx
from tests.support.expressions import Snake, Xielu, random_expression
from tests.support.harness import exact_noise, saved_tensors

SHAPE = (3, 5, 8)


def outcome(run, *leaves):
    y = run()
    return [y, *torch.autograd.grad(y, leaves, exact_noise(y.shape).to(y), allow_unused=True)]


def check_random(seed, world):
    torch.manual_seed(seed)
    function, shapes = random_expression(seed, SHAPE)
    leaves = [world.tensor(torch.randn(shape), grad=True) for shape in (SHAPE, *shapes)]
    z, *tensors = leaves
    with world.on_route():
        got = outcome(lambda: fusedact.apply_activation(z, lambda z: function(z, *tensors)), *leaves)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    for ours, exact in zip(got, outcome(lambda: function(*wide), *wide), strict=True):
        tolerance = 1e-5 * max(1, exact.abs().max().item())
        torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=tolerance, msg=lambda text: f"{seed}: {text}")


def test_random_expressions(fused):
    for seed in range(24):
        check_random(seed, fused)
    assert fused.launches == ["pointwise_kernel"] * 48 * fused.has_kernels


@pytest.mark.exhaustive
def test_five_hundred_random_expressions(fused):
    for seed in range(500):
        check_random(seed, fused)


@pytest.mark.slow
def test_random_expressions_as_compiled_code(compiled):
    for seed in range(6):
        check_random(seed, compiled)


@pytest.mark.slow
def test_the_check_at_first_use_clears_them(executor):
    block, x = fusedact.nn.FusedMLP(16, 32, activation=Xielu()), torch.randn(40, 16, requires_grad=True)
    with ptx.executed_for("sm_90"), ptx.checked(), fusedact.options(route="triton"):
        got = outcome(lambda: block(x), x, *block.parameters())
    eager = outcome(lambda: block.fc2(block.activation(block.fc1(x))), x, *block.parameters())
    torch.testing.assert_close(got, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_they_compile_without_spills():
    pytest.importorskip("triton")
    shape = (8, 256, 4096)
    cases = [random_expression(seed, shape) for seed in range(6)]
    snake, xielu = Snake(1, 256, 1).to("meta", torch.bfloat16), Xielu().to("meta", torch.bfloat16)
    with fusedact.testing.compiled_for("sm_90") as launches, fusedact.options(route="triton"):
        for function, shapes in [*cases, (snake, []), (xielu, [])]:
            z, *tensors = (torch.empty(each, device="meta").bfloat16().requires_grad_() for each in (shape, *shapes))
            y = fusedact.apply_activation(z, lambda z: function(z, *tensors))  # noqa: B023
            y.backward(torch.empty_like(y))
        x, weight = (torch.empty(4096, 1024, device="meta", dtype=torch.bfloat16) for _ in range(2))
        fusedact.linear(x, weight, activation=xielu)
    assert len(launches) >= 17 and [launch.spills for launch in launches] == [0] * len(launches)


KINKS = {
    "clamp": lambda z, a: z.clamp(-1, 0.5) * a,
    "clamp by tensors": lambda z, a: z.clamp(-a, a),
    "clamp_min by a tensor": lambda z, a: z.clamp(min=a),
    "minimum": lambda z, a: torch.min(z, a),
    "maximum": lambda z, a: torch.maximum(a, z),
    "where": lambda z, a: (z * 2).where(~(z >= a) & (z != 0), z.exp() * a),
    "mask": lambda z, a: z * (z == 0) + a * (z < 1),
    "power": lambda z, a: z ** (a * 6) + z.abs() ** a,
    "whole powers": lambda z, a: z**3 * a + z**-1,
    "quotient": lambda z, a: a / z,
    "rectifiers": lambda z, a: F.relu(z) + F.silu(z) * a + F.leaky_relu(z, 0.2).abs(),
    "straight through": lambda z, a: z + (z.round() * a - z).detach(),
}


@pytest.mark.parametrize("name", KINKS)
def test_kinks_and_special_values(fused, name):
    z = fused.tensor([-2, -1, -0.5, 0, 0.5, 1, 6, math.nan, math.inf], grad=True)
    a = fused.tensor([0.5] * 9, grad=True)
    with fused.on_route():
        got = outcome(lambda: fusedact.apply_activation(z, lambda z: KINKS[name](z, a)), z, a)
    torch.testing.assert_close(got, outcome(lambda: KINKS[name](z, a), z, a), equal_nan=True)


def test_a_bound_is_rounded_as_pytorch_rounds_it(fused):
    z, function = fused.tensor([0.1, 0.3], torch.bfloat16, grad=True), lambda z: torch.where(z > 0.1, z, -z)
    torch.testing.assert_close(
        outcome(lambda: fusedact.apply_activation(z, function), z), outcome(lambda: function(z), z)
    )


@pytest.mark.parametrize("op", [op for op in calls.CALLS if op != "lora_down"])  # which `fuse` gives only built-ins
def test_every_op(fused, op):
    activation = Xielu().to(fused.device)
    given = calls.arguments(op, fused.device, activation=activation)
    leaves = [*calls.leaves(given).values(), *activation.parameters()]

    def penalised(function):
        y = function(**given)
        first = torch.autograd.grad(y, leaves, exact_noise(y.shape).to(y), retain_graph=True)
        again = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(sum(each.square().sum() for each in again), leaves)

    with fused.on_route():
        got = penalised(calls.ours(op))
    for ours, eager in zip(
        torch.utils._pytree.tree_leaves(got), torch.utils._pytree.tree_leaves(penalised(calls.plain(op)))
    ):
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5 * max(1, eager.abs().max().item()))


@pytest.mark.parametrize("shape", [(1, 4, 1), (6,), ()])
def test_tensors_broadcast_and_promote_as_in_pytorch(fused, shape):
    x, weight, snake = fused.randn(2, 3, 6, grad=True), fused.randn(4, 3, 1, grad=True), Snake(*shape).to(fused.device)
    with torch.autocast(fused.device, torch.bfloat16):
        with fused.on_route():
            got = outcome(lambda: fusedact.conv1d(x, weight, activation=snake), x, weight, snake.alpha)
        eager = outcome(lambda: snake(F.conv1d(x, weight)), x, weight, snake.alpha)
    for ours, theirs in zip(got, eager):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.05 * theirs.abs().max().item())


def test_snake_keeps_one_tensor(fused):
    x, weight, snake = fused.randn(2, 3, 6, grad=True), fused.randn(4, 3, 1), Snake(1, 4, 1).to(fused.device)
    saved, y = saved_tensors(lambda: fusedact.conv1d(x, weight, activation=snake))
    assert sum(tensor.shape == y.shape for tensor in saved) == 1
    z = y.detach().requires_grad_()
    saved, _ = saved_tensors(lambda: fusedact.apply_activation(z, snake))
    assert [tensor.data_ptr() for tensor in saved if tensor.shape == z.shape] == [z.data_ptr()]


def test_what_pytorch_does_not_keep_may_be_edited(fused):
    leaf, shift = fused.randn(4, 3, grad=True), fused.randn(3)
    (expected,) = torch.autograd.grad((leaf + shift).sin().sum(), leaf)
    z = leaf.clone()
    y = fusedact.apply_activation(z, lambda z: (z + shift).sin())
    z.add_(1), shift.add_(1), y.add_(1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaf)[0], expected)


def test_a_parameter_that_two_calls_share(fused):
    x, snake = fused.randn(4, 3, grad=True), Snake(3).to(fused.device)

    def second_order(apply):
        gradients = torch.autograd.grad(apply(apply(x)).sum(), (x, snake.alpha), create_graph=True)
        return gradients, torch.autograd.grad(sum(each.square().sum() for each in gradients), (x, snake.alpha))

    got = second_order(lambda z: fusedact.apply_activation(z, snake))
    torch.testing.assert_close(got, second_order(snake), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_new_value_compiles_nothing():
    pytest.importorskip("triton")
    z = torch.empty(64, 64, device="meta")
    with fusedact.testing.compiled_for("sm_90") as launches, fusedact.options(route="triton"):
        for gain in (1, 0.37):
            fusedact.apply_activation(z, lambda z: z * (gain * z).tanh())  # noqa: B023
    assert launches[0].kernel is launches[1].kernel


class Watching(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += (op,)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("context", ["checkpoint", "dispatch mode", "compile"])
def test_a_block_owns_its_activation(context):
    block, x = fusedact.nn.FusedGatedMLP(4, 6, activation=Snake(6)), torch.randn(5, 4, requires_grad=True)
    assert "activation.alpha" in pickle.loads(pickle.dumps(block)).state_dict()
    leaves = x, *block.parameters()
    eager = outcome(lambda: block.down_proj(block.activation(block.gate_proj(x)) * block.up_proj(x)), *leaves)
    with fusedact.options(route="library"):
        if context == "checkpoint":
            got = outcome(lambda: checkpoint(block, x, use_reentrant=False), *leaves)
        elif context == "compile":
            got = outcome(lambda: torch.compile(block, backend="aot_eager", fullgraph=True)(x), *leaves)
        else:
            with Watching() as mode:
                got = outcome(lambda: block(x), *leaves)
            assert torch.ops.fusedact.gated_mlp.extended in mode.seen
    torch.testing.assert_close(got, eager)


def test_a_layer_owns_its_activation():
    layer, x = copy.deepcopy(fusedact.nn.FusedLinear(4, 6, activation=Snake(6))), torch.randn(5, 4)
    assert list(layer.state_dict()) == ["weight", "bias", "activation.alpha"]
    torch.testing.assert_close(layer(x), layer.activation(F.linear(x, layer.weight, layer.bias)))


def test_a_reference_alone_gives_kernels(triton, monkeypatch):
    monkeypatch.delitem(TABLE, "bent", raising=False)
    fusedact.register_activation("bent", reference=lambda z, gain: z * (z * math.sqrt(gain)).erf(), params={"gain": 2})
    try:
        for activation in ("bent", fusedact.activation("bent", gain=0.3)):
            given = {"input": torch.randn(9, 8), "weight": torch.randn(6, 8) / 3, "activation": activation}
            triton.check("linear", given)
    finally:
        del TABLE["bent"]


class Reversal(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, z: z * 1), staticmethod(lambda ctx, dy: -dy)


class Counting(nn.Module):
    count = 0

    def forward(self, z):
        self.count += 1
        return z.tanh() * self.count


def hooked():
    module = Snake(3)
    module.register_forward_hook(lambda module, inputs, y: y * y.sum().item())
    return module


def ticking():
    ticks = torch.zeros(())
    return lambda z: z.tanh() * ticks.add_(1)


def deep(z):
    for _ in range(40):
        z = z.sin()
    return z


REFUSED = {
    "`softmax`, which is no elementwise": lambda: lambda z: z * z.softmax(-1),
    "`glu`, which is no elementwise": lambda: lambda z: F.glu(z, 0),
    "aten.cat": lambda: lambda z: torch.cat([z, -z]).relu(),
    "`dropout`, which draws random": lambda: lambda z: F.dropout(z.relu()),
    "`rand`, which draws random": lambda: lambda z: z.relu() * torch.rand(()),
    "`add_`, which writes in place": ticking,
    "assigns to `count`": Counting,
    "has hooks": hooked,
    "keeps a value": lambda: partial(lambda kept, z: kept.__setitem__(0, z) or z.sin(), [None]),
    "`mul` as a custom op, in an autograd Function": lambda: lambda z: Reversal.apply(z).tanh(),
    "more than 32 ops, and `sin`": lambda: deep,
    "broadcasts to": lambda: Snake(2, 1, 1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_run_as_pytorch_and_name_the_cause(cause):
    z = torch.randn(4, 3, requires_grad=True)
    torch.manual_seed(1)
    expected = outcome(lambda: REFUSED[cause]()(z), z)
    torch.manual_seed(1)
    with fusedact.testing.interpreted(), fusedact.record() as log:
        got = outcome(lambda: fusedact.apply_activation(z, REFUSED[cause]()), z)
    torch.testing.assert_close(got, expected)
    assert [call.route for call in log] == ["unfused"] and cause in log[0].reason
    with fusedact.options(route="library"), pytest.raises(RuntimeError, match=cause):
        fusedact.apply_activation(z, REFUSED[cause]())


class Counting(nn.Module):
    steps = 0

    def count(self):
        self.steps += 1

    def forward(self, z):
        self.count()
        return z.cumsum(-1) * self.steps


class CountingChild(Counting):
    def forward(self, z):
        return super().forward(z)


@pytest.mark.parametrize("kind", ["method", "inherited", "closure"])
def test_a_trace_does_not_run_a_helper_with_a_side_effect(kind):
    counter, z = CountingChild() if kind == "inherited" else Counting(), torch.randn(SHAPE)
    forward = counter.forward
    with fusedact.options(route="library"), pytest.raises(RuntimeError, match="assigns to `steps`"):
        fusedact.apply_activation(z, (lambda z: forward(z)) if kind == "closure" else counter)
    assert counter.steps == 0
