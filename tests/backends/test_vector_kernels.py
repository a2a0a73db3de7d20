"""A CPU's vector kernels against float64, between guard regions. `pytest -m exhaustive -k vector` runs many more."""

import math
import random

import pytest
import torch

import fusedact
from fusedact.backends.cpu import depthwise, one_tap, pointwise, target
from tests.support import harness
from tests.support.harness import DTYPES, UNPARAMETERISED, evaluate, exact_noise, random_epilogue, strided

RUNNING = ("running_mean", "running_var")
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]


def kernels(world):
    """The names of those that were launched. One that walks a graph goes by the name of its row."""
    programs = [(source, dict(source.constants).get("program")) for source in world.vector_launches]
    return {(program.row if program else source.kernel).__name__ for source, program in programs}


@pytest.fixture
def rng(vector, seed, monkeypatch):
    """It also makes the tasks small, and runs every other seed on AVX2 where the processor has more."""
    monkeypatch.setattr(pointwise, "_TASK_ELEMENTS", 64)
    monkeypatch.setattr(pointwise, "_FEWEST_TERMS", 4)
    monkeypatch.setattr(depthwise, "_BAND_BYTES", 2**12)
    monkeypatch.setattr(one_tap, "_MOST_PANELS", 2)
    monkeypatch.setattr(one_tap, "_SUMMED_PIXELS", 100)
    monkeypatch.setattr(one_tap, "_TASK_CHANNELS", 12)
    if seed % 2 and target.HOST == target.AVX512:
        monkeypatch.setattr(target, "HOST", target.AVX2)
    return random.Random(seed)


