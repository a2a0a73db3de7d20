"""The named kernels that `tune` races: which are offered, that a name decides what runs, and that each is right."""

import math
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusedact
from fusedact import tuning
from fusedact.backends.vendor import onednn
from fusedact.policy import cache, ranking, timing
from fusedact.policy.cache import Name, imposing
from fusedact.policy.rule import Processor
from fusedact.triton_kernels.common.launch import Launch
from fusedact.triton_kernels.common.tiling import EXPERIMENTAL, KERNELS
from fusedact.tuning.candidates import candidates, planned, with_each_backward

needs_onednn = pytest.mark.skipif(
    not (onednn.available(torch.float32) and onednn.has_post_ops()), reason="this build has no oneDNN with post-ops"
)
on_the_library_route = pytest.mark.parametrize("fused", ["library"], indirect=True)

LINEAR, CONVOLUTION = "mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"
KERNEL_OPS = {LINEAR, CONVOLUTION, "aten::conv2d", "aten::convolution_backward", "aten::addmm", "aten::mm"}


def recorded(call):
    with fusedact.record() as calls:
        call()
    return calls[0]


def offered(call, **options):
    with fusedact.options(route="unfused"):
        return [str(winner) for winner in candidates(recorded(call).problem, **options)]


def gradient_kernels(call, route, passes):
    with fusedact.options(route="unfused"):
        names = with_each_backward(recorded(call).problem, Name(route, passes=passes))
    return [name.gradient_kernel for name in names]


def kernels_run(call):
    """PyTorch's names for the matmuls and convolutions of a forward, and of its backward if it has one."""
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        y = call()
        if y.requires_grad:
            y.backward(torch.ones_like(y))
    return [event.name for event in trace.events() if event.name in KERNEL_OPS]


def nhwc(*shape, **options):
    return torch.empty(shape, **options).normal_().contiguous(memory_format=torch.channels_last)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def linear(rows=6, inner=4, outer=3, *, grad=False):
    weight = torch.randn(outer, inner, requires_grad=grad)
    return fusedact.linear(torch.randn(rows, inner), weight, torch.randn(outer), activation="gelu")


def convolution(*, grad=False):
    return fusedact.conv2d(nhwc(2, 4, 5, 5), nhwc(3, 4, 1, 1).requires_grad_(grad), torch.randn(3), activation="gelu")


def block(*, grad=False):
    second = torch.randn(4, 8, requires_grad=grad)
    return fusedact.mlp(torch.randn(6, 4), torch.randn(8, 4), torch.randn(8), second, torch.randn(4), activation="gelu")


@needs_onednn
def test_what_a_cpu_offers():
    matmuls = ["pytorch", "onednn", "onednn_fused", "as_convolution"]
    assert offered(linear) == [f"library, {name}" for name in matmuls]
    assert offered(convolution) == ["library, pytorch", "library, onednn_fused", "library, as_matmul"]
    seconds = [name for name in matmuls if name != "onednn_fused"]
    assert offered(block) == [f"library, {first}, second layer {second}" for first in matmuls for second in seconds]
    assert gradient_kernels(lambda: convolution(grad=True), "library", "in_place") == ["pytorch", "as_matmul"]
    assert gradient_kernels(lambda: block(grad=True), "library", "in_place") == ["pytorch", "onednn"]
    assert offered(lambda: fusedact.apply_activation(torch.ones(2), "relu")) == ["library"]


@needs_onednn
@pytest.mark.parametrize(
    ("call", "names", "expected"),
    [
        (linear, {"kernel": "pytorch"}, ["aten::addmm"]),
        (linear, {"kernel": "onednn"}, [LINEAR]),
        (linear, {"kernel": "as_convolution"}, ["aten::conv2d"]),
        (lambda: linear(grad=True), {"gradient_kernel": "onednn"}, ["aten::addmm", LINEAR]),
        (convolution, {"kernel": "pytorch"}, ["aten::conv2d"]),
        (convolution, {"kernel": "onednn_fused"}, [CONVOLUTION]),
        (convolution, {"kernel": "as_matmul"}, ["aten::addmm"]),
        (lambda: convolution(grad=True), {"gradient_kernel": "as_matmul"}, ["aten::conv2d", "aten::mm"]),
        (lambda: convolution(grad=True), {"kernel": "as_matmul"}, ["aten::addmm", "aten::convolution_backward"]),
        (block, {"kernel": "as_convolution", "second_kernel": "onednn"}, ["aten::conv2d", LINEAR]),
        (lambda: block(grad=True), {"gradient_kernel": "onednn"}, ["aten::addmm", "aten::addmm", LINEAR]),
    ],
)
def test_a_name_decides_the_kernel(call, names, expected):
    with imposing(Name("library", **names)):
        assert recorded(call).route == "library" and kernels_run(call) == expected


