"""batch_norm and group_norm: values and gradients against float64, the statistics, what is kept, and the errors."""

import contextlib
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedact
from fusedact import dispatch
from fusedact.errors import ArgumentError
from fusedact.ops.norm import GroupNorm
from tests.support import harness

RUNNING = ("running_mean", "running_var")
KINDS = ["training", "eval", "groups"]
FORMATS = pytest.mark.parametrize("channels_last", [False, True], ids=["NCHW", "NHWC"])


def images(shape, channels_last=False, dtype=torch.float32):
    x = torch.randn(shape).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def norm(kind, input, dtype=torch.float32, groups=2, **rest):
    """The op's name and its arguments."""
    vector = lambda: torch.randn(input.shape[1]).to(input.device, dtype)  # noqa: E731
    given = {"input": input, "weight": vector(), "bias": vector()}
    if kind == "groups":
        return "group_norm", given | {"num_groups": groups} | rest
    running = {"running_mean": vector(), "running_var": vector().abs() + 0.5}
    return "batch_norm", given | running | {"training": kind == "training"} | rest


def copied(arguments):
    return {name: x.detach().clone() if name in RUNNING else x for name, x in arguments.items()}


@FORMATS
@pytest.mark.parametrize("kind", KINDS)
def test_a_norm_and_its_activation(world, kind, channels_last):
    op, given = norm(kind, images((3, 8, 5, 4), channels_last), activation="silu")
    y, _ = world.check(op, given, frozen=RUNNING)
    if world.route != "unfused" or world.device == "cpu":
        assert y.stride() == given["input"].stride()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("frozen", [(), ("input",)], ids=["backward", "forward"])
def test_a_norm_alone(fused, kind, frozen):
    op, given = norm(kind, images((3, 4, 5)), weight=None, bias=None)
    fused.check(op, given, frozen=RUNNING + frozen)


def random_norm(rng, kind):
    dtype, groups = rng.choice(harness.DTYPES), rng.choice([1, 2, 3, 5])
    sizes = [rng.choice([1, 2, 3, 6, 8]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))]
    shape = (rng.choice([5, 7]), groups * rng.choice([4, 5, 8]), *sizes)
    input = harness.strided(rng, shape, dtype) if rng.random() < 0.4 else images(shape, rng.random() < 0.6, dtype)
    epilogue = harness.random_epilogue(rng, shape, dtype, least_rank=2)
    epilogue = {name: value for name, value in epilogue.items() if name not in ("scale", "bias")}
    op, given = norm(kind, input, rng.choice([dtype, torch.float32]), groups, eps=rng.choice([1e-5, 0.1]), **epilogue)
    given |= {name: None for name in ("weight", "bias") if rng.random() < 0.2}
    return op, given, [*RUNNING, *(name for name in given if rng.random() < 0.2)]


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
@pytest.mark.parametrize("kind", KINDS)
def test_random_norms(fused, kind, seed):
    op, given, frozen = random_norm(random.Random(f"{kind} {seed}"), kind)
    fused.check(op, given, frozen=frozen)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["input", "weight", "residual"])
def test_only_one_operand_needs_a_gradient(fused, kind, name):
    x = images((2, 4, 3, 2), channels_last=True)
    op, given = norm(kind, x, activation="gelu", residual=torch.randn_like(x), output_scale=torch.randn(4))
    fused.check(op, given, frozen=given.keys() - {name})


@FORMATS
@pytest.mark.parametrize("kind", ["training", "groups"])
def test_a_mean_of_a_thousand_deviations(fused, kind, channels_last):
    x = images((2, 4, 24, 24), channels_last) + 1000
    op, given = norm(kind, x, activation="silu")
    with fused.on_route():
        got = harness.evaluate(getattr(fusedact, op), given, harness.exact_noise, RUNNING, fused.device)
    exact = harness.evaluate(harness.reference(op), given, harness.exact_noise, RUNNING, dtype=torch.float64)
    for name, tensor in got.items():  # float32 holds such a mean only to 3e-5 deviations
        assert (tensor.cpu() - exact[name]).norm() <= 1e-4 * exact[name].norm(), name