def images(rng, shape, dtype):
    if rng.random() < 0.2:
        return strided(rng, shape, dtype)
    return torch.randn(shape).to(dtype, memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_layer_with_any_epilogue(vector, rng):
    shape, dtype = (
        [*(rng.choice([1, 5, 19]) for _ in range(rng.randint(1, 3))), rng.choice([1, 7, 16, 83])],
        rng.choice(DTYPES),
    )
    factors = {"input": strided(rng, (*shape[:-1], 8), dtype), "weight": strided(rng, (shape[-1], 8), dtype, 0.3)}
    epilogue = random_epilogue(rng, shape, dtype) | {"output_residual": strided(rng, shape, dtype)}
    vector.check("linear", factors | epilogue)
    assert "pointwise_row" in kernels(vector)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_norm(vector, rng):
    shape, dtype = (
        (rng.choice([2, 5]), rng.choice([6, 16, 38]), rng.choice([3, 11]), rng.choice([4, 9])),
        rng.choice(DTYPES),
    )
    given = random_epilogue(rng, shape, dtype, least_rank=2) | {"input": images(rng, shape, dtype) + 3}
    given.pop("scale", None)
    given |= {"weight": strided(rng, shape[1:2], dtype), "bias": strided(rng, shape[1:2], dtype)}
    if rng.random() < 0.5:
        vector.check("group_norm", given | {"num_groups": 2})
    else:
        vector.check("batch_norm", given | dict.fromkeys(RUNNING) | {"training": True})
    assert kernels(vector) >= {"statistics_kernel", "pooling_kernel", "pointwise_row"}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_depthwise_convolution(vector, rng):
    channels, filter, dtype = rng.choice([16, 19, 40]), [rng.choice([1, 2, 3, 5, 7]) for _ in "hw"], rng.choice(DTYPES)
    shape = rng.choice([1, 3]), channels, *(size + rng.choice([0, 2, 9, 30]) for size in filter)
    given = {"input": images(rng, shape, dtype), "weight": strided(rng, (channels, 1, *filter), dtype, 0.3)}
    given |= {"stride": rng.choice([1, 2]), "padding": tuple(rng.choice([0, size // 2, size]) for size in filter)}
    given |= {"bias": strided(rng, [channels], dtype), "activation": "silu"} if rng.random() < 0.5 else {}
    ours, eager = vector.check("depthwise_conv2d", given)
    assert ours.stride() == eager.stride() and kernels(vector) >= {"depthwise_kernel", "depthwise_gradients_kernel"}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_1x1_convolution(vector, rng):
    (inputs, outputs), dtype = (rng.choice([2, 5, 12, 31]) for _ in "io"), rng.choice(DTYPES)
    sizes = [rng.choice([2, 4, 7, 23]) for _ in range(rng.choice([1, 2, 2, 3]))]
    given = {"input": torch.randn(rng.choice([1, 3, 7]), inputs, *sizes, rng.choice([1, 2]))[..., 0].to(dtype)}
    given |= {"weight": (0.3 * torch.randn(outputs, inputs, *[1] * len(sizes))).to(dtype)}
    given |= {"bias": strided(rng, [outputs], dtype), "activation": "silu"} if rng.random() < 0.5 else {}
    ours, eager = vector.check(f"conv{len(sizes)}d", given)
    assert ours.stride() == eager.stride() and kernels(vector) >= {"one_tap_kernel", "one_tap_weight_kernel"}


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_1x1_convolution_spreads_a_value_that_is_not_finite_as_pytorchs_does(vector, value):
    given = {"input": torch.randn(2, 5, 3, 7), "weight": torch.randn(7, 5, 1, 1)}
    given["input"][1, 4, 2, 6] = given["weight"][6, 0] = value
    exact = evaluate(torch.conv2d, given, torch.ones, dtype=torch.float64)
    ours = evaluate(fusedact.conv2d, given, torch.ones)
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5, equal_nan=True, check_dtype=False)
    assert "one_tap_weight_kernel" in kernels(vector)


@pytest.mark.parametrize("seed", SEEDS)
def test_rms_norm(vector, rng):
    shape, dtype = (rng.choice([1, 3]), rng.choice([2, 21]), rng.choice([5, 16, 150])), rng.choice(DTYPES)
    given = random_epilogue(rng, shape, dtype) | {"input": strided(rng, shape, dtype), "normalized_shape": shape[-1:]}
    given.pop("scale", None)
    vector.check("rms_norm", given | {"weight": strided(rng, shape[-1:], dtype), "eps": 1e-3})
    assert kernels(vector) >= {"rms_norm_row", "rms_norm_gradient_row"}


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_loss(vector, reduction):
    given = {"input": torch.randn(9, 8), "weight": torch.randn(37, 8), "bias": torch.randn(37)}
    labels = torch.tensor([0, 36, -100, 5, 16, 15, 32, 31, 1])
    given |= {"reduction": reduction, "label_smoothing": 0.1, "activation": "tanh", "output_scale": 3.0}
    ours = evaluate(lambda **x: fusedact.linear_cross_entropy(**x, target=labels), given, exact_noise)
    exact = evaluate(
        lambda **x: harness.linear_cross_entropy(**x, target=labels), given, exact_noise, dtype=torch.float64
    )
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5, check_dtype=False)
    assert "cross_entropy_row" in kernels(vector)


@pytest.mark.parametrize("op", ["mlp", "gated_mlp"])
def test_a_block(vector, op):
    x, first, second, last = torch.randn(21, 8), torch.randn(35, 8) / 3, torch.randn(35, 8) / 3, torch.randn(8, 35) / 6
    if op == "mlp":
        given = {"weight1": first, "bias1": torch.randn(35), "weight2": last, "bias2": None, "activation": "gelu"}
    else:
        given = {"gate_weight": first, "up_weight": second, "down_weight": last}
    vector.check(op, {"input": x, **given})
    assert "pointwise_row" in kernels(vector)


def test_a_block_without_hidden_units(vector):
    x, first, last, bias = torch.randn(21, 8), torch.ones(0, 8), torch.ones(8, 0), torch.randn(8)
    y = fusedact.mlp(x.requires_grad_(), first, torch.ones(0, requires_grad=True), last, bias, activation="step")
    y.sum().backward()
    assert torch.equal(y, bias.expand(21, 8)) and not x.grad.any() and "pointwise_row" in kernels(vector)


def test_a_frozen_norm_of_one_channel(vector):
    given = {"input": torch.randn(2, 1, 5, 7), "weight": torch.randn(1), "bias": torch.randn(1)}
    running = dict(zip(RUNNING, torch.rand(2, 1) + 1))
    ours = evaluate(lambda **x: fusedact.batch_norm(**x, **running, activation="sigmoid"), given, exact_noise)
    eager = evaluate(lambda **x: torch.nn.functional.batch_norm(**x, **running).sigmoid(), given, exact_noise)
    torch.testing.assert_close(ours, eager)
    assert kernels(vector) >= {"pointwise_row", "total_kernel"}


def test_a_hook_that_gives_back_another_dtype(vector):
    x, filters = (torch.randn(shape).bfloat16().float().requires_grad_() for shape in [(2, 16, 5, 7), (16, 1, 3, 3)])

    def gradients():
        return torch.autograd.grad(fusedact.depthwise_conv2d(x, filters).sum(), (x, filters))

    expected = gradients()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda tensor: tensor):
        torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
    assert "depthwise_gradients_kernel" in kernels(vector)


def test_a_weight_that_is_replaced_before_backward(vector):
    x, filters = torch.ones(2, 16, 5, 7, requires_grad=True), torch.ones(16, 1, 3, 3, requires_grad=True)
    y = fusedact.depthwise_conv2d(x, filters)
    filters.data = torch.ones(0)
    with pytest.raises(RuntimeError, match=r"weight had the shape \(16, 1, 3, 3\) in forward, but now has \(0,\)"):
        y.sum().backward()


@pytest.mark.parametrize("name", sorted(set(UNPARAMETERISED) - {"linear"}))
def test_an_activation_over_all_of_float32(vector, name):
    sizes = torch.cat([torch.logspace(-30, 37, 500), torch.linspace(0, 20, 1001), torch.linspace(85, 90, 51)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan, math.inf, -math.inf])])
    exact = harness.apply_activation(x.double(), activation=name).float()
    torch.testing.assert_close(fusedact.apply_activation(x, name), exact, rtol=1e-6, atol=3e-7, equal_nan=True)
    assert kernels(vector) == {"pointwise_row"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(UNPARAMETERISED) - {"linear"}))