@needs_onednn
@pytest.mark.parametrize(("kernel", "runs_as"), [("onednn", "oneDNN, finished in place"), ("onednn_fused", "oneDNN")])
def test_a_post_op_is_a_choice(kernel, runs_as):
    with imposing(Name("library", kernel)):
        assert recorded(linear).reason.endswith(runs_as)


@needs_onednn
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, [LINEAR] * 2),
        ("pytorch", ["aten::addmm", "aten::mm"]),
        ("from_a_later_release", [LINEAR] * 2),
        ("as_matmul", [LINEAR] * 2),
    ],
)
def test_only_a_name_that_can_run_overrides_the_rules(monkeypatch, name, expected):
    monkeypatch.setattr(ranking, "this_processor", lambda: Processor.AMD_AVX512)
    with imposing(Name("library", name, gradient_kernel=name)):
        assert kernels_run(lambda: linear(256, 256, 256, grad=True)) == expected


@needs_onednn
def test_tune_stores_the_best_kernel_for_each_part(monkeypatch):
    def race(steps, *_):
        def seconds(winner):
            best = [
                winner.kernel == "as_convolution",
                winner.second_kernel == "onednn",
                winner.gradient_kernel == "onednn",
            ]
            return 4.0 - sum(best)

        return {winner: timing.Timing(seconds(winner), seconds(winner)) for winner in steps}

    monkeypatch.setattr(tuning, "race", race)
    call = recorded(lambda: block(grad=True))
    fusedact.tune([call])
    assert cache.lookup(call.problem) == Name("library", "as_convolution", None, "onednn", "onednn", "in_place")
    assert kernels_run(lambda: block(grad=True)) == ["aten::conv2d", LINEAR, LINEAR]


# A winner serves a whole bucket of sizes, and every stride that leaves the axes in the same order.
MATRICES = {
    "one element": lambda: (torch.randn(1, 1), torch.randn(1, 1)),
    "a vector": lambda: (torch.randn(7), torch.randn(5, 7)),
    "one column": lambda: (torch.randn(9, 7), torch.randn(1, 7)),
    "a depth of one": lambda: (torch.randn(2, 9, 1), torch.randn(5, 1)),
    "gaps": lambda: (torch.randn(3, 10, 14)[:, ::2, 1::2], torch.randn(10, 9)[::2, 2:]),
    "transposed": lambda: (torch.randn(7, 9).T, torch.randn(7, 5).T),
    "expanded": lambda: (torch.randn(1, 7).expand(9, 7), torch.randn(1, 7).expand(5, 7)),
    "no rows": lambda: (torch.randn(0, 7), torch.randn(5, 7)),
    "no depth": lambda: (torch.randn(9, 0), torch.randn(5, 0)),
}


@on_the_library_route
@pytest.mark.parametrize("kernel", ["onednn", "onednn_fused", "as_convolution"])
@pytest.mark.parametrize("operands", MATRICES)
def test_a_named_matmul_is_right_for_any_operands(fused, kernel, operands):
    input, weight = MATRICES[operands]()
    bias, residual = torch.randn(len(weight)), torch.randn(*input.shape[:-1], len(weight))
    with imposing(Name("library", kernel, gradient_kernel="onednn")):
        for op, factor in (("linear", {"weight": weight}), ("matmul", {"other": weight.T})):
            for extra in ({"bias": bias}, {"residual": residual}):
                arguments = {"input": input, **factor, **extra, "activation": "tanh"}
                for frozen in ((), arguments):
                    fused.check(op, arguments, frozen=frozen)


@on_the_library_route
@pytest.mark.parametrize("kernel", ["onednn_fused", "as_matmul"])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=["NHWC", "NCHW"])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 5, 1, 1), (3, 1, 4, 5), (1, 5, 1, 7), (3, 5, 7, 3)], ids=str)
def test_a_named_convolution_is_right_for_any_operands(fused, kernel, memory_format, shape):
    input = torch.randn(shape).to(memory_format=memory_format)
    with imposing(Name("library", kernel, gradient_kernel=kernel)):
        for image in (input, input[:, :, ::2]):
            for outer, activation in ((1, "relu"), (6, "relu6"), (6, "tanh")):
                weight = torch.randn(outer, shape[1], 1, 1).to(memory_format=memory_format)
                arguments = {"input": image, "weight": weight, "bias": torch.randn(outer), "activation": activation}
                for frozen in ((), arguments):
                    fused.check("conv2d", arguments, frozen=frozen)


