"""A trial runs on a small problem like the caller's, and passes every correct kernel. These kernels are interpreted."""

import itertools

import pytest
import torch

import fusedact
from fusedact.activations import TABLE
from fusedact.backends import listing
from fusedact.ir import LINEAR, RESULT
from fusedact.ir.layout import Layout
from fusedact.ops.matmul import LINEAR_OP
from fusedact.ops.norm import GroupNorm
from fusedact.ops.pointwise import BIAS_ACTIVATION
from fusedact.policy import samples, trials
from fusedact.policy.decision import gpu_for
from fusedact.policy.shrinking import ladder, resized
from tests.support.harness import DTYPES


def problem_of(op, *operands, **keywords):
    with fusedact.options(route="unfused"), fusedact.record() as calls:
        getattr(fusedact, op)(*operands, **keywords)
    return calls[0].problem


def planned(op, **shapes):
    """A problem in float32 that has no tensors. Images are in channels_last."""
    layouts = {
        name: Layout.dense(x, torch.float32, [0, 2, 3, 1] if len(x) == 4 else None) for name, x in shapes.items()
    }
    return op.problem(LINEAR, op.arrange(**layouts), [False] * len(op.operands), torch.device("cpu"), False)


def test_the_ladder_climbs_from_several_tiles_to_the_problem_itself():
    problem = planned(LINEAR_OP, input=(8, 1024, 776), weight=(3076, 776), bias=(3076,), residual=(8, 1024, 3076))
    rungs = list(ladder(problem))
    assert rungs[-1] == problem
    assert {name: layout.shape for name, layout in rungs[0].operands.items()} == {
        "input": (8, 48, 264),
        "weight": (260, 264),
        "bias": (260,),
        "residual": (8, 48, 260),
    }
    sizes = [rung.result.numel for rung in rungs]
    assert all(small < large < 3.1 * small for small, large in itertools.pairwise(sizes))


def test_a_batch_shrinks_apart_from_channels_of_the_same_count():
    op, images = problem_of("conv2d", torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3), padding=1).op, (64, 64, 56, 56)
    smallest, *_ = ladder(planned(op, input=images, weight=(64, 64, 3, 3), residual=images))
    assert smallest.operands["input"] == smallest.operands["residual"] == smallest.result
    assert smallest.result == Layout.dense((16, 64, 8, 8), torch.float32, [0, 2, 3, 1])


def test_a_problem_of_one_tile_is_first_tried_with_more_rows():
    taller, own = ladder(planned(BIAS_ACTIVATION, input=(16, 24), bias=(24,)))
    assert (taller.result.shape, own.result.shape) == ((400, 24), (16, 24))


@pytest.mark.parametrize(
    ("strides", "expected"),
    [
        ((64, 1), (16, 1)),
        ((1, 32), (1, 8)),
        ((128, 1), (32, 1)),
        ((65, 1), (17, 1)),
        ((0, 2), (0, 2)),
        ((0, 0), (0, 0)),
    ],
)
def test_a_resized_layout_keeps_its_order_gaps_and_broadcasts(strides, expected):
    layout = Layout((32, 64), strides, torch.float16, aligned=False)
    assert resized(layout, (8, 16)) == Layout((8, 16), expected, torch.float16, aligned=False)


def test_a_sample_has_its_problems_layouts_in_every_dtype():
    x = torch.ones(6, 21, dtype=torch.bfloat16)[:, 1::2]
    problem = problem_of("linear", x, x, x[:1, :1].expand(6, 6), scale=0.5)
    sample = samples.draw(problem, samples.EXACT)
    for each in (sample, sample.to(torch.float32)):
        assert [tensor if tensor is None else Layout.of(tensor) for tensor in each.arguments()] == [
            *each.problem.layouts
        ]
    assert torch.equal(sample.to(torch.float32).named["input"], sample.named["input"].float())


