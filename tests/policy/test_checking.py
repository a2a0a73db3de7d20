"""The check at first use, on kernels that are compiled for sm_90 and run in the PTX executor."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact import trust
from fusedact.activations import TABLE
from fusedact.ir.layout import Layout
from fusedact.policy import cache, checking, plan, samples, trials
from fusedact.rewrite.patterns.norm import fold
from fusedact.triton_kernels.common.launch import Launch
from tests.support import ptx
from tests.support.harness import CUDA, ROOT, assert_accurate, exact_noise

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def checks(executor, monkeypatch):
    """The problems that have been compared with PyTorch."""
    compared, faults = [], trials.faults
    monkeypatch.setattr(trials, "faults", lambda *args, **rest: compared.append(args[0]) or faults(*args, **rest))
    monkeypatch.setattr(checking, "_warned_of", set())
    return compared


@contextmanager
def process(wrong=lambda name, text: False, route="auto"):
    """As a new process. The kernels that `wrong` picks by name and PTX add where they should multiply, and so on."""

    def edit(text):
        name = text.partition(".entry ")[2].partition("(")[0]
        return text.replace("mul.f32", "sub.f32").replace("add.f32", "sub.f32") if wrong(name, text) else text

    with ptx.executed_for("sm_90", edit=edit) as launches, ptx.checked(), fusedact.options(route=route):
        yield launches


def is_backward(name, text):
    """Of the passes here, only backward's sum across threads."""
    return name == "pointwise_kernel" and "shfl" in text


def is_forward(name, text):
    return name == "pointwise_kernel" and "shfl" not in text


def step(function, activation="silu", rows=208, dy=exact_noise):
    generator = torch.Generator().manual_seed(0)
    x, bias = (torch.randn(shape, generator=generator).requires_grad_() for shape in ((rows, 32), (32,)))
    y = function(x, bias, activation=activation)
    return [y, *torch.autograd.grad(y, [x, bias], dy(y.shape))]


def in_pytorch(x, bias, activation):
    return TABLE[activation].reference(x + bias)


def assert_right(activation="silu", **how):
    for got, expected in zip(step(fusedact.bias_activation, activation, **how), step(in_pytorch, activation, **how)):
        assert_accurate(got, expected.detach().double(), expected, torch.float32)


@contextmanager
def one_warning(match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert len(caught) == 1 and match in str(caught[0].message), [str(each.message) for each in caught]


def verdict_files():
    return sorted(cache.location().with_name("verdicts").iterdir())


def test_each_kernel_is_checked_once_on_a_smaller_problem(checks):
    with process() as launches:
        assert_right(rows=1024)
        assert checks and all(problem.result.shape[0] < 1024 for problem in checks)
        checks.clear()
        launches.clear()
        assert_right(rows=1008)
    assert not checks
    assert [launch.name for launch in launches] == ["pointwise_kernel", "pointwise_kernel", "total_kernel"]


def test_a_repeated_call_does_not_reach_the_barrier(checks, monkeypatch):
    with process():
        assert_right()
        monkeypatch.delattr(trust, "is_required")
        assert_right()


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (is_forward, "the result is off"),
        (is_backward, "the gradient of"),
        (lambda name, _: name == "total_kernel", "the gradient of bias is off"),
    ],
    ids=["forward", "backward", "sums"],
)
def test_a_wrong_kernel_never_serves(checks, wrong, fault):
    for _ in range(2):
        checks.clear()
        checking._warned_of.clear()
        with process(wrong), one_warning(fault):
            assert_right()
            assert_right()
            assert_right(rows=336)
    assert not checks  # in the second process
    for route in ("triton", "library"):
        message = f"forced route '{route}'.*for bias_activation with the activation silu does not match.*{fault}"
        with process(wrong, route), pytest.raises(RuntimeError, match=message):
            assert_right()


@pytest.mark.parametrize("wrong", [is_forward, is_backward])
def test_the_other_direction_is_judged_on_its_own(checks, wrong):
    with process(wrong) as launches, one_warning("does not match"):
        assert_right()
        launches.clear()
        assert_right()
    still_ours = ["pointwise_kernel", "total_kernel"] if wrong is is_forward else ["pointwise_kernel"]
    assert [launch.name for launch in launches] == still_ours


def test_a_wrong_backward_is_found_after_a_wrong_forward(checks):
    with process(lambda name, _: name == "pointwise_kernel") as launches, one_warning("does not match"):
        assert_right()
        launches.clear()
        assert_right()
    assert not launches


