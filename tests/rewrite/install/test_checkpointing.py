"""A checkpoint repeats no more matmuls with fusion than without, in the ordinary and in the selective kind."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import flop_registry

import fusedact
from fusedact.bench.accuracy import launched_kernels
from fusedact.rewrite.loss.calls import with_fused_loss
from tests.rewrite.compare import (
    BFLOAT16,
    TOLERANCE,
    Gated,
    assert_same,
    compile_and_list,
    layer,
    mlp,
    net,
    on_routes,
    results,
    trained,
    twins,
)

aten = torch.ops.aten
PRODUCTS = [aten.mm.default, aten.addmm.default, aten.convolution.default]
ACTIVATIONS = [aten.relu.default, aten.silu.default]


def all_but_activations(context, op, *args, **kwargs):
    repeated = op in ACTIVATIONS or op == aten.add_.Tensor  # PyTorch cannot keep BatchNorm's count of batches
    return CheckpointPolicy.PREFER_RECOMPUTE if repeated else CheckpointPolicy.MUST_SAVE


KINDS = {
    "reentrant": {"use_reentrant": True},
    "ordinary": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, PRODUCTS)},
}


def skip(block):
    return net(lambda self, x: x + self.block(x), block=block)


def layer_scale():
    return net(lambda self, x: x + self.gamma * self.block(x), block=mlp(), gamma=nn.Parameter(torch.randn(8)))


def convolution():
    conv = nn.Conv1d(4, 4, 3, padding=1)
    return net(lambda self, x: x + 0.5 * self.conv(x), conv=conv)


def only_training(prefix, model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(prefix))
    return model


REGIONS = {
    "mlp": mlp,
    "mlp with relu": lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)),
    "gated, with a residual": lambda: skip(Gated()),
    "two blocks": lambda: nn.Sequential(skip(mlp()), skip(Gated())),
    "layer scale": layer_scale,
    "a frozen down projection": lambda: only_training("gate", Gated()),
    "a layer with an activation": lambda: layer(nn.GELU()),
    "a layer without an activation": lambda: net(lambda self, x: x + 0.5 * self.fc(x), fc=nn.Linear(8, 8)),
    "a convolution without an activation": convolution,
}


def checkpointed(region, **how):
    return net(lambda self, x: checkpoint(self.region, x, **how), region=region)


class Flops(TorchDispatchMode):
    """FlopCounterMode's count without its global module hooks, under which `fuse` would stand aside."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if formula := flop_registry.get(op.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


def step(model):
    """The gradients of one training step, its FLOPs, and the fused calls."""
    x = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with Flops() as flops, fusedact.record() as calls:
        model(x).square().sum().backward()
    return [x.grad, *[parameter.grad for parameter in model.parameters()]], flops.total, calls


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("region", REGIONS)
def test_a_step_has_eagers_flops(region, kind):
    fused, plain = twins(checkpointed(REGIONS[region](), **KINDS[kind]))
    (gradients, flops, calls), (expected, eagers_flops, _) = step(fused), step(plain)
    assert_close(gradients, expected, **TOLERANCE)
    assert flops == eagers_flops
    if kind == "selective":  # only the gating, which has no product, stays fused
        assert calls and all((call.route == "library") == (call.op == "gated_activation") for call in calls)
    else:
        assert {call.route for call in calls} == {"library"}


@pytest.mark.filterwarnings("ignore:.*no longer fused")
@pytest.mark.parametrize("hooked", ["forward", "backward"])
@pytest.mark.parametrize("layer_name", ["region.0.block.1", "region.1.block.act", "region.1.block"])
def test_a_hook_that_comes_or_goes_before_backward(hooked, layer_name):
    x, gradients = torch.randn(4, 8, requires_grad=True), []
    with fusedact.record() as calls:
        for model in twins(checkpointed(REGIONS["two blocks"](), use_reentrant=False)):
            hook = partial(model.get_submodule(layer_name).register_forward_hook, lambda *_: None)
            with hook() if hooked == "forward" else contextlib.nullcontext():
                loss = model(x).square().sum()
            with hook() if hooked == "backward" else contextlib.nullcontext():
                loss = loss + model(x).sum()
                gradients.append(torch.autograd.grad(loss, [x, *model.parameters()]))
    assert_close(*gradients, **TOLERANCE)
    assert calls


def test_each_half_of_a_block_agrees_with_its_fake():
    halves = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.fusedact.block_half.default:
                halves.append(tree_map_only(torch.Tensor, torch.Tensor.detach, args))
            return op(*args, **kwargs or {})

    model = fusedact.fuse(checkpointed(REGIONS["two blocks"](), use_reentrant=False))
    with Spy():
        model(torch.randn(4, 8, requires_grad=True)).sum().backward()
    assert len(halves) == 3  # the second block's last layer is skipped
    for args in halves:
        torch.library.opcheck(
            torch.ops.fusedact.block_half.default, args, test_utils=["test_schema", "test_faketensor"]
        )


@pytest.mark.parametrize("route", ["triton"], indirect=True)
@pytest.mark.parametrize(("region", "products"), [("gated, with a residual", 2), ("a layer without an activation", 1)])
def test_the_last_kernel_is_not_launched_again(region, products):
    """Without a dispatch mode, a call takes another way to its kernels than in the test above."""

    def matmuls(model):
        y = model(torch.randn(4, 8, requires_grad=True))
        with launched_kernels() as kernels:
            y.sum().backward()
        return kernels["matmul_pointer"]

    model = fusedact.fuse(REGIONS[region]())
    assert matmuls(checkpointed(model, use_reentrant=True)) == matmuls(model) + products
    assert matmuls(checkpointed(model, use_reentrant=False)) == matmuls(model) + products - 1


