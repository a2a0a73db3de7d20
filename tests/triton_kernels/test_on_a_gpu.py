"""What neither the interpreter nor the compiler can show."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import fusedact
from fusedact import compat
from fusedact.bench import harness, shapes
from fusedact.bench.accuracy import launched_kernels
from fusedact.bench.case import convolution, linear
from tests.rewrite.compare import BFLOAT16, Block, Gated, assert_same, mlp, trained, twins
from tests.support.harness import CUDA, DTYPES

pytestmark = pytest.mark.skipif(not CUDA, reason="needs a GPU")
GPU = torch.device("cuda", 0)


@pytest.fixture
def forced():
    with fusedact.options(route="triton"), torch.device("cuda"):
        yield


def steps(case, dtype, training=True):
    tensors = case.tensors(GPU, dtype)
    step_of = harness.steps(case, tensors, training)
    return step_of(partial(case.fused, **tensors)), step_of(partial(case.eager, **tensors))


# The two slowest tests come first. The acceptance run starts tests in this order, and times no row while one runs.
@pytest.mark.parametrize("route", ["auto", "triton", "library"])
@pytest.mark.parametrize("compiled", [True, False])
def test_a_fused_model_under_autocast(route, compiled):
    torch.compiler.reset()
    model = nn.Sequential(Block(8), nn.Flatten(), nn.Linear(128, 8), nn.Tanh(), Gated(), mlp())
    fused, plain = twins(trained(model).to(GPU, memory_format=torch.channels_last))
    fused = torch.compile(fused, backend="fusedact") if compiled else fused
    with fusedact.options(route=route), torch.autocast("cuda", torch.bfloat16):
        assert "gated_mlp" in assert_same(fused, plain, torch.randn(2, 8, 4, 4, device=GPU), tolerance=BFLOAT16)


def test_tuning_stores_a_winner_that_auto_then_takes():
    fused, eager = steps(linear("", 4096, 256, 1024, "silu"), torch.bfloat16)
    with fusedact.record() as calls:
        fused()
        fusedact.tune(list(calls))
        harness.require_equal("the winner", fused(), eager(), torch.bfloat16)
    assert "tuned" in calls[-1].reason


@pytest.mark.parametrize("route", ["triton", "library"])
@pytest.mark.parametrize("case", shapes.sample(gpu=True), ids=lambda case: case.name)
def test_full_sizes_equal_eager_and_repeat_bit_for_bit(case, route, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    fused, eager = steps(case, torch.bfloat16)
    with fusedact.options(route=route):
        first = fused()
        harness.require_equal(case.name, first, eager(), torch.bfloat16)
        for _ in range(10):
            assert all(map(torch.equal, fused(), first))


@pytest.mark.skipif(not CUDA or torch.cuda.get_device_capability() != (9, 0), reason="these are Hopper's picks")
@pytest.mark.parametrize(
    ("kernel", "case", "training"),
    [
        ("two_layers_kernel", shapes.narrow(gpu=True)[0], False),
        ("matmul_shallow", convolution("", 64, 56, 64, 256, 1, 1, "silu", channels_last=True, residual=True), False),
        ("pooling_kernel", shapes.norms(gpu=True)[2], True),
        ("sequence_weight_kernel", shapes.media(gpu=True)[2], True),
    ],
    ids=["two layers", "shallow", "norm", "sequence"],
)
def test_a_kernel_that_auto_picks_equals_eager_and_repeats_bit_for_bit(kernel, case, training):
    fused, eager = steps(case, torch.bfloat16, training)
    with launched_kernels() as launched:
        first = fused()
    harness.require_equal(case.name, first, eager(), torch.bfloat16)
    for _ in range(10):
        assert all(map(torch.equal, fused(), first))
    assert kernel in launched


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(8192, 768, 3072), (4099, 1000, 1000), (8, 8192, 1024)], ids=str)
def test_full_sizes_are_as_accurate_as_eager(sizes, dtype, forced):
    case = linear("", *sizes, "gelu")
    tensors = case.tensors(GPU, dtype)
    exact = [case.eager(**{name: tensor.double() for name, tensor in tensors.items()})]
    ours, eager = (harness.relative_error([form(**tensors)], exact) for form in (case.fused, case.eager))
    assert ours <= (1e-5 if dtype == torch.float32 else eager)


def test_an_output_past_32_bits(forced):
    x, weight = torch.randn(131073, 16).half(), torch.randn(16384, 16).half()
    torch.testing.assert_close(fusedact.linear(x, weight, activation="relu")[-2:], (x[-2:] @ weight.T).relu())


def test_a_norm_past_32_bits(forced):
    x = torch.empty(2049, 1024, 1024, dtype=torch.half).normal_()
    expected = nn.functional.group_norm(x[-1:].float(), 32).relu().half()
    torch.testing.assert_close(fusedact.group_norm(x, 32, activation="relu")[-1:], expected, rtol=1e-3, atol=1e-4)


def test_grid_limits(forced):
    a, x, weight = torch.randn(70000, 2, 2), torch.randn(128, 1024, 4, 4), torch.randn(1024, 1, 3, 3)
    torch.testing.assert_close(fusedact.matmul(a, a), a @ a)
    torch.testing.assert_close(fusedact.depthwise_conv2d(x, weight), torch.conv2d(x, weight, groups=1024))


def test_graph_capture_and_replay_of_a_training_step(forced):
    x, weight, bias = (torch.randn(shape).bfloat16().requires_grad_() for shape in [(4096, 256), (1024, 256), (1024,)])

    def step():
        y = fusedact.linear(x, weight, bias, activation="relu")
        return y.detach(), *torch.autograd.grad(y, (x, weight, bias), y.detach())

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = step()
        x.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))


def test_each_replay_of_a_graph_moves_the_running_statistics_once(forced):
    x = torch.randn(16, 72, 28, 28).to(torch.bfloat16, memory_format=torch.channels_last)
    ours, theirs = ((torch.zeros(72), torch.ones(72)) for _ in range(2))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        fusedact.batch_norm(x, *ours, training=True, momentum=0.5, activation="silu")
        nn.functional.batch_norm(x.float(), *theirs, training=True, momentum=0.5)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            y = fusedact.batch_norm(x, *ours, training=True, momentum=0.25, activation="silu")
        for mean in (3, -5):
            x.normal_(mean, 2)
            graph.replay()
            z = nn.functional.batch_norm(x.float(), *theirs, training=True, momentum=0.25)
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(y, nn.functional.silu(z).bfloat16())


def test_a_thread_whose_first_cuda_call_is_ours(forced):
    x, weight = torch.randn(8192, 256).bfloat16(), torch.randn(1024, 256).bfloat16()
    call = partial(fusedact.linear, x, weight, activation="relu")
    expected = call()
    call()  # leaves a free block, so that the thread need not ask the driver for memory
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call).result(), expected)


def test_a_profilers_hook_sees_repeated_launches(forced, monkeypatch):
    from triton import knobs

    x, seen = torch.randn(64, 64), []
    fusedact.apply_activation(x, "relu")
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", lambda metadata: seen.append(metadata.get()["name"]))
    fusedact.apply_activation(x, "relu")
    assert seen == ["pointwise_kernel"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device_than_the_current_one(forced):
    x = torch.randn(64, 64, device="cuda:1")
    torch.testing.assert_close(fusedact.linear(x, x), x @ x.T)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cudnns_relu_keeps_nan_in_every_layer_that_uses_it(dtype):
    cases = [case for case in shapes.convolutions(gpu=True) if case.activation == "relu" and case.channels_last]
    with fusedact.options(route="library"), fusedact.record() as calls:
        for case in cases:
            tensors = case.tensors(GPU, dtype)
            tensors["input"][0, 0, 0, 0] = tensors["bias"][1] = torch.nan
            expected = case.eager(**tensors)
            torch.full_like(expected, torch.nan)  # the next output's memory, which PyTorch also hands cuDNN to read
            harness.require_equal(case.name, [case.fused(**tensors)], [expected], dtype)
    assert sum(call.reason.endswith("cuDNN") for call in calls) == len(cases) - 1  # the first layer has 3 channels


@pytest.mark.skipif(torch.version.hip is not None, reason="cuBLASLt is NVIDIA's")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 4096])  # for one row, PyTorch may apply the GELU in a kernel of its own
def test_cublaslts_gelu_serves_16_bits_and_float32_keeps_its_accuracy(rows, dtype, monkeypatch):
    reached = mock.Mock(wraps=compat.addmm_activation)
    monkeypatch.setattr(compat, "addmm_activation", reached)
    # With an identity for the weight, the only errors are the GELU's and the last rounding.
    z = torch.linspace(-6, 6, rows * 256, device=GPU).view(rows, 256).to(dtype)
    weight, bias = torch.eye(256, dtype=dtype, device=GPU), torch.zeros(256, dtype=dtype, device=GPU)
    with fusedact.options(route="library"), fusedact.record() as calls:
        y = fusedact.linear(z, weight, bias, activation="gelu_tanh")
    narrow = dtype != torch.float32
    assert calls[0].route == "library" and calls[0].reason.endswith("cuBLASLt") == narrow
    assert reached.call_count == narrow
    exact = nn.functional.gelu(z.double(), approximate="tanh")
    # The GELU with erf differs by up to 4.7e-4, so the tolerance for 16 bits also tells the two forms apart.
    rtol, atol = (torch.finfo(dtype).eps, 1e-4) if narrow else (1e-6, 1e-6)
    torch.testing.assert_close(y.double(), exact, rtol=rtol, atol=atol)