def test_backward_is_checked_for_each_layout_of_dy(checks):
    with process():
        assert_right()
        checks.clear()
        assert_right(dy=lambda shape: torch.ones(()).expand(shape))
    assert len(checks) == 1


def test_a_wrong_product_gives_way_to_the_vendors_and_one_pass(checks):
    x, weight, bias = torch.randn(24, 32), torch.randn(16, 32), torch.randn(16)
    with (
        process(lambda name, _: name == "matmul_pointer") as launches,
        one_warning("matmul_pointer for linear"),
        fusedact.record() as calls,
    ):
        y = fusedact.linear(x, weight, bias, activation="silu")
    torch.testing.assert_close(y, F.silu(F.linear(x, weight, bias)))
    assert launches[-1].name == "pointwise_kernel"
    assert calls[0].route == "library" and "does not match PyTorch" in calls[0].reason


def test_the_gradient_rules_and_the_fold_are_checked(checks):
    dy, z, vectors = torch.randn(48, 32), torch.randn(48, 32), list(torch.rand(5, 24) + 0.5)
    calls = {
        "get_fused_dy_activation": lambda: fusedact.get_fused_dy_activation(dy, F.silu(z), "silu", preactivation=z),
        "get_fused_bias_gradient": lambda: fusedact.get_fused_bias_gradient(z[0], dy),
        "fold_kernel for batch_norm": lambda: fold(*vectors, 1e-5),
    }
    for name, call in calls.items():
        expected = call()
        with process(lambda *_: True), one_warning(name):
            torch.testing.assert_close([call(), call()], [expected] * 2)
        for file in verdict_files():
            file.unlink()
        with process() as launches:
            call()
            launches.clear()
            torch.testing.assert_close(call(), expected)
        assert launches


def test_a_gradient_rule_passes_with_an_output_that_is_broadcast(checks):
    dy, y = torch.randn(48, 32), torch.rand(32).expand(48, 32)
    with process(route="triton"):
        torch.testing.assert_close(fusedact.get_fused_dy_activation(dy, y, "sigmoid"), dy * y * (1 - y))
    assert checks


@pytest.mark.slow
def test_every_kernel_of_a_block_and_of_a_convolution_is_reached(checks):
    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)

    images = ones(2, 12, 12, 16).permute(0, 3, 1, 2)
    with process(route="triton") as launches:
        for y in (
            fusedact.gated_mlp(ones(1024, 64), ones(128, 64), ones(128, 64), ones(64, 128)),
            fusedact.depthwise_conv2d(images, ones(16, 1, 3, 3), ones(16), padding=1, activation="relu6"),
            fusedact.conv2d(images, ones(16, 16, 3, 3), stride=2, activation="relu"),
            fusedact.group_norm(images, 4, ones(16), ones(16), activation="silu"),
        ):
            y.sum().backward()
    assert {"matmul_tma", "sliding_kernel", "convolution_kernel", "moments_kernel"} <= {each.name for each in launches}


@pytest.mark.slow
def test_a_block_in_chunks_is_checked_on_a_chunk(checks, monkeypatch):
    monkeypatch.setattr(plan, "chunk_rows", lambda *_: 500)
    x, up, down = torch.randn(1008, 16), torch.randn(32, 16), torch.randn(16, 32) / 32
    with process(route="library"):
        y = fusedact.mlp(x, up, None, down, None, activation="silu")
    torch.testing.assert_close(y, F.silu(x @ up.T) @ down.T)
    assert checks and all(problem.result.shape[0] <= 336 for problem in checks)


@triton.jit
def cube(z):
    return z * z * z


@triton.jit
def cube_backward(dy, z):
    return dy * 3 * z * z


@triton.jit
def square_backward(dy, z):
    return dy * 2 * z


@pytest.fixture
def register():
    def registered(name, reference, backward=cube_backward):
        TABLE.pop(name, None)
        return fusedact.register_activation(name, reference=reference, forward=cube, backward=backward).name

    before = dict(TABLE)
    yield registered
    TABLE.clear()
    TABLE.update(before)