@needs_onednn
@pytest.mark.parametrize("kernel", ["onednn", "onednn_fused", "as_convolution", "as_matmul"])
@pytest.mark.parametrize("activation", ["relu", "relu6", "gelu"])
def test_a_named_kernel_keeps_nan(kernel, activation):
    image, weight = nhwc(1, 4, 3, 3), torch.randn(5, 4)
    image[0, 1, 2, 2] = math.nan
    with imposing(Name("library", kernel)):
        assert fusedact.conv2d(image, weight[..., None, None], activation=activation).isnan().sum() == 5
        assert fusedact.linear(image.permute(0, 2, 3, 1), weight, activation=activation).isnan().sum() == 5


@pytest.fixture
def hopper():
    pytest.importorskip("triton")
    with fusedact.testing.compiled_for("sm_90") as launches:
        yield launches


def test_a_gpu_offers_each_kernel_that_can_run_and_the_experimental_ones_on_request(hopper):
    def kernels(call, **options):
        with fusedact.options(route="unfused"):
            problem = recorded(call).problem
        return {winner.kernel for winner in candidates(problem, **options) if winner.route == "triton"} - {None}

    def narrow_block():
        return fusedact.mlp(meta(65536, 96), meta(384, 96), None, meta(96, 384), None, activation="gelu")

    assert kernels(narrow_block, experimental=True) == set(KERNELS)
    assert kernels(narrow_block) == set(KERNELS) - EXPERIMENTAL
    assert kernels(lambda: fusedact.linear(meta(4096, 771), meta(3072, 771)), experimental=True) == {"pointer"}


def test_a_blocks_middle_races_as_an_epilogue_and_as_a_pass(hopper):
    input, first, second = meta(4096, 768).requires_grad_(), meta(3072, 768), meta(768, 3072)
    call = partial(fusedact.mlp, input, first, None, second, None, activation="relu")
    assert gradient_kernels(call, "triton", "triton") == ["pytorch", "triton"]


def test_each_depthwise_kernel_is_a_candidate(hopper, monkeypatch):
    names = []
    monkeypatch.setattr(Launch, "__call__", lambda launch, *_: names.append(launch.kernel.__name__))
    images, filters = meta(2, 32, 9, 9).to(memory_format=torch.channels_last), meta(32, 1, 3, 3).requires_grad_()
    call = partial(fusedact.depthwise_conv2d, images, filters)
    assert [name for name in offered(call) if name.startswith("triton")] == ["triton, depthwise", "triton"]
    assert gradient_kernels(call, "triton", "triton") == ["pytorch", "triton", "depthwise"]
    for kernel, gradients, expected in [
        (None, "triton", ["sliding_kernel", "sliding_weight_kernel"]),
        ("depthwise", "depthwise", ["depthwise_kernel", "depthwise_weight_kernel"]),
        (None, "pytorch", ["sliding_kernel"]),
    ]:
        names.clear()
        with imposing(Name("triton", kernel, gradient_kernel=gradients)):
            (y := call()).backward(torch.empty_like(y))
        assert [name for name in names if name != "total_kernel"] == expected


def test_each_tile_is_a_candidate(hopper):
    with fusedact.options(route="unfused"):
        problem = recorded(lambda: fusedact.linear(meta(4096, 768), meta(3072, 768), activation="relu")).problem
    tiles = [winner for winner in candidates(problem) if winner.kernel == "tma"]
    assert [winner.block for winner in tiles] == list(KERNELS["tma"])
    planned(problem, tiles[-1])(*problem.op.arrange(input=meta(4096, 768), weight=meta(3072, 768)))
    assert [launch.kernel.name for launch in hopper] == ["matmul_tma"]


@pytest.mark.parametrize(("kernel", "description"), [("cublaslt", "cuBLASLt"), ("cudnn", "cuDNN")])
def test_a_gpu_vendors_epilogue_races_the_plain_kernel_and_one_pass(hopper, kernel, description):
    def call():
        if kernel == "cublaslt":
            return fusedact.linear(meta(64, 32), meta(32, 32), meta(32), activation="gelu_tanh")
        image, weight = (x.to(memory_format=torch.channels_last) for x in (meta(2, 8, 8, 8), meta(8, 8, 3, 3)))
        return fusedact.conv2d(image, weight, meta(8), activation="relu")

    assert {"library, pytorch, triton passes", f"library, {kernel}, triton passes"} < set(offered(call))
    for name, expected in ((kernel, description), ("pytorch", "PyTorch's kernel, then one Triton pass")):
        with imposing(Name("library", name)):
            assert recorded(call).reason.endswith(expected)


@pytest.mark.parametrize("name", ["from_a_later_release", "onednn"])
def test_the_triton_route_leaves_other_names_to_the_rules(hopper, name):
    call = partial(fusedact.linear, meta(4096, 768), meta(3072, 768), activation="relu")
    with imposing(Name("triton", name, (64, 64))):
        named = recorded(call).reason
    with imposing(Name("triton")):
        assert named == recorded(call).reason
