"""conv1d, conv3d and the transposed convolutions. test_convolution.py covers conv2d, whose kernels they share."""

import math
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fusedact
from tests.support.harness import DTYPES, World, assert_accurate, random_epilogue, reference, strided

OPS = ["conv1d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]
KINDS = ["dense", "grouped", "depthwise", "1x1"]
SEQUENCE = ["sequence_kernel", "pointwise_kernel", "sequence_kernel", "sequence_weight_kernel"]
ROUNDS = int(os.environ.get("FUSEDACT_TEST_ROUNDS", "1"))  # how many geometries of each op and kind


def axes_of(op):
    return int(op[-2])


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def laid_out(rng, shape, dtype, spread=1.0):
    if rng.random() < 0.3:
        return strided(rng, shape, dtype, spread)
    tensor = (torch.randn(shape) * spread).to(dtype)
    return channels_last(tensor) if rng.random() < 0.5 else tensor


def random_call(rng, op, kind):
    axes, transposed, dtype = axes_of(op), "transpose" in op, rng.choice(DTYPES)

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(axes))

    groups = {"grouped": rng.choice([2, 3]), "depthwise": rng.choice([3, 8, 20])}.get(kind, 1)
    inner, outer = (1, rng.choice([1, 1, 2])) if kind == "depthwise" else rng.sample([2, 3, 8, 24], 2)
    taps = each(1) if kind == "1x1" else (rng.choice([2, 3, 5]), *each(1, 2, 3)[1:])
    stride, dilation = each(1) if kind == "1x1" and transposed else each(1, 2, 3), each(1, 2, 3)
    extents = [(count - 1) * step + 1 for count, step in zip(taps, dilation)]
    sizes = each(1, 2, 5) if axes > 1 else each(1, 6, 40, 75)
    arguments = {"stride": stride, "dilation": dilation, "groups": groups}
    if not transposed:
        sizes = [size + extent - 1 for size, extent in zip(sizes, extents)]
    if kind != "1x1" and transposed:
        arguments["padding"] = tuple(rng.randrange((extent + 1) // 2) for extent in extents)
        arguments["output_padding"] = tuple(rng.randrange(max(limits)) for limits in zip(stride, dilation))
    elif kind != "1x1":
        arguments["padding"] = rng.choice([each(0, 1, 2), tuple(zip(each(0, 1, 3), each(0, 2, 4)))])
    channels = (groups * inner, outer) if transposed else (groups * outer, inner)
    arguments["input"] = laid_out(rng, [*rng.choice([(), (1,), (2,), (3,)]), groups * inner, *sizes], dtype)
    arguments["weight"] = laid_out(rng, [*channels, *taps], dtype, (inner * math.prod(taps)) ** -0.5)
    return arguments | random_epilogue(rng, reference(op)(**arguments).shape, dtype, least_rank=2)


@pytest.mark.parametrize("round", range(ROUNDS))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("op", OPS)
def test_random_geometry(fused, op, kind, round):
    rng = random.Random(f"{op} {kind} {round} {fused.route}")
    arguments = random_call(rng, op, kind)
    fused.check(op, arguments, frozen=[key for key in arguments if rng.random() < 0.15])
    if fused.route == "triton":
        on_conv2d_kernels = "depthwise_kernel" if kind == "depthwise" else "convolution_kernel"
        expected = "matmul" if kind == "1x1" else on_conv2d_kernels if op == "conv1d" else "pointwise_kernel"
        assert re.sub("sliding|sequence", "depthwise", fused.launches[0]).startswith(expected)


@pytest.mark.parametrize("route", ["library", "unfused"])
@pytest.mark.parametrize("op", OPS)
def test_many_geometries_on_a_cpu(op, route):
    world = World(route, "cpu", False, [])
    for seed in range(12 * ROUNDS):
        rng = random.Random(f"{op} {seed}")
        with fusedact.options(route=route):
            world.check(op, random_call(rng, op, KINDS[seed % len(KINDS)]))


def small_call(op, device="cpu", groups=1, taps=3):
    """Four channels in and six out."""
    axes = axes_of(op)
    channels = (4, 6 // groups) if "transpose" in op else (6, 4 // groups)
    return torch.randn(2, 4, *[5, 4, 3][:axes], device=device), torch.randn(*channels, *[taps] * axes, device=device)


@pytest.mark.parametrize("op", OPS)
def test_every_vector_is_per_channel(fused, op):
    x, weight = small_call(op, groups=2)
    names = "bias", "scale", "residual", "prelu_weight", "output_scale", "output_residual"
    vectors = {name: torch.randn(6) for name in names}
    fused.check(op, {"input": x, "weight": weight / 4, "groups": 2, "activation": "prelu", **vectors})


@pytest.mark.parametrize("op", OPS)
def test_a_scale_is_folded_into_a_grouped_weight(op):
    _, weight = small_call(op, groups=2, taps=2)
    x, scale = torch.randn(16, 4, *[5] * axes_of(op)), torch.randn(6)
    expected = reference(op)(x, weight, groups=2, scale=scale)
    with fusedact.options(route="library"), fusedact.record() as calls:
        torch.testing.assert_close(getattr(fusedact, op)(x, weight, groups=2, scale=scale), expected)
    assert calls[0].reason.endswith("PyTorch's kernel")  # with no pass after it


@pytest.mark.parametrize("op", OPS)
def test_one_infinite_scale_is_not_folded_into_the_weight(op):
    # Sums of small integers are exact, so that both sides find the same zeros, which an infinite scale makes NaN.
    x, weight = torch.randn(16, 4, *[5] * axes_of(op)).round(), small_call(op, taps=2)[1].round()
    scale = torch.tensor([1, math.inf, 3, 4, 5, 6])
    with fusedact.options(route="library"):
        got = getattr(fusedact, op)(x, weight, scale=scale)
    torch.testing.assert_close(got, reference(op)(x, weight, scale=scale), equal_nan=True)


@pytest.mark.parametrize("route", ["library", "unfused"])
@pytest.mark.parametrize("op", OPS)
def test_a_strided_1x1_filter_with_few_channels(op, route):
    """For images, PyTorch's own weight gradient is wrong or crashes, in oneDNN. In float64 it uses another kernel."""
    axes = axes_of(op)
    for few, size in [(2, 7), (3, 8), (5, 16), (12, 7)]:
        x = channels_last(torch.randn(3, 16 if "transpose" in op else few, *[size] * axes))
        tensors = [t.requires_grad_() for t in (x, channels_last(torch.randn(16, few, *[1] * axes)))]
        bias = torch.randn(few if "transpose" in op else 16, requires_grad=True)
        with fusedact.options(route=route):
            y = getattr(fusedact, op)(*tensors, bias, stride=2)
        exact, dy = getattr(F, op)(*[t.double() for t in (*tensors, bias)], stride=2), torch.randn_like(y)
        assert y.stride() == getattr(F, op)(*tensors, stride=2).stride()
        torch.testing.assert_close(y, exact.float())
        for got, expected in zip(*[torch.autograd.grad(z, [*tensors, bias], dy.to(z)) for z in (y, exact)]):
            assert_accurate(got, expected.double(), expected, torch.float32)


@pytest.mark.parametrize("groups", [1, 4])
def test_conv1d_reads_a_transposed_sequence_where_it_lies(triton, groups):
    x, weight = triton.randn(2, 19, 4).transpose(1, 2), triton.randn(4, 4 // groups, 3)
    with torch.profiler.profile() as profile, triton.on_route():
        y = fusedact.conv1d(x, weight, padding=((2, 0),), groups=groups, activation="silu")
    assert triton.launches == ["convolution_kernel" if groups == 1 else "depthwise_kernel"]
    assert not {"aten::clone", "aten::constant_pad_nd", "aten::convolution"} & {e.name for e in profile.events()}
    expected = F.silu(F.conv1d(F.pad(x, (2, 0)), weight, groups=groups))
    torch.testing.assert_close(y, expected, check_stride=True)


@pytest.mark.parametrize("seed", range(6 * ROUNDS))
def test_random_geometry_on_the_sequence_kernels(triton, seed):
    rng = random.Random(seed)
    taps, dilation = [(31, 1), (4, 1), (3, 20), (5, 2), (2, 3), (9, 1)][seed % 6]
    dtype, channels, length = rng.choice(DTYPES), rng.choice([2, 3]), (taps - 1) * dilation + rng.choice([2, 37, 600])
    gap, batch = rng.choice([0, 3, 8]), rng.choice([(), (1,), (3,), (5,)])
    arguments = {
        "input": torch.randn(*batch, channels, gap + length).to(dtype)[..., gap:],
        "weight": (torch.randn(channels, 2, taps) * taps**-0.5).to(dtype)[:, :1],
        "padding": ((rng.choice([0, taps - 1, 11]), rng.choice([0, 1, 8])),),
        "dilation": dilation,
        "groups": channels,
    }
    arguments |= random_epilogue(rng, reference("conv1d")(**arguments).shape, dtype, least_rank=2)
    triton.check("conv1d", arguments | {"activation": arguments["activation"] or "tanh"}, kernels=SEQUENCE)


def test_a_long_sequence_shares_its_filter_gradient_among_programs(triton):
    arguments = {"input": torch.randn(3, 2, 1700), "weight": torch.randn(2, 1, 3), "groups": 2, "activation": "tanh"}
    triton.check("conv1d", arguments, kernels=SEQUENCE)


def test_an_infinite_sample_reaches_only_the_filter_gradients_that_read_it(triton):
    x, weight = triton.tensor([[1, 1, 1, 1, math.inf]] * 2), triton.randn(2, 1, 3, grad=True)
    fusedact.conv1d(x, weight, groups=2).backward(triton.tensor([[1, 1, 1]] * 2))
    assert triton.launches[-1] == SEQUENCE[-1] and weight.grad.tolist() == [[[3, 3, math.inf]]] * 2


@pytest.mark.parametrize("op", ["conv1d", "conv2d"])
def test_a_contiguous_weight_beside_a_channels_last_input(triton, op):
    x, weight = channels_last(torch.randn(2, 16, *[7] * axes_of(op))), torch.randn(6, 8, *[3] * axes_of(op)) / 5
    got, eager = triton.check(op, {"input": x, "weight": weight, "groups": 2, "activation": "tanh"})
    assert triton.launches[0] == "convolution_kernel" and got.stride() == eager.stride()


def test_a_channels_last_sequence_takes_the_sliding_kernels(triton):
    weight = torch.randn(8, 3, 1).transpose(1, 2)
    arguments = {"input": torch.randn(2, 21, 8).transpose(1, 2), "weight": weight, "groups": 8, "stride": 2}
    kernels = ["sliding_kernel", "pointwise_kernel", "sliding_kernel", "sliding_weight_kernel"]
    triton.check("conv1d", arguments | {"padding": 1, "activation": "tanh"}, kernels=kernels)


@pytest.mark.parametrize("formats", ["ii", "li", "il", "ll"])
@pytest.mark.parametrize("op", OPS)
def test_eagers_strides_from_the_op_and_its_fake(op, formats):
    x, weight = (channels_last(t) if letter == "l" else t for t, letter in zip(small_call(op), formats))
    eager = getattr(F, op)(x, weight).relu()
    with fusedact.options(route="library"):
        assert getattr(fusedact, op)(x, weight, activation="relu").stride() == eager.stride()
        with torch._subclasses.FakeTensorMode() as mode:
            fake = getattr(fusedact, op)(*map(mode.from_tensor, (x, weight)), activation="relu")
    assert fake.stride() == eager.stride()


@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch(world, op):
    x, weight = small_call(op, world.device)
    y = getattr(fusedact, op)(x[:0], weight.requires_grad_(), activation="gelu")
    y.sum().backward()
    assert y.shape == getattr(F, op)(x[:0], weight).shape and not weight.grad.any()


@pytest.mark.parametrize("op", OPS)
def test_double_backward_and_autocast(op):
    def penalty_gradient(function):
        x, weight = (t.clone().requires_grad_() for t in tensors)
        (dx,) = torch.autograd.grad(function(x, weight, stride=2, activation="tanh").sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, weight))

    tensors = [t / 2 for t in small_call(op)]
    with fusedact.options(route="library"), fusedact.record() as calls:
        torch.testing.assert_close(penalty_gradient(getattr(fusedact, op)), penalty_gradient(reference(op)))
        with torch.autocast("cpu"):
            torch.testing.assert_close(getattr(fusedact, op)(*tensors), getattr(F, op)(*tensors))
    assert [call.route for call in calls] == ["library"] * 2


@pytest.mark.parametrize("op", ["conv1d", "conv3d", "conv_transpose2d"])
def test_torch_compile_with_dynamic_sizes(op):
    geometry = {"stride": 2, "output_padding": (1, 0)} if "transpose" in op else {"padding": "same"}
    x, weight = (t.requires_grad_() for t in small_call(op))

    def step(function, x):
        y = function(x, weight, **geometry, activation="silu")
        return y, torch.autograd.grad(y.sum(), (x, weight))

    compiled = torch.compile(getattr(fusedact, op), backend="aot_eager", fullgraph=True, dynamic=True)
    with fusedact.options(route="library"), fusedact.record() as calls:
        for input in (x, torch.cat([x, x], -1)):
            torch.testing.assert_close(step(compiled, input), step(reference(op), input))
    assert [(call.op, call.route) for call in calls] == [(op, "library")] * 2


@pytest.mark.parametrize("op", OPS)
def test_flops_are_counted_as_pytorch_counts_them(op):
    x, weight = small_call(op, groups=2)
    with fusedact.options(route="library"), FlopCounterMode(display=False) as fused:
        getattr(fusedact, op)(x, weight, stride=2, groups=2, activation="relu")
    with FlopCounterMode(display=False) as eager:
        getattr(F, op)(x, weight, stride=2, groups=2)
    assert list(fused.get_flop_counts()["Global"]) == [getattr(torch.ops.fusedact, op)]
    assert fused.get_total_flops() == pytest.approx(eager.get_total_flops())


@pytest.mark.parametrize(
    ("op", "x", "weight", "keywords", "message"),
    [
        ("conv1d", (1, 2, 5, 6), (4, 2, 3), {}, r"must be \(\[batch,\] channels, length\)"),
        ("conv1d", (1, 2, 4), (4, 2, 3), {"dilation": 2}, r"kernel \(5,\) is larger than the padded input \(4,\)"),
        ("conv3d", (1, 2, 2, 5, 5), (4, 2, 3, 3, 3), {}, r"larger than the padded input \(2, 5, 5\)"),
        ("conv3d", (2, 4, 4, 4), (4, 2, 3, 3), {}, "kd, kh, kw"),
        ("conv3d", (2, 0, 4, 4), (4, 2, 1, 1, 1), {"padding": 1}, "only the batch may be empty"),
        ("conv_transpose1d", (1, 3, 5), (4, 3, 2), {}, "takes 4 channels, not 3"),
        ("conv_transpose1d", (1, 3, 5), (3, 2, 2), {"groups": 2}, "2 groups must divide 3 input"),
        ("conv_transpose1d", (1, 2, 1), (2, 2, 2), {"padding": 1}, r"crops the output to the size \(0,\)"),
        ("conv_transpose2d", (2, 5, 5), (2, 2, 3, 3), {"stride": (2, 1), "output_padding": 1}, "must be less than"),
        ("conv_transpose2d", (2, 5, 5), (2, 2, 3), {}, r"\(channels, out / groups, kh, kw\)"),
        ("conv_transpose3d", (2, 5, 5, 5), (2, 2, 1, 1, 1), {"dilation": 0}, "must be positive"),
    ],
)
def test_bad_geometry_quotes_the_shapes(fused, op, x, weight, keywords, message):
    with pytest.raises(ValueError, match=message) as error:
        getattr(fusedact, op)(fused.randn(*x), fused.randn(*weight), **keywords)
    assert f"{op}: input {x} and weight {weight}" in str(error.value) and not fused.launches


@pytest.mark.parametrize(
    ("op", "keywords", "error"),
    [
        ("conv1d", {"padding": (1, 2)}, ValueError),
        ("conv3d", {"stride": (1, 2)}, ValueError),
        ("conv3d", {"padding": ((1, 2, 3), 0, 0)}, ValueError),
        ("conv_transpose1d", {"padding": "same"}, TypeError),
        ("conv_transpose2d", {"padding": ((0, 1), (0, 1))}, TypeError),
        ("conv_transpose2d", {"output_padding": -1}, ValueError),
        ("conv_transpose3d", {"output_padding": 0.0}, TypeError),
    ],
)
def test_bad_arguments_are_named(op, keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        getattr(fusedact, op)(*small_call(op), **keywords)