def problems(activation, dtype, device):
    def ones(*shape, dtype=dtype, grad=True):
        return torch.ones(shape, dtype=dtype, device=device, requires_grad=grad)

    plain = {"activation": activation}
    sloped = plain | ({"prelu_weight": ones(1)} if activation == "prelu" else {})
    running, images = [ones(6, dtype=torch.float32, grad=False) for _ in range(2)], ones(3, 6, 3, 3)
    affine = [ones(6, dtype=torch.float32) for _ in range(2)]
    calls = {
        "pass": lambda: problem_of("bias_activation", ones(24, 20), ones(20), **sloped),
        "linear": lambda: problem_of("linear", ones(24, 40), ones(20, 40), ones(20), scale=ones(20), **sloped),
        "scaled": lambda: problem_of("linear", ones(24, 9), ones(20, 9), output_scale=ones(1), **sloped),
        "batch": lambda: problem_of("batch_norm", images, *running, *affine, True, **sloped),
        "shortcut": lambda: problem_of("batch_norm", images, *running, *affine, True, residual=images, **sloped),
        "eval": lambda: problem_of("batch_norm", images, *running, *affine, residual=images, **sloped),
        "group": lambda: problem_of("group_norm", images, 3, **sloped),
        "convolution": lambda: problem_of("conv2d", images, ones(6, 6, 3, 3), ones(6), padding=1, **sloped),
        "depthwise": lambda: problem_of("depthwise_conv2d", images, ones(6, 1, 3, 3), ones(6), padding=1, **sloped),
    }
    if activation != "prelu":
        x, up, down = ones(24, 16), ones(32, 16), ones(16, 32)
        calls["mlp"] = lambda: problem_of("mlp", x, up, ones(32), down, ones(16), **plain)
        calls["gated"] = lambda: problem_of("gated_mlp", x, up, up, down, **plain)
        calls["gating"] = lambda: problem_of("gated_activation", x, x, **plain)
    return calls


def assert_pass(problem, broadcast=False):
    """The trials of the problem itself, with as much of it as can be in our kernels."""
    gpu = gpu_for(problem)
    forward = next(listing.forwards(problem, "triton", gpu))
    *_, backward = [each for each in listing.backwards(problem, forward.name, gpu) if each.name.passes == "triton"]
    layouts = problem.operands | problem.written
    saved = {name: layouts[name].empty(problem.device) for name in problem.op.saved(problem)}
    dy = problem.result.empty(problem.device)
    dy = dy.new_ones(()).expand_as(dy) if broadcast else dy
    with torch.no_grad():
        *_, of_forward = trials.of_forward([problem], lambda _: forward.plan())
        *_, of_backward = trials.of_backward(problem, lambda _: backward.plan(), saved, {RESULT: dy})
        assert (of_forward.fault(), of_backward.fault()) == (None, None), problem


@pytest.mark.parametrize(("activation", "dtype"), [("relu6", torch.bfloat16), ("log", torch.float32)], ids=str)
def test_the_kernels_of_every_op_pass(triton, activation, dtype):
    for make in problems(activation, dtype, triton.device).values():
        triton.launches.clear()
        assert_pass(make())
        assert triton.launches


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_that_cancel_are_no_fault(triton, dtype):
    for kind in ("batch", "group"):
        assert_pass(problems(None, dtype, triton.device)[kind](), broadcast=True)


@pytest.mark.slow
@pytest.mark.parametrize("activation", TABLE)
def test_the_kernels_of_every_activation_pass(triton, activation):
    for dtype, kind in zip(DTYPES, ("batch", "pass", "shortcut")):
        assert_pass(problems(activation, dtype, triton.device)[kind]())


def test_a_float32_group_norm_under_a_gpus_autocast_can_be_checked():
    op = GroupNorm(spatial_dims=2, groups=2, widens=True)
    problem = planned(op, input=(2, 4, 3, 5), weight=(4,), bias=(4,))

    def scaled(factor):
        return lambda sample: {RESULT: op.unfused(problem)(*sample.arguments()) * factor}

    assert list(trials.faults(problem, {"right": scaled(1), "wrong": scaled(1.01)})) == ["wrong"]