@on_routes("library", "triton")
@pytest.mark.parametrize("region", ["two blocks", "a layer without an activation"])
def test_a_region_that_takes_gradients_inside_is_recomputed_with_them(region):
    def force(self, x):
        (gradient,) = torch.autograd.grad(self.energy(x).square().sum(), x, create_graph=True)
        return gradient.sin()

    model = checkpointed(net(force, energy=REGIONS[region]()), use_reentrant=False)
    assert assert_same(*twins(model), torch.randn(2, 4, 8))


@pytest.mark.parametrize("kind", ["ordinary", "selective"])
def test_autocast(kind):
    fused, plain = twins(checkpointed(REGIONS["two blocks"](), **KINDS[kind]))
    x = torch.randn(2, 4, 8) / 4
    with torch.autocast("cpu", torch.bfloat16), fusedact.record() as calls:
        assert_close(results(fused, x), results(plain, x), **BFLOAT16)
    assert "library" in [call.route for call in calls]


@pytest.mark.parametrize("training", [False, True])
def test_a_policy_that_keeps_all_but_the_activations(training):
    region = trained(nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU())).train(training)
    contexts = partial(create_selective_checkpoint_contexts, all_but_activations)
    fused, plain = twins(checkpointed(region, use_reentrant=False, context_fn=contexts))
    (gradients, flops, calls), (expected, eagers_flops, _) = step(fused), step(plain)
    assert_close([gradients, *fused.buffers()], [expected, *plain.buffers()], **TOLERANCE)
    assert flops == eagers_flops and calls


@pytest.mark.parametrize("kept", [[], [aten.native_batch_norm.default]], ids=["repeated", "kept"])
def test_a_policy_decides_how_often_the_statistics_move(kept):
    contexts = partial(create_selective_checkpoint_contexts, kept)
    region = nn.Sequential(nn.BatchNorm1d(4), nn.SiLU())
    fused, plain = twins(checkpointed(region, use_reentrant=False, context_fn=contexts))
    (gradients, _, calls), (expected, *_) = step(fused), step(plain)
    assert_close([gradients, *fused.buffers()], [expected, *plain.buffers()], **TOLERANCE)
    assert calls[0].op == "batch_norm"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordinary", "selective"])
@pytest.mark.parametrize("calls_our_ops", [False, True])
def test_compiled_code_repeats_as_much_as_without_fusion(kind, calls_our_ops):
    torch.compiler.reset()
    plain = checkpointed(REGIONS["two blocks"](), **KINDS[kind])
    ours = checkpointed(REGIONS["two blocks"](), **KINDS[kind])
    ours.load_state_dict(plain.state_dict())
    if calls_our_ops:
        first, second = (each.block for each in ours.region)
        ours.region[0].block = fusedact.nn.FusedMLP(8, 16, activation="gelu")
        ours.region[0].block.fc1, _, ours.region[0].block.fc2 = first
        ours.region[1].block = gated = fusedact.nn.FusedGatedMLP(8, 16)
        gated.gate_proj, gated.up_proj, gated.down_proj = second.gate, second.up, second.down
    compiled, graphs = compile_and_list(ours, fullgraph=True)
    x, outcomes = torch.randn(2, 4, 8, requires_grad=True), []
    for model in (compiled, torch.compile(plain, backend="aot_eager", fullgraph=True)):
        loss = model(x).square().sum()
        with Flops() as flops:
            outcomes.append((torch.autograd.grad(loss, [x, *model.parameters()]), flops))
    (gradients, flops), (expected, plain_flops) = outcomes
    assert_close(gradients, expected, **TOLERANCE)
    assert flops.total == plain_flops.total > 0
    (ops,) = graphs
    assert ops.count("gated_activation") == 1 and ops.count("linear") == (5 if kind == "ordinary" else 0)


@pytest.mark.parametrize("routes", [("library", "auto"), ("auto", "library"), ("library", "unfused")], ids="-".join)
@pytest.mark.parametrize("kind", ["chain", "expression"])
def test_the_route_changes_before_backward(x, kind, routes):
    fused, plain = twins(layer(nn.GELU()))
    weight = fused[0].weight
    region = (
        fused
        if kind == "chain"
        else lambda x: fusedact.linear(x, weight, fused[0].bias, activation=lambda z: z * z.sin())
    )
    z = plain[0](x)
    (plain[1](z) if kind == "chain" else z * z.sin()).sum().backward()
    with fusedact.options(route=routes[0]):
        y = checkpoint(region, x, use_reentrant=False)
    with fusedact.options(route=routes[1]):
        y.sum().backward()
    assert_close(weight.grad, plain[0].weight.grad)


BORROWERS = {
    "rms_norm": lambda h, w: fusedact.rms_norm(h, (8,), w[0]),
    "lora_linear": lambda h, w: fusedact.lora_linear(h, w.detach(), None, w[:2].float(), w[:, :2].float()),
    "cross_entropy": lambda h, w: with_fused_loss(nn.functional.cross_entropy, h, torch.arange(5)),
}


@pytest.mark.parametrize("op", BORROWERS)
def test_a_region_overwrites_an_input_of_which_pytorch_keeps_only_a_copy(x, op):
    call, weight = BORROWERS[op], torch.randn(8, 8).bfloat16().requires_grad_()

    def region(add):
        h = x.bfloat16() @ weight
        return add(h, call(h, weight)).sin().sum()

    with fusedact.record() as calls:
        edited = checkpoint(region, torch.Tensor.add_, use_reentrant=False)
    assert [(call.op, call.route) for call in calls] == [(op, "library")]
    assert_close(torch.autograd.grad(edited, weight), torch.autograd.grad(region(torch.add), weight))
