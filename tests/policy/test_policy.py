import itertools
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fusedact
from fusedact import dispatch, should_fuse
from fusedact.policy import device, gpu_rules
from fusedact.triton_kernels.common import pointwise
from fusedact.triton_kernels.common.launch import Launch
from fusedact.tuning.candidates import candidates, planned
from tests.autograd.test_autograd import assert_same, gradients, setup
from tests.support import harness


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def problem_of(call):
    with fusedact.options(route="unfused"), fusedact.record() as calls:
        call()
    return calls[0].problem


@pytest.mark.parametrize(
    ("depth", "activation", "fuse_training", "fused"),
    [
        (0, "gelu", True, True),
        (1, "gelu", True, True),
        (2, "gelu", True, False),
        (3, "linear", True, True),
        (0, "relu", False, True),
        (1, "relu", False, False),
        (1, None, False, True),
    ],
)
def test_gradient_depth(depth, activation, fuse_training, fused):
    for route in ("auto", "triton"):
        with fusedact.options(route=route, fuse_training=fuse_training):
            decision = should_fuse(depth, activation)
        assert bool(decision) == fused and decision.route == (route if fused else "unfused") and decision.reason


def test_fuse_training_off_outranks_a_forced_route(triton):
    x = triton.randn(2, 2, grad=True)
    with fusedact.options(fuse_training=False), fusedact.record() as calls:
        fusedact.linear(x, x, activation="relu")
        fusedact.linear(x, x)
        with torch.no_grad():
            fusedact.linear(x, x, activation="relu")
    assert [(call.op, call.activation, call.route) for call in calls] == [
        ("linear", "relu", "unfused"),
        ("linear", "linear", "triton"),
        ("linear", "relu", "triton"),
    ]


def test_a_differentiated_backward_launches_nothing(triton):
    ours, _, tensors = setup("linear", triton.device)
    gradients(ours(*tensors), tensors, create_graph=True)
    assert triton.launches == ["matmul_pointer"]


def test_options_nest_and_are_restored_after_an_error():
    with pytest.raises(KeyError), fusedact.options(route="library"), fusedact.options(fuse_training=False):
        assert should_fuse(0, "relu").route == "library" and not should_fuse(1, "relu")
        raise KeyError
    assert should_fuse(1, "relu").route == "auto"


def test_bad_arguments():
    for error, call in [
        (ValueError, lambda: should_fuse(-1, "relu")),
        (TypeError, lambda: should_fuse(1.0, "relu")),
        (ValueError, lambda: should_fuse(0, "gleu")),
        (TypeError, lambda: should_fuse(0, "relu", (2, 3))),
        (ValueError, lambda: fusedact.options(route="cuda").__enter__()),
        (TypeError, lambda: fusedact.options(fuse_training="no").__enter__()),
    ]:
        with pytest.raises(error):
            call()


def test_a_forced_route_that_cannot_run_says_why():
    with fusedact.options(route="triton"), pytest.raises(RuntimeError, match=r"'triton' cannot run: Triton"):
        fusedact.linear(torch.ones(2, 2), torch.ones(2, 2))


def channels_last(*shape):
    return meta(*shape).contiguous(memory_format=torch.channels_last)


def linear(rows, inner, outer, dtype=torch.bfloat16):
    return fusedact.linear(meta(rows, inner, dtype=dtype), meta(outer, inner, dtype=dtype), meta(outer, dtype=dtype))


