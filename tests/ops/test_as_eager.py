"""What a caller may do with PyTorch's results, operands and gradients, it may do with every op's, on every route."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.backends.candidate import Name
from fusedact.ops.table import OPS
from fusedact.policy.cache import imposing
from fusedact.triton_kernels.common.launch import Launch
from fusedact.tuning.candidates import candidates
from tests.support.calls import CALLS, arguments, every_op, leaves, ours, plain
from tests.support.harness import DOMAINS, UNPARAMETERISED

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
AFTER_ACTIVATION = ("output_scale", "output_residual")
on_the_library_route = pytest.mark.parametrize("world", ["library"], indirect=True)


def test_every_op_has_a_call():
    assert CALLS.keys() == OPS.keys() - {"cross_entropy"}  # only `fuse` calls it, and it has no epilogue


@every_op
@pytest.mark.parametrize("stages", [{"activation": "silu"}, {"activation": None, "without": ["output_scale"]}], ids=str)
def test_gradients_accumulate_over_two_passes(world, op, stages):
    mine, theirs = (arguments(op, world.device, **stages) for _ in range(2))
    for _ in range(2):
        with world.on_route():
            ours(op)(**mine).square().sum().backward()
        plain(op)(**theirs).square().sum().backward()
    gradients = {name: leaf.grad for name, leaf in leaves(mine).items()}
    assert_close(gradients, {name: leaf.grad for name, leaf in leaves(theirs).items()}, **TOLERANCE)
    assert len({gradient.untyped_storage() for gradient in gradients.values()}) == len(gradients)


@pytest.mark.parametrize("shape", [(4, 1, 1), (2, 4, 3, 3)])
def test_operands_with_one_value_for_each_channel_get_gradients_of_their_own(fused, shape):
    x, weight = fused.randn(*shape), fused.randn(4, 4, 1, 1)
    operands = {name: fused.randn(4, grad=True) for name in ("bias", "residual", "output_residual")}
    for _ in range(2):
        (fusedact.conv2d(x, weight, **operands) * 1).sum().backward()
    assert all(operand.grad.eq(2 * x.numel() / 4).all() for operand in operands.values())


def gradients_after_an_edit(function, keywords, edited, *, checkpointed):
    """The gradients, where the result or an operand is overwritten after the call. None if autograd refuses that."""

    def step():
        given = keywords | {name: leaf.clone() for name, leaf in leaves(keywords).items()}
        y = function(**given)
        (y if edited == "result" else given[edited]).neg_()
        return y.sin()

    y = checkpoint(step, use_reentrant=False) if checkpointed else step()
    try:
        return torch.autograd.grad(y.sum(), list(leaves(keywords).values()))
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


def assert_takes_the_same_edits(world, op, keywords, names):
    for edited in names:
        expected = gradients_after_an_edit(plain(op), keywords, edited, checkpointed=False)
        for checkpointed in (False, True) if expected is not None else ():
            with world.on_route():
                got = gradients_after_an_edit(ours(op), keywords, edited, checkpointed=checkpointed)
            assert got is not None, edited
            assert_close(got, expected, **TOLERANCE, msg=lambda text, edited=edited: f"{edited}: {text}")


@every_op
def test_the_result_may_be_edited(world, op):
    keywords = arguments(op, world.device, activation="elu", without=AFTER_ACTIVATION)
    assert_takes_the_same_edits(world, op, keywords, ["result"])


@on_the_library_route
@every_op
@pytest.mark.parametrize("activation", ["neg", "relu", "silu"])
@pytest.mark.parametrize("without", [(), ("residual", *AFTER_ACTIVATION)], ids=["whole", "short"])
def test_each_operand_may_be_edited_where_pytorch_allows(world, op, activation, without):
    keywords = arguments(op, activation=activation, without=without)
    assert_takes_the_same_edits(world, op, keywords, ["result", *leaves(keywords)])


@on_the_library_route
@pytest.mark.parametrize("activation", [name for name in UNPARAMETERISED if name != "linear"])
def test_every_activation_takes_the_edits_that_pytorchs_does(world, activation):
    centre, spread = DOMAINS.get(activation, (0, 1))
    z = (centre + spread * torch.randn(3, 4)).requires_grad_()
    for op, keywords in [("apply_activation", {"x": z}), ("gated_activation", {"gate": z, "up": z.detach() + 1})]:
        assert_takes_the_same_edits(world, op, keywords | {"activation": activation}, ["result", *leaves(keywords)])


@pytest.mark.parametrize("module", [nn.LeakyReLU, nn.ELU, nn.SELU])
def test_an_in_place_module_keeps_only_its_output_as_in_pytorch(fused, module):
    y = fusedact.linear(fused.randn(3, 4), fused.randn(5, 4, grad=True), activation=module(inplace=True))
    assert [tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor.shape == y.shape] == [y.data_ptr()]


@pytest.mark.parametrize("stage", ["residual", "output_residual"])
def test_a_checkpoint_repeats_no_norm_that_pytorchs_does_not(fused, stage):
    x, skip, means = fused.randn(3, 4, 5) + 3, fused.randn(3, 4, 5, grad=True), []
    for norm in fusedact.batch_norm, plain("batch_norm"):
        mean, variance = fused.tensor([0.0] * 4), fused.tensor([1.0] * 4)
        call = lambda skip: norm(x, mean, variance, training=True, **{stage: skip.sin()})  # noqa: B023, E731
        checkpoint(call, skip, use_reentrant=False).sum().backward()
        means.append(mean)
    assert_close(*means)


def permuted(tensor, order):
    """The same values, with the dimensions in this order in memory."""
    return torch.empty_permuted(tensor.shape, order, device=tensor.device).copy_(tensor.detach())


def orders(rank):
    channels_last = (0, *range(2, rank), 1)
    return dict.fromkeys([tuple(range(rank)), channels_last, tuple(reversed(range(rank)))])


def pytorchs(op):
    """`plain(op)`, without the copy that the harness makes for GroupNorm."""
    if op != "group_norm":
        return plain(op)
    return lambda input, num_groups, activation, **affine: F.silu(F.group_norm(input, num_groups, **affine))


@every_op
@torch.no_grad()
def test_the_result_has_eagers_strides(world, op):
    keywords = arguments(op, world.device, activation="silu", without=("scale", "residual", *AFTER_ACTIVATION))
    name, input = next(iter(leaves(keywords).items()))
    has_batch = op.startswith(("conv", "depthwise"))
    for order, batch in itertools.product(orders(input.dim()), [1, 2] if has_batch else [len(input)]):
        given = keywords | {name: permuted(input[:batch], order)}
        with world.on_route():
            assert ours(op)(**given).stride() == pytorchs(op)(**given).stride(), (order, batch)


@pytest.mark.parametrize(
    ("op", "input", "weight"),
    [
        ("conv1d", lambda: torch.randn(2, 50, 1).transpose(1, 2), (8, 1, 3)),
        ("conv2d", lambda: torch.randn(2, 5, 5, 1).permute(0, 3, 1, 2), (8, 1, 3, 3)),
        ("conv3d", lambda: permuted(torch.randn(1, 4, 4, 6, 6), (0, 2, 3, 4, 1)), (8, 4, 3, 3, 3)),
        ("conv3d", lambda: permuted(torch.randn(2, 4, 4, 6, 6), (0, 2, 3, 4, 1)), (8, 4, 3, 3, 3)),
        ("conv3d", lambda: permuted(torch.randn(2, 4, 4, 6, 6), (0, 2, 3, 4, 1)), (8, 4, 1, 1, 1)),
    ],
)
def test_every_candidate_has_eagers_strides_where_pytorch_picks_by_size(op, input, weight):
    keywords = {"input": input(), "weight": torch.randn(weight), "bias": torch.randn(8), "activation": "tanh"}
    with fusedact.record() as calls:
        expected = plain(op)(**keywords)
        ours(op)(**keywords)
    for name in [Name("library"), *candidates(calls[0].problem)]:
        with imposing(name), fusedact.record() as tuned:
            y = ours(op)(**keywords)
        assert tuned[0].route == "library" and y.stride() == expected.stride(), name
        assert_close(y, expected, **TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_on_cuda_has_eagers_strides(dtype):
    with FakeTensorMode():
        series = torch.empty_permuted((2, 8, 5), (0, 2, 1), device="cuda", dtype=torch.bfloat16)
        for affine in [], [torch.empty(8, device="cuda")] * 2:  # cuDNN, which would make it contiguous, has no bfloat16
            y = fusedact.batch_norm(series, None, None, *affine, training=True, activation="relu")
            assert y.stride() == series.stride()
        images = torch.empty(2, 8, 5, 5, device="cuda", dtype=dtype, memory_format=torch.channels_last)
        assert fusedact.group_norm(images, 2, activation="silu").stride() == F.group_norm(images, 2).stride()


@every_op
@pytest.mark.parametrize("backward", [False, True])
def test_memory_is_freed_without_the_collector(world, op, backward, monkeypatch):
    if world.device == "cpu":  # Triton's interpreter keeps a launch's tensors in cycles of its own
        monkeypatch.setattr(Launch, "__call__", lambda *_: None)

    def step():
        keywords = arguments(op, world.device, activation="relu", without=AFTER_ACTIVATION)
        y = ours(op)(**keywords)
        if backward:
            y.sum().backward()
        return weakref.ref(y), [StorageWeakRef(each.untyped_storage()) for each in (y, *leaves(keywords).values())]

    gc.disable()
    try:
        result, memory = step()
        assert result() is None and all(each.expired() for each in memory)
    finally:
        gc.enable()