@pytest.mark.parametrize("kind", ["training", "groups"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_stays_in_its_own_statistics(fused, kind, value):
    x = fused.randn(3, 4, 5)
    x[1, 2, 3] = value
    op, given = norm(kind, x, activation="relu")
    with fused.on_route():
        y = getattr(fusedact, op)(**copied(given))
    torch.testing.assert_close(y, harness.reference(op)(**given), equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch(world, kind):
    op, given = norm(kind, world.randn(0, 4, 3, grad=True), activation="silu")
    given["weight"].requires_grad_()
    before = copied(given)
    with world.on_route():
        y = getattr(fusedact, op)(**given)
    assert y.shape == (0, 4, 3)
    assert not torch.autograd.grad(y.sum(), given["weight"])[0].any()
    assert all(torch.equal(given[name], before[name]) for name in RUNNING if name in given)


class Fused(nn.BatchNorm2d):
    """The module's own bookkeeping, around the fused op."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        momentum = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        statistics = self.running_mean, self.running_var
        return fusedact.batch_norm(x, *statistics, self.weight, self.bias, True, momentum, activation="silu")


def assert_same_state(module, plain):
    torch.testing.assert_close(module.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cumulative_average_needs_one_plan(world, dtype):
    module, plain = (cls(4, momentum=None).to(world.device, dtype) for cls in (Fused, nn.BatchNorm2d))
    plans = set()
    for step in range(3):
        x = world.randn(3, 4, 2, 5, dtype=dtype) + step
        with world.on_route():
            module(x)
        plain(x)
        plans.add(next(reversed(dispatch._entries.values())))
    assert_same_state(module, plain)
    assert len(plans) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_moves_the_statistics_as_in_pytorch(fused, reentrant):
    module, plain = Fused(4).to(fused.device), nn.BatchNorm2d(4).to(fused.device)
    x = fused.randn(3, 4, 2, 5, grad=True)
    with fused.on_route():
        (got,) = _input_gradient(checkpoint(module, x, use_reentrant=reentrant), x)
    (expected,) = _input_gradient(checkpoint(lambda x: F.silu(plain(x)), x, use_reentrant=reentrant), x)
    torch.testing.assert_close(got, expected)
    assert_same_state(module, plain)


def _input_gradient(y, x):
    x.grad = None
    y.square().sum().backward()
    return (x.grad,)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, partial(FlopCounterMode, display=False)])
def test_pytorch_can_still_differentiate_its_own_call_on_the_same_statistics(fused, mode):
    module, plain = Fused(4).to(fused.device).bfloat16(), nn.BatchNorm2d(4).to(fused.device).bfloat16()
    x = fused.randn(3, 4, 2, 5, dtype=torch.bfloat16, grad=True)
    y = nn.BatchNorm2d.forward(module, x)
    with mode(), fused.on_route():
        (y + module(x)).sum().backward()
    plain(x), plain(x)
    assert_same_state(module, plain)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_only_the_input_is_kept(fused, kind, activation):
    x = fused.randn(3, 4, 5, 2, grad=True)
    op, given = norm(kind, x, activation=activation, output_scale=fused.randn(4, grad=True), output_residual=x + 1)
    saved, _ = harness.saved_tensors(lambda: getattr(fusedact, op)(**given))
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() >= x.numel()] == [x.data_ptr()]


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_the_residual_may_be_overwritten_before_backward(fused, activation):
    x, residual = fused.randn(3, 4, 5, grad=True), fused.randn(3, 4, 5)
    _, given = norm("training", x, activation=activation, residual=residual)
    y, expected = fusedact.batch_norm(**given), harness.batch_norm(**given)
    residual.zero_()
    torch.testing.assert_close(_input_gradient(y, x), _input_gradient(expected, x))


def test_auto_keeps_less_for_a_large_norm_on_a_cpu():
    routes = []
    for batch, activation in (8, "silu"), (1, "silu"), (8, "relu"):
        x = torch.randn(batch, 96, 28, 28, requires_grad=True)
        with fusedact.record() as calls:
            fusedact.batch_norm(x, None, None, training=True, activation=activation)
        routes.append(calls[0].route)
    assert routes == ["library", "unfused", "unfused"]


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_with_gaps_in_channels_last(fused, kind):
    """PyTorch's own CPU kernels get this wrong, so the reference has contiguous parameters."""
    op, given = norm(kind, images((3, 4, 5, 2), channels_last=True), activation="silu")
    exact = harness.evaluate(harness.reference(op), given, harness.exact_noise, RUNNING, dtype=torch.float64)
    given |= {name: given[name].repeat_interleave(2)[::2] for name in ("weight", "bias")}
    with fused.on_route():
        got = harness.evaluate(getattr(fusedact, op), given, harness.exact_noise, RUNNING, fused.device)
    for name, tensor in got.items():
        harness.assert_accurate(tensor, exact[name], tensor, torch.float32, name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("residual", [False, True])
def test_double_backward(fused, kind, residual):
    x = fused.randn(3, 4, 5)
    op, given = norm(kind, x, activation="silu", output_scale=fused.randn(4))
    given |= {"residual": torch.randn_like(x)} if residual else {}

    def penalty(function, **arguments):
        y = function(**arguments)
        leaves = [arguments[name] for name in ("input", "weight", "output_scale")]
        gradients = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    with fused.on_route():
        got = harness.evaluate(partial(penalty, getattr(fusedact, op)), given, torch.ones, RUNNING, fused.device)
    exact = harness.evaluate(partial(penalty, harness.reference(op)), given, torch.ones, RUNNING, dtype=torch.float64)
    for name, tensor in got.items():
        harness.assert_accurate(tensor, exact[name], tensor, torch.float32, name)


@pytest.mark.parametrize("kind", KINDS)
def test_autocast(world, kind):
    op, given = norm(kind, world.randn(3, 4, 5, 2, dtype=torch.bfloat16), activation="silu")
    with torch.autocast(world.device, torch.bfloat16), world.on_route():
        y = getattr(fusedact, op)(**copied(given))
        expected = F.silu(getattr(F, op)(**{name: x for name, x in given.items() if name != "activation"}))
    torch.testing.assert_close(y, expected, rtol=2e-2, atol=2e-2)


def test_a_gpus_autocast_widens_group_norm(fused):
    x, weight = fused.randn(3, 4, 5, dtype=torch.bfloat16, grad=True), fused.randn(4)
    op = GroupNorm(spatial_dims=1, groups=2, widens=True)
    with fused.on_route():
        y = dispatch.dispatch(op, "silu", op.arrange(input=x, weight=weight), (1e-5,))
    expected = F.silu(F.group_norm(x.float(), 2, weight))
    torch.testing.assert_close((y, _input_gradient(y, x)), (expected, _input_gradient(expected, x)))


@pytest.mark.parametrize("fused", ["library"], indirect=True)
@pytest.mark.parametrize(
    ("backend", "checkpointed"), [("aot_eager", False), pytest.param("inductor", True, marks=pytest.mark.slow)]
)
def test_compiled_training_needs_one_graph_for_all_sizes(fused, backend, checkpointed):
    def block(norm, x):
        return fusedact.group_norm(norm(x), 2, activation="gelu", residual=x)

    torch.compiler.reset()
    module, plain = Fused(4).to(fused.device), nn.BatchNorm2d(4).to(fused.device)
    counter = CompileCounterWithBackend(backend)
    step = (lambda x: checkpoint(block, module, x, use_reentrant=False)) if checkpointed else partial(block, module)
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    graphs = set()
    for batch in (3, 6):
        x = images((batch, 4, 2, 5), channels_last=True).to(fused.device).requires_grad_()
        with fused.on_route():
            got = _input_gradient(compiled(x), x)
        expected = _input_gradient(F.gelu(F.group_norm(F.silu(plain(x)), 2) + x), x)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        graphs.add(counter.frame_count)
    assert_same_state(module, plain)
    assert len(graphs) == 1


def test_export_and_vmap_see_pytorchs_norms():
    module, x = Fused(4), torch.randn(3, 4, 2, 5)
    targets = [str(node.target) for node in torch.export.export(module, (x,)).graph.nodes]
    assert "aten.batch_norm.default" in targets and not any("fusedact" in target for target in targets)
    mapped = torch.vmap(partial(fusedact.group_norm, num_groups=2, activation="relu"))(x[:, None])
    torch.testing.assert_close(mapped[:, 0], F.group_norm(x, 2).relu())


@pytest.mark.parametrize("kind", KINDS)
def test_tuning_leaves_the_statistics_alone(kind):
    op, given = norm(kind, torch.randn(4, 4, 6, requires_grad=True), activation="silu")
    with fusedact.record() as calls:
        getattr(fusedact, op)(**given)
    before = copied(given)
    fusedact.tune(calls)
    assert "tune" in fusedact.should_fuse(1, "silu", calls[0].problem).reason
    assert all(torch.equal(given[name], before[name]) for name in RUNNING if name in given)


@pytest.mark.parametrize(
    ("kind", "wrong", "error", "message"),
    [
        ("training", {"input": torch.ones(1, 4, 1)}, ValueError, r"more than 1 value per channel.*\(1, 4, 1\)"),
        ("training", {"input": torch.ones(4)}, ValueError, r"input of shape \(4,\) must be \(batch, channels"),
        ("training", {"input": [1.0]}, TypeError, "input must be a tensor, got list"),
        ("training", {"weight": torch.ones(1)}, ValueError, r"weight of shape \(1,\) must have one value.*\(3, 4, 5\)"),
        ("training", {"weight": 2.0}, TypeError, "weight must be a tensor, got float"),
        ("training", {"running_var": torch.ones(5)}, ValueError, r"running_var of shape \(5,\)"),
        ("training", {"running_var": None}, ValueError, "must both be given, or both be None"),
        ("training", {"running_var": torch.ones(4, requires_grad=True)}, ValueError, "cannot have gradients"),
        (
            "training",
            {"residual": torch.ones(3, 4, 6)},
            ValueError,
            r"residual of shape \(3, 4, 6\) does not broadcast",
        ),
        ("training", {"output_scale": torch.ones(5)}, ValueError, r"output_scale of shape \(5,\) does not broadcast"),
        ("training", {"activation": "prelu"}, ValueError, "needs prelu_weight"),
        ("training", {"eps": 0}, ValueError, "eps must be positive"),
        ("training", {"momentum": None}, TypeError, "momentum must be a number, got None"),
        ("training", {"training": "no"}, TypeError, "training must be True or False"),
        (
            "training",
            {"input": torch.ones(3, 4).half(), "bias": torch.ones(4).half()},
            TypeError,
            "bias is torch.float16, running_mean is torch.float32.*same dtype",
        ),
        ("eval", dict.fromkeys(RUNNING), ValueError, "are needed unless training is True"),
        ("groups", {"num_groups": 3}, ValueError, r"input \(3, 4, 5\) do not make 3 equal groups"),
        ("groups", {"num_groups": 0}, ValueError, "do not make 0 equal groups"),
        ("groups", {"input": torch.ones(1, 4, 0)}, ValueError, r"only the batch may be empty.*\(1, 4, 0\)"),
        ("groups", {"num_groups": 2.0}, TypeError, "num_groups must be an integer"),
        ("groups", {"input": torch.ones(1, 4), "num_groups": 4}, ValueError, r"input \(1, 4\) has only 1 value"),
    ],
)
def test_an_error_names_its_cause_and_leaves_the_statistics(kind, wrong, error, message):
    op, given = norm(kind, torch.randn(3, 4, 5))
    before = copied(given)
    with pytest.raises(error, match=message) as raised:
        getattr(fusedact, op)(**given | wrong)
    assert isinstance(raised.value, ArgumentError)
    assert all(torch.equal(given[name], before[name]) for name in RUNNING if name in given)