def convolution(channels, size, filters, taps, **options):
    weight = channels_last(filters, channels // options.get("groups", 1), taps, taps)
    return fusedact.conv2d(channels_last(64, channels, size, size), weight, meta(filters), **options)


def narrow_block():
    return fusedact.mlp(meta(2**20, 64), meta(256, 64), None, meta(64, 256), None, activation="gelu")


def llama_block():
    return fusedact.gated_mlp(meta(8192, 4096), *(meta(11008, 4096),) * 2, meta(4096, 11008))


@pytest.mark.parametrize(
    ("call", "depth", "on_hopper", "elsewhere"),
    [
        (lambda: linear(16384, 768, 3072), 0, "triton", "library"),
        (lambda: linear(16384, 768, 3072), 1, "triton", "library"),
        (lambda: linear(2, 16, 16), 1, "unfused", "unfused"),
        (lambda: linear(16384, 771, 3071), 0, "library", "library"),
        (lambda: linear(4096, 4096, 4096, torch.float32), 0, "library", "library"),
        (lambda: linear(2**20, 32, 256), 0, "triton", "triton"),  # half the bytes
        (lambda: linear(2**20, 256, 32), 0, "triton", "library"),
        (lambda: linear(2**20, 34, 256), 0, "library", "library"),  # loads of 4 bytes
        (lambda: convolution(144, 56, 144, 3, groups=144), 1, "triton", "library"),
        (lambda: convolution(144, 56, 144, 3, groups=144, stride=2), 0, "library", "library"),
        (lambda: convolution(512, 14, 512, 3), 0, "library", "library"),
        (lambda: convolution(3, 224, 64, 7, stride=2), 0, "triton", "library"),
        (narrow_block, 0, "triton", "triton"),
        (llama_block, 1, "library", "library"),
    ],
)
def test_our_product_kernels_need_a_measurement_or_half_the_bytes(call, depth, on_hopper, elsewhere):
    pytest.importorskip("triton")
    for target, route in [("sm_90", on_hopper), ("sm_80", elsewhere), ("sm_100", elsewhere), ("gfx942", elsewhere)]:
        with fusedact.testing.compiled_for(target) as launches:
            decision = should_fuse(depth, "gelu", problem_of(call))
        assert decision.route == route and not launches, (target, decision.reason)


def test_a_vendors_whole_epilogue_goes_before_our_kernel():
    pytest.importorskip("triton")
    with fusedact.testing.compiled_for("sm_90"):
        assert should_fuse(0, "gelu_tanh", problem_of(lambda: linear(16384, 768, 3072))).route == "library"
        assert should_fuse(0, "relu", problem_of(lambda: convolution(64, 56, 256, 1))).route == "library"


def test_a_training_call_may_take_two_percent_longer_to_keep_less(monkeypatch):
    pytest.importorskip("triton")
    with fusedact.testing.compiled_for("sm_90"):
        problem = problem_of(narrow_block)
        for share, keeping_less in [(1.019, "library"), (1.021, "unfused")]:
            monkeypatch.setattr(gpu_rules, "_share_of_eagers_time", lambda *_, share=share: share)
            assert [should_fuse(1, name, problem).route for name in ("gelu", "relu")] == [keeping_less, "unfused"]


@pytest.mark.parametrize("depth", [0, 1])
def test_more_to_fuse_never_turns_fusion_off(depth):
    pytest.importorskip("triton")

    def fuses(rows, width, **more):
        x, first, last = meta(rows, width), meta(4 * width, width), meta(width, 4 * width)
        call = partial(fusedact.mlp, x, first, meta(4 * width), last, meta(width), activation="gelu", **more)
        return bool(should_fuse(depth, "gelu", problem_of(call)))

    with fusedact.testing.compiled_for("sm_90"):
        assert fuses(12608, 768)
        for rows, width in itertools.product([197, 1576, 6304, 12608, 50176], [96, 192, 384, 768, 1280]):
            residual = {"residual": meta(rows, width)}
            fused = [fuses(rows, width, **more) for more in ({}, residual, residual | {"output_scale": meta(width)})]
            assert fused == sorted(fused), (rows, width)


def test_no_candidate_truncates_to_tf32(monkeypatch):
    pytest.importorskip("triton")
    precisions = []
    monkeypatch.setattr(Launch, "__call__", lambda launch, *_: precisions.extend(map(str, launch.arguments)))
    torch.backends.cuda.matmul.allow_tf32 = True
    x, weight = meta(2**18, 256).float(), meta(256, 256).float()
    with fusedact.testing.compiled_for("sm_90"):
        problem = problem_of(lambda: fusedact.linear(x, weight, activation="relu"))
        assert problem.tf32 and should_fuse(0, "relu", problem).route == "library"
        names = [name for name in candidates(problem, experimental=True) if name.route == "triton"]
        for name in names:
            planned(problem, name)(*problem.op.arrange(input=x, weight=weight))
    assert {name.kernel for name in names} == {"pointer"} and precisions and "tf32" not in precisions


@pytest.mark.parametrize(("rows", "route"), [(2, "unfused"), (8192, "library")])
def test_the_choice_on_a_cpu(rows, route):
    with fusedact.record() as calls:
        fusedact.linear(torch.ones(rows, 16), torch.ones(256, 16), activation="relu")
    assert calls[0].route == route == should_fuse(0, "relu", calls[0].problem).route


@pytest.mark.parametrize(
    ("rows", "width", "route"),
    [(512, 512, "library"), (2, 512, "unfused"), (1024, 256, "unfused"), (8192, 256, "library")],
)
def test_a_block_trains_fused_on_a_cpu_where_recomputing_is_cheap_or_memory_dear(rows, width, route, monkeypatch):
    monkeypatch.setattr("fusedact.policy.ranking.this_processor", lambda: None)
    x, first, second = torch.ones(rows, width), torch.ones(1024, width), torch.ones(width, 1024)
    problem = problem_of(lambda: fusedact.mlp(x.requires_grad_(), first, None, second, None, activation="gelu"))
    assert should_fuse(1, "gelu", problem).route == route


@pytest.fixture
def broken_compiler(monkeypatch):
    """A card on which no kernel compiles, with CPU tensors standing for its own so that PyTorch's ops give values."""
    pytest.importorskip("triton")

    def fail(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", fail)
    monkeypatch.setattr(device, "_warned", False)
    with fusedact.testing.compiled_for("sm_90"):
        yield


def test_auto_warns_once_and_goes_on_when_triton_fails(broken_compiler):
    with warnings.catch_warnings(record=True) as caught, fusedact.record() as calls:
        warnings.simplefilter("always")
        for rows in (16384, 32768):
            x = meta(rows, 768, grad=True)
            fusedact.linear(x, meta(3072, 768), activation="gelu").sum().backward()
            assert x.grad.shape == x.shape
    assert ["C compiler" in str(warning.message) for warning in caught] == [True]
    assert all(call.route == "library" and "C compiler" in call.reason for call in calls)


def test_a_forced_route_raises_when_triton_fails(broken_compiler):
    with fusedact.options(route="triton"), pytest.raises(RuntimeError, match=r"cannot run.*C compiler"):
        fusedact.linear(meta(8, 8), meta(8, 8))


@pytest.mark.parametrize("name", ["linear", "gated_mlp"])
@pytest.mark.parametrize("world", ["gpu-library"], indirect=True)
def test_a_failure_in_backward_still_gives_the_right_gradients(world, name, monkeypatch):
    ours, plain, tensors = setup(name, world.device)
    y = ours(*tensors)
    monkeypatch.setattr(device, "_warned", False)
    # Undoing a setattr would leave the interpreter's method on this kernel for good.
    monkeypatch.setitem(vars(pointwise.pointwise_kernel), "run", lambda *args, **kwargs: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert_same(gradients(y, tensors), gradients(plain(*tensors), tensors))


def test_a_driver_that_cannot_start_is_a_reason(monkeypatch):
    pytest.importorskip("triton")
    card = SimpleNamespace(name="A card", major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(device, "driver", None)
    monkeypatch.setattr(device, "_warned", False)
    with pytest.warns(RuntimeWarning, match="Triton cannot start"):
        assert device._describe_card.__wrapped__(0).startswith("Triton cannot start")
    card.major = 7
    assert "compute capability 8.0" in device._describe_card.__wrapped__(0)


def test_thousands_of_shapes_leave_the_caches_bounded():
    x, weight = torch.ones(2500, 2), torch.ones(3, 2)
    with fusedact.options(route="library"):
        for rows in range(1, 2501):
            fusedact.linear(x[:rows], weight, activation="relu")
    assert len(dispatch._entries) == dispatch.MAX_PLANS


def test_memory_grows_no_faster_than_the_rows(fused):
    def allocated(rows):
        shapes = (rows, 16), (64, 16), (64,), (16, 64), (16,)
        tensors = [fused.randn(*shape, grad=True) for shape in shapes]
        step = lambda: gradients(fusedact.mlp(*tensors, activation="gelu"), tensors)  # noqa: E731
        step()  # cuBLAS allocates its workspace
        return fusedact.policy.timing.peak_memory(step, tensors[0].device)

    small = allocated(128)
    assert 5 * small < allocated(1280) <= 10 * small


def test_many_threads(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PLANS", 8)
    monkeypatch.setattr(dispatch, "_entries", {})
    weight = torch.randn(32, 16, requires_grad=True)

    def work(rows):
        x = torch.randn(rows % 23 + 1, 16)
        assert_same(*(gradients(ops.linear(x, weight, activation="silu"), weight) for ops in (fusedact, harness)))

    with fusedact.options(route="library"), fusedact.record() as calls, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(400)))
    assert len(calls) == 400


def python(code, **environment):
    command = [sys.executable, "-c", f"import os; os.environ.update({environment})\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, cwd=harness.ROOT)


def test_import_changes_nothing_and_trains_without_triton():
    result = python(
        """
import sys, torch
sys.modules["triton"] = None
import fusedact
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules and "triton_kernels" not in sys.modules
weight = torch.ones(3, 2, requires_grad=True)
with fusedact.options(route="library"):
    fusedact.linear(torch.ones(4, 2), weight, activation="relu").sum().backward()
with fusedact.record() as calls:
    fusedact.linear(torch.ones(4, 2), weight, activation="relu")
print(weight.grad.unique().item(), calls[0].reason)
"""
    )
    assert result.stdout.startswith("4.0") and "Triton is not installed" in result.stdout, result.stderr


def test_the_route_from_the_environment():
    code = "import fusedact; print(fusedact.should_fuse(0, 'relu').route)"
    assert python(code, FUSEDACT_ROUTE="library").stdout == "library\n"
    assert "ValueError: FUSEDACT_ROUTE must be" in python(code, FUSEDACT_ROUTE="fast").stderr


@pytest.mark.parametrize(
    ("size", "gradients", "route"), [(7, False, "triton"), (7, True, "unfused"), (56, True, "triton")]
)
def test_a_small_norm_on_a_gpu_is_fused_unless_it_needs_a_python_backward(size, gradients, route):
    """Its forward has one launch fewer than PyTorch's, which takes three for the norm and one for relu."""
    pytest.importorskip("triton")
    x = torch.empty(64, 256, size, size, dtype=torch.bfloat16, device="meta", requires_grad=gradients)
    with fusedact.testing.compiled_for("sm_90"), fusedact.record() as calls:
        fusedact.batch_norm(x, None, None, training=True, activation="relu")
    assert [call.route for call in calls] == [route]
