import random

import pytest
import torch
import torch.nn.functional as F

import fusedact
from fusedact.ir.graph import EpilogueGraph, Product, Store, Sum
from fusedact.ir.layout import Layout
from fusedact.triton_kernels.convolution.depthwise import plan_depthwise
from fusedact.triton_kernels.convolution.window import Window
from tests.support.harness import DTYPES, random_epilogue, reference, seeds, strided

CHANNELS_LAST = torch.channels_last
DEPTHWISE = ["depthwise_kernel", "pointwise_kernel", "depthwise_kernel", "depthwise_weight_kernel"]
SLIDING = [name.replace("depthwise", "sliding") for name in DEPTHWISE]


def unequal(rng, choices):
    return tuple(rng.sample(choices, 2))


def image(rng, shape, dtype, spread=1.0):
    if rng.random() < 0.3:
        return strided(rng, shape, dtype, spread)
    tensor = (torch.randn(shape) * spread).to(dtype)
    return tensor.contiguous(memory_format=CHANNELS_LAST) if len(shape) == 4 and rng.random() < 0.5 else tensor


@pytest.mark.parametrize("seed", seeds(60, everyday=30))
def test_random_geometry(world, seed):
    rng = random.Random(seed)
    dtype, kind = rng.choice(DTYPES), rng.choice(["dense", "grouped", "depthwise", "1x1"])
    groups = {"grouped": rng.choice([2, 3]), "depthwise": rng.choice([3, 8, 20])}.get(kind, 1)
    inner, outer = (1, rng.choice([1, 1, 2, 3])) if kind == "depthwise" else unequal(rng, [2, 3, 8, 24])
    taps, dilation = (1, 1) if kind == "1x1" else unequal(rng, [1, 2, 3, 4]), unequal(rng, [1, 2, 3])
    padding = rng.choice([unequal(rng, [0, 1, 2]), (unequal(rng, [0, 1, 3]), unequal(rng, [0, 2, 4]))])
    geometry = {"stride": unequal(rng, [1, 2, 3]), "dilation": dilation, "padding": 0 if kind == "1x1" else padding}
    size = [(count - 1) * step + extra for count, step, extra in zip(taps, dilation, unequal(rng, [1, 3, 6, 9]))]
    arguments = geometry | {
        "input": image(rng, [*rng.choice([(), (1,), (2,), (3,)]), groups * inner, *size], dtype),
        "weight": image(rng, [groups * outer, inner, *taps], dtype, (inner * taps[0] * taps[1]) ** -0.5),
    }
    op = "depthwise_conv2d" if kind == "depthwise" else "conv2d"
    arguments |= {} if kind == "depthwise" else {"groups": groups}
    arguments |= random_epilogue(rng, reference(op)(**arguments).shape, dtype, least_rank=2)
    world.check(op, arguments, frozen=[key for key in arguments if rng.random() < 0.15])
    if world.route == "triton":
        expected = {"depthwise": "depthwise_kernel", "1x1": "matmul_pointer"}.get(kind, "convolution_kernel")
        assert world.launches[0].replace("sliding", "depthwise") == expected


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, CHANNELS_LAST], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("groups", "taps"), [(1, 1), (1, 3), (72, 3)])
@pytest.mark.parametrize("training", [False, True])
def test_a_block_with_batch_norm_and_a_skip_connection(fused, memory_format, dtype, groups, taps, training):
    x, skip = (torch.randn(2, 72, 10, 12).to(dtype, memory_format=memory_format) for _ in range(2))
    arguments = {"input": x, "weight": (torch.randn(72, 72 // groups, taps, taps) / 9).to(dtype), "residual": skip}
    arguments |= {"bias": torch.randn(72), "scale": torch.randn(72), "padding": taps // 2, "groups": groups}
    frozen = ["scale"] if training else arguments
    got, eager = fused.check("conv2d", arguments | {"activation": "relu"}, frozen=frozen)
    assert got.stride() == eager.stride()
    if fused.route == "triton" and groups > 1 and training:
        assert fused.launches == (SLIDING if memory_format == CHANNELS_LAST else DEPTHWISE)


@pytest.mark.parametrize("seed", seeds(24, everyday=10))
def test_random_geometry_on_the_sliding_kernels(triton, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("fusedact.triton_kernels.convolution.sliding.PROGRAMS", rng.choice([1, 1024]))
    dtype, channels = rng.choice(DTYPES), rng.choice([3, 8, 20, 72])
    taps, dilation, stride = ([rng.choice(choices) for _ in range(2)] for choices in ([1, 2, 3, 5], [1, 2], [1, 2]))
    size = [(count - 1) * step + extra for count, step, extra in zip(taps, dilation, unequal(rng, [2, 5, 16, 31]))]
    arguments = {
        "input": torch.randn(rng.choice([1, 3]), channels, *size).to(dtype, memory_format=CHANNELS_LAST),
        "weight": image(rng, [channels, 1, *taps], dtype, (taps[0] * taps[1]) ** -0.5),
        "stride": tuple(stride),
        "dilation": tuple(dilation),
        "padding": (unequal(rng, [0, 1, 5]), unequal(rng, [1, 2, 4])),
    }
    arguments |= random_epilogue(rng, reference("depthwise_conv2d")(**arguments).shape, dtype, least_rank=2)
    triton.check("depthwise_conv2d", arguments | {"activation": arguments["activation"] or "tanh"}, kernels=SLIDING)


def test_a_depthwise_layer_large_enough_to_repack_its_filters(triton, monkeypatch):
    monkeypatch.setattr("fusedact.triton_kernels.convolution.depthwise.REPACK_FROM", 1000)
    x = torch.randn(3, 16, 7, 9).contiguous(memory_format=CHANNELS_LAST)
    arguments = {"input": x, "weight": torch.randn(16, 1, 5, 7), "padding": 1, "activation": "relu6"}
    triton.check("depthwise_conv2d", arguments, kernels=DEPTHWISE)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 1, 2, 3), (0, 1, 2)], ids=["sliding", "depthwise", "sequence"])
def test_a_kernel_that_writes_no_sums_refuses_them_when_it_is_planned(order):
    axes = len(order) - 2
    x, weight = Layout.dense((2, 8, *[6] * axes), torch.half, order), Layout.dense((8, 1, *[3] * axes), torch.half)
    graph = EpilogueGraph(x, [Store(Product(), x.dtype)], [Sum(Product(), Layout.dense((8, *[1] * axes), x.dtype))])
    with pytest.raises(NotImplementedError, match="cannot write the sums"):
        plan_depthwise(x, weight, Window(*[(1,) * axes] * 3), graph)


def test_same_puts_the_odd_zero_last(world):
    y = fusedact.conv2d(world.tensor([[[1, 2, 3]]]), world.tensor([[[[1, 1]]]]), padding="same")
    assert y.tolist() == [[[3, 5, 3]]]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("stride", "dilation", "zeros"), [((2, 3), 1, (0, 1, 1, 1)), (1, (2, 1), (0, 1, 2, 2)), ((4, 5), 1, (0, 0, 0, 0))]
)
def test_same_at_any_stride(world, stride, dilation, zeros, groups):
    x, weight = world.randn(1, 2, 7, 10), world.randn(2, 2 // groups, 3, 2)
    y = fusedact.conv2d(x, weight, None, stride, "same", dilation, groups)
    torch.testing.assert_close(y, F.conv2d(F.pad(x, zeros), weight, None, stride, 0, dilation, groups))


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("formats", ["ii", "li", "il", "ll"])
@pytest.mark.parametrize(("channels", "size"), [((3, 4), 5), ((1, 4), 5), ((3, 1), 5), ((3, 4), 3), ((1, 1), 3)])
def test_eagers_strides_from_the_op_and_its_fake(fused, activation, formats, channels, size):
    shapes = (2, channels[0], size, size), (channels[1], channels[0], 3, 3)
    x, weight = (
        fused.randn(*shape).to(memory_format=CHANNELS_LAST if letter == "l" else torch.contiguous_format)
        for shape, letter in zip(shapes, formats)
    )
    eager = F.conv2d(x, weight)
    eager = eager.relu() if activation else eager
    assert fusedact.conv2d(x, weight, activation=activation).stride() == eager.stride()
    with torch._subclasses.FakeTensorMode() as mode:
        assert fusedact.conv2d(*map(mode.from_tensor, (x, weight)), activation=activation).stride() == eager.stride()


@pytest.mark.parametrize(
    ("x", "weight", "keywords", "message"),
    [
        ((1, 3, 5, 6), (4, 2, 3, 3), {}, "takes 2 channels, not 3"),
        ((1, 2, 2, 6), (4, 2, 3, 3), {}, r"kernel \(3, 3\) is larger than the padded input \(2, 6\)"),
        ((1, 2, 5, 6), (4, 2, 3, 3), {"dilation": 3}, r"kernel \(7, 7\)"),
        ((1, 2, 5, 6), (4, 2, 3, 3), {"stride": 0}, r"stride \(0, 0\).* must be positive"),
        ((1, 2, 5, 6), (4, 2, 3, 3), {"stride": 0, "padding": "same"}, "must be positive"),
        ((1, 2, 5, 6), (4, 2, 3, 3), {"groups": 0}, "must be positive"),
        ((1, 6, 5, 6), (4, 2, 3, 3), {"groups": 3}, "3 groups must divide"),
        ((5, 6), (4, 2, 3, 3), {}, "they must be"),
        ((1, 2, 0, 6), (4, 2, 1, 1), {"padding": 1}, "only the batch may be empty"),
    ],
)
def test_bad_geometry_quotes_the_shapes(world, x, weight, keywords, message):
    with pytest.raises(ValueError, match=message) as error:
        fusedact.conv2d(world.randn(*x), world.randn(*weight), **keywords)
    assert f"input {x} and weight {weight}" in str(error.value) and not world.launches


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"padding": "full"}, ValueError),
        ({"padding": -1}, ValueError),
        ({"padding": (1, 1, 1)}, ValueError),
        ({"stride": 1.5}, TypeError),
        ({"dilation": None}, TypeError),
    ],
)
def test_bad_arguments_are_named(keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        fusedact.conv2d(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 1, 1), **keywords)