def test_a_users_wrong_activation_never_serves(checks, register):
    with process():
        assert_right(register("right", lambda z: z**3))
        with one_warning("the activation same_kernel does not match PyTorch"):
            assert_right(register("same_kernel", lambda z: z * z.abs()))
        with one_warning("the gradient of"):
            assert_right(register("wrong_backward", lambda z: z**3, square_backward))
    with process(route="triton"), pytest.raises(RuntimeError, match="bias_activation with the activation same_kernel"):
        assert_right("same_kernel")


def test_a_verdict_on_a_users_activation_lasts_until_its_reference_changes(checks, register):
    with process(), one_warning("does not match"):
        assert_right(register("mine", lambda z: z * z.abs()))
    for is_known in (False, True):
        checks.clear()
        with process(route="triton"):
            assert_right(register("mine", lambda z: z**3))
        assert bool(checks) != is_known


def test_a_users_reference_is_probed_on_the_cpu_whatever_the_default_device(register):
    devices = []
    name = register("mine", lambda z: devices.append(z.device.type) or z**3)
    devices.clear()
    with torch.device("meta"):
        checking._fingerprint(TABLE[name])
    assert devices == ["cpu"]


def test_a_scalar_on_the_host_is_not_fetched_from_the_device():
    scalar = samples.zeros(Layout.of(torch.tensor(2.0)), torch.device("meta"))
    assert scalar.is_cpu and scalar.item() == 0


def normalized(activation="relu", norm=fusedact.batch_norm):
    """What a checkpointed step of BatchNorm and dropout shows to its surroundings."""
    torch.manual_seed(0)
    x, running = torch.randn(4, 8, 4, 4, requires_grad=True), [torch.zeros(8), torch.ones(8)]
    seen = []

    def block(x):
        return F.dropout(norm(x, *running, training=True, activation=activation))

    with fusedact.record() as calls:
        y = checkpoint(block, x, use_reentrant=False)
        (gradient,) = torch.autograd.grad(y, x, exact_noise(y.shape))
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: seen.append(tensor) or tensor, lambda x: x):
            norm(x.bfloat16(), None, None, training=True, activation=activation)
    return {"values": [y, gradient, *running, torch.get_rng_state()], "saved": seen, "calls": len(calls)}


def test_a_first_call_inside_a_checkpoint_is_like_a_later_one(checks):
    with process(route="triton"):
        first = normalized()
        assert checks
        checks.clear()
        torch.testing.assert_close(first, normalized(), rtol=0, atol=0)
    assert not checks


def test_a_wrong_kernel_does_not_condemn_those_that_ran_beside_it(checks, register):
    x, running = torch.randn(4, 8, 4, 4), [torch.zeros(8), torch.ones(8)]
    expected = [tensor.clone() for tensor in running]
    z = F.batch_norm(x, *expected, training=True)
    with process(), one_warning("does not match"):
        y = fusedact.batch_norm(x, *running, training=True, activation=register("mine", lambda z: z * z.abs()))
        torch.testing.assert_close([y, *running], [z * z.abs(), *expected])
        with fusedact.options(route="triton"):
            torch.testing.assert_close(fusedact.batch_norm(x, None, None, training=True, activation="relu"), z.relu())
            fusedact.batch_norm(x, *running, training=True, activation="relu")


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def test_a_dispatch_mode_sees_nothing_of_it(checks):
    modes = Noting(), Noting()
    with process(route="triton"):
        for mode in modes:
            with mode:
                assert_right()
    assert checks and modes[0].ops == modes[1].ops


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.autograd.set_detect_anomaly(True)],
    ids=["inference", "autocast", "anomaly"],
)
def test_the_callers_settings_do_not_reach_it(checks, context):
    x = (torch.rand(48, 32) + 1).requires_grad_()
    with process(route="triton"), context():
        y = fusedact.apply_activation(x, "sqrt")
        if y.requires_grad:
            y.backward(torch.ones_like(y))
        assert torch.is_anomaly_check_nan_enabled()
    torch.testing.assert_close(y, x.sqrt())
    assert checks


def test_during_a_capture_an_unchecked_kernel_gives_way_until_it_ends(checks, monkeypatch):
    with process() as launches:
        with monkeypatch.context() as capture, one_warning("while a CUDA graph is captured"):
            for module in (checking, plan):
                capture.setattr(module, "is_capturing", lambda device: True)
            assert_right()
            assert_right()
            with fusedact.options(route="triton"), pytest.raises(RuntimeError, match="CUDA graph"):
                assert_right()
        assert not launches and not checks
        assert_right()
        assert checks and launches[-1].name == "total_kernel"
    with process() as launches:  # a stored verdict needs no launch
        monkeypatch.setattr(checking, "is_capturing", lambda device: True)
        assert_right()
    assert launches[-1].name == "total_kernel"