def test_an_activations_gradient(vector, name):
    centre, spread = harness.DOMAINS.get(name, (0.0, 2.0))
    vector.check("apply_activation", {"x": centre + spread * torch.randn(203), "activation": name})
    assert len(vector.vector_launches) == 2


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_value_that_is_not_finite_spoils_only_its_own_channel(vector, value, format):
    x = torch.randn(2, 19, 5, 7).to(memory_format=format)
    x[1, 17, 4, 6] = value
    given = {"input": x, "weight": torch.randn(19), "bias": torch.randn(19), "activation": "silu", "training": True}
    given |= dict.fromkeys(RUNNING)
    exact = evaluate(harness.batch_norm, given, exact_noise, dtype=torch.float64)
    ours = evaluate(fusedact.batch_norm, given, exact_noise)
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5, equal_nan=True, check_dtype=False)
    assert ours["output"].isnan().sum() == 2 * 5 * 7


def test_running_statistics_far_from_zero(vector):
    x, ours, exact = torch.randn(4, 19, 9, 9) + 1e4, torch.ones(2, 19), torch.ones(2, 19, dtype=torch.float64)
    fusedact.batch_norm(x, *ours, training=True, momentum=0.5, activation="relu")
    torch.nn.functional.batch_norm(x.double(), *exact, training=True, momentum=0.5)
    torch.testing.assert_close(ours, exact.float(), rtol=2e-7, atol=0)
    assert "statistics_kernel" in kernels(vector)


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_any_number_of_threads_gives_the_same_bits(vector, format):
    def layers(input, filters, mixing, weight, bias):
        z = fusedact.depthwise_conv2d(input, filters, padding=1)
        z = fusedact.conv2d(z.contiguous(), mixing).contiguous(memory_format=format)
        return fusedact.batch_norm(z, None, None, weight, bias, training=True, activation="silu")

    given = {"input": torch.randn(3, 40, 45, 38).to(memory_format=format), "filters": torch.randn(40, 1, 3, 3)}
    given |= {"mixing": torch.randn(40, 40, 1, 1), "weight": torch.randn(40), "bias": torch.randn(40)}
    outcomes, before = [], torch.get_num_threads()
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            outcomes.append(evaluate(layers, given, exact_noise))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_other_sizes_compile_nothing_more(vector, sizes):
    def step(batch, channels, side):
        x, filters = torch.ones(batch, channels, side, side + 1), torch.ones(channels, 1, 3, 3)
        z = fusedact.depthwise_conv2d(x.requires_grad_(), filters.requires_grad_(), padding=1)
        z = fusedact.conv2d(z, torch.ones(channels, channels, 1, 1, requires_grad=True))
        y = fusedact.group_norm(z, 2, activation="silu")
        y.backward(torch.ones_like(y))
        return set(vector.vector_launches)

    first, rng = step(2, 16, 5), random.Random(0)
    assert all(step(rng.randint(1, 3), 2 * rng.randint(8, 20), rng.randint(2, 30)) == first for _ in range(sizes))