def test_a_strided_1x1_filter_keeps_channels_last(world):
    x, weight = world.randn(1, 8, 7, 8).to(memory_format=CHANNELS_LAST), world.randn(16, 8, 1, 1)
    assert fusedact.conv2d(x, weight, stride=2).stride() == F.conv2d(x, weight, stride=2).stride()


def test_a_bad_depthwise_weight():
    with pytest.raises(ValueError, match=r"must be \(4 channels \* multiplier, 1, kh, kw\)"):
        fusedact.depthwise_conv2d(torch.ones(2, 4, 5, 5), torch.ones(4, 4, 3, 3))


def test_a_cached_geometry_does_not_admit_its_equal_in_floats():
    x, weight = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 1, 1)
    fusedact.conv2d(x, weight, stride=(2, 2))
    with pytest.raises(TypeError, match="stride must be made of integers"):
        fusedact.conv2d(x, weight, stride=(2.0, 2.0))


@pytest.mark.parametrize(
    ("change", "kernel"),
    [
        ({}, "cuDNN"),
        ({"residual": (2, 16, 6, 6)}, "cuDNN"),
        ({"residual": (16, 1, 1)}, "Triton pass"),
        ({"scale": (16,)}, "Triton pass"),
        ({"weight": (16, 4, 1, 1), "input": (2, 4, 6, 6)}, "Triton pass"),
    ],
)
def test_where_cudnn_applies_the_relu(change, kernel, monkeypatch):
    pytest.importorskip("triton")
    shapes = {"input": (2, 8, 6, 6), "weight": (16, 8, 1, 1), "bias": (16,)} | change
    tensors = {name: torch.empty(shape, dtype=torch.float16, device="meta") for name, shape in shapes.items()}
    tensors = {name: t.contiguous(memory_format=CHANNELS_LAST) if t.dim() == 4 else t for name, t in tensors.items()}
    with fusedact.testing.compiled_for("sm_90"), fusedact.options(route="library"), fusedact.record() as calls:
        for deterministic in (False, True):
            monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
            fusedact.conv2d(**tensors, activation="relu")
    assert calls[0].reason.endswith(kernel) and calls[1].reason.endswith("Triton pass")


@pytest.mark.parametrize(("row", "padding", "value"), [(7, 1, torch.inf), (15, 1, torch.inf), (0, 0, torch.nan)])
def test_a_pixel_reaches_only_the_filter_gradients_that_read_it(triton, row, padding, value):
    x, weight = torch.ones(1, 2, 16, 5).contiguous(memory_format=CHANNELS_LAST), torch.ones(2, 1, 3, 3)
    x[0, 0, row, 2] = value
    patches = F.pad(x, [padding] * 4).unfold(2, 3, 1).unfold(3, 3, 1)
    weight = triton.tensor(weight, grad=True)
    y = fusedact.depthwise_conv2d(x.to(triton.device), weight, padding=padding)
    y.backward(torch.ones_like(y))
    assert triton.launches[-1] == SLIDING[-1]
    torch.testing.assert_close(weight.grad[:, 0].cpu(), patches.sum((0, 2, 3)), equal_nan=True)