def test_running_out_of_memory_is_no_verdict(checks, monkeypatch):
    def draw(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as full, process() as launches, one_warning("could not be checked: OutOfMemoryError"):
        full.setattr(samples, "draw", draw)
        assert_right()
    assert not launches and not cache.location().parent.exists()
    with process(route="triton"):
        assert_right()


@pytest.mark.parametrize(
    "damage", [b"", b"\xff\x00", b"[" * 10**5, b'{"kernel": ["other"], "fault": null}', b"[]"], ids=len
)
def test_a_damaged_verdict_is_reached_again(checks, damage):
    for _ in range(2):
        checks.clear()
        checking._warned_of.clear()
        with process(is_forward), one_warning("does not match"):
            assert_right()
        assert len(checks) == 2
        for file in verdict_files():
            file.write_bytes(damage)


def test_an_unwritable_folder_costs_nothing_more_in_this_process(checks):
    cache.location().parent.write_text("a file, where the folder should be")
    with process(is_forward), one_warning("does not match"):
        assert_right()
        checks.clear()
        assert_right(rows=336)
    assert not checks


def test_threads_that_meet_a_wrong_kernel_together_share_its_check(checks, monkeypatch):
    both, executing = threading.Barrier(2), threading.Lock()
    x = torch.randn(48, 32)

    def launch_and_meet(*arguments):
        try:
            with executing:  # the executor runs one launch at a time
                launch(*arguments)
        except trust.UncheckedKernel:
            both.wait(60)
            raise

    with process(is_forward), one_warning("does not match"), monkeypatch.context() as patch:
        shared = plan.Plan(*_decided(x), forced=False)
        launch = Launch.__call__
        patch.setattr(Launch, "__call__", launch_and_meet)
        with ThreadPoolExecutor(2, initializer=ptx.enter_thread) as threads:
            results = list(threads.map(lambda _: shared.forward(x, None, None, None)[0], range(2)))
    torch.testing.assert_close(results, [F.silu(x)] * 2)
    assert len(checks) == 1


def _decided(x):
    with fusedact.options(route="unfused"), fusedact.record() as calls:
        fusedact.apply_activation(x, "silu")
    return calls[0].problem, fusedact.should_fuse(0, "silu", calls[0].problem)


def test_interpreted_and_meta_kernels_are_not_checked(checks):
    with trust.required_on("cpu"), fusedact.testing.interpreted(), fusedact.options(route="triton"):
        assert_right()
    with (
        trust.required_on("cuda"),
        fusedact.testing.compiled_for("sm_90") as launches,
        fusedact.options(route="triton"),
    ):
        fusedact.apply_activation(torch.empty(48, 32, device="meta"), "silu")
    assert len(launches) == 1 and not checks


@pytest.mark.slow
def test_a_second_process_checks_nothing_again_even_on_other_threads(checks):
    with process():
        assert_right()
    script = f"""if True:
        import torch
        from fusedact.policy import trials
        from tests.policy.test_checking import assert_right, process
        del trials.faults
        torch.set_num_threads({torch.get_num_threads() + 1})
        with process(route="triton"):
            assert_right()
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.skipif(not CUDA, reason="It needs a GPU")
def test_on_a_gpu_it_waits_for_a_capture_and_runs_under_autograds_thread(monkeypatch):
    monkeypatch.setattr(checking, "_warned_of", set())
    x, bias = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((4096, 256), (256,)))
    expected, graph = F.silu(x + bias), torch.cuda.CUDAGraph()
    with trust.required_on("cuda"), fusedact.options(route="library"):
        with torch.no_grad(), pytest.warns(RuntimeWarning, match="CUDA graph is captured"), torch.cuda.graph(graph):
            captured = fusedact.bias_activation(x, bias, activation="silu")
        graph.replay()
        y = fusedact.bias_activation(x, bias, activation="silu")
        gradients = torch.autograd.grad(y, [x, bias], expected)
    torch.testing.assert_close([captured, y], [expected] * 2)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, [x, bias], expected), rtol=1e-4, atol=1e-4)
    assert len(verdict_files()) == 3  # the pass, the gradient's pass, and the sum of its partial sums
