"""linear_cross_entropy, and the loss on logits that `fuse` calls."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedact
from fusedact.backends import losses
from fusedact.functional.losses import cross_entropy
from fusedact.policy.timing import peak_memory
from tests.support import ptx
from tests.support.harness import DTYPES, assert_accurate, exact_noise
from tests.support.harness import cross_entropy as plain_loss
from tests.support.harness import linear_cross_entropy as plain

KERNEL = "cross_entropy_kernel"


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"CPU_CHUNK_ROWS": 16, "GPU_CHUNK_ROWS": 16, "CHUNK_BYTES": 0}.items():
        monkeypatch.setattr(losses, name, value)


@pytest.fixture
def library():
    with fusedact.options(route="library"):
        yield


def head(world=None, dtype=torch.float32, rows=(3, 13), features=16, classes=70):
    target = torch.randint(classes, rows)
    target.view(-1)[::5] = -100
    tensors = torch.randn(*rows, features).to(dtype), (torch.randn(classes, features) / 4).to(dtype), target
    return dict(zip(("input", "weight", "target"), [each.to(world.device if world else "cpu") for each in tensors]))


def outcome(function, arguments, frozen=(), dtype=None):
    floating = {name: each for name, each in arguments.items() if torch.is_tensor(each) and each.is_floating_point()}
    floating = {name: each.detach().to(dtype or each.dtype) for name, each in floating.items()}
    leaves = {name: each.requires_grad_() for name, each in floating.items() if name not in frozen}
    loss = function(**arguments | floating)
    gradients = torch.autograd.grad(loss, [*leaves.values()], exact_noise(loss.shape).to(loss)) if leaves else ()
    return {"output": loss.detach(), **dict(zip(leaves, gradients))}


def check(world, arguments, frozen=(), function=fusedact.linear_cross_entropy, reference=plain):
    with world.on_route():
        got = outcome(function, arguments, frozen)
    assert (KERNEL in world.launches) == world.has_kernels
    exact, eager = (outcome(reference, arguments, frozen, dtype) for dtype in (torch.float64, None))
    for name, tensor in got.items():
        assert tensor.dtype == eager[name].dtype, name
        assert_accurate(tensor, exact[name], eager[name], next(iter(arguments.values())).dtype, name)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("dtype", "reduction"), list(zip(DTYPES, ["none", "sum", "mean"])))
def test_every_route(world, dtype, reduction):
    check(world, head(world, dtype) | {"bias": world.randn(70, dtype=dtype), "reduction": reduction})


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_operand_of_the_epilogue_gets_its_gradient(fused, dtype):
    epilogue = {"scale": fused.tensor(1.5), "bias": fused.randn(70), "output_scale": fused.randn(70) * 3}
    check(fused, head(fused, dtype) | epilogue | {"activation": "tanh", "label_smoothing": 0.2})


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("frozen", [("weight",), ("input",), ("input", "weight")], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_frozen_operands(fused, frozen, reduction):
    arguments = head(fused)
    arguments["target"].clamp_(min=3)
    check(fused, arguments | {"reduction": reduction, "ignore_index": 3}, frozen)


@pytest.mark.usefixtures("small_chunks")
def test_a_function_as_the_activation_and_its_parameter(fused):
    def with_cap(loss):
        return lambda cap, **rest: loss(activation=lambda z: cap * torch.tanh(z / cap), **rest)

    def reference(input, weight, target, activation):
        return plain_loss(activation(F.linear(input, weight)), target)

    arguments = head(fused) | {"cap": fused.randn(70).abs() + 1}
    check(fused, arguments, function=with_cap(fusedact.linear_cross_entropy), reference=with_cap(reference))


def test_rows_of_several_tiles_that_start_with_masked_classes(fused):
    arguments = head(fused, rows=(3,), classes=8200) | {"bias": fused.randn(8200)}
    arguments["bias"][:4100] = -math.inf
    arguments["target"] = fused.tensor([4100, -100, 8199], torch.int64)
    check(fused, arguments)


@pytest.mark.parametrize("rows", [(), (1,)], ids=str)
def test_one_row(fused, rows):
    check(fused, head(fused, rows=rows) | {"target": fused.tensor(7, torch.int64).reshape(rows), "reduction": "none"})


@pytest.mark.parametrize(("dtype", "reduction"), list(zip(DTYPES, ["mean", "none", "sum"])))
def test_the_loss_on_strided_logits(fused, dtype, reduction):
    logits, target = fused.randn(13, 3, 71, dtype=dtype).transpose(0, 1)[..., 1:], head(fused)["target"]
    arguments = {"logits": logits, "target": target.mT.contiguous().mT, "reduction": reduction, "label_smoothing": 0.1}
    check(fused, arguments, function=cross_entropy, reference=plain_loss)


def test_large_logits_lose_no_digits(fused):
    arguments = {"logits": fused.randn(3, 13, 70) - 3000, "target": head(fused)["target"]}
    check(fused, arguments, function=cross_entropy, reference=plain_loss)


def test_no_rows(fused):
    x, logits = fused.randn(0, 4, grad=True), fused.randn(0, 5, grad=True)
    weight, target = fused.randn(5, 4, grad=True), fused.tensor([], torch.int64)
    loss = fusedact.linear_cross_entropy(x, weight, target, reduction="sum") + cross_entropy(logits, target)
    loss.backward()
    assert loss.isnan() and not weight.grad.any() and logits.grad.shape == (0, 5)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", math.nan), ("sum", 0.0)])
def test_every_label_ignored(world, reduction, expected):
    x, weight = world.randn(4, 8, grad=True), world.randn(5, 8, grad=True)
    loss = fusedact.linear_cross_entropy(x, weight, world.tensor([-100] * 4, torch.int64), reduction=reduction)
    (loss / 0).backward()  # as when the batch has no items
    assert loss.item() == pytest.approx(expected, nan_ok=True) and not weight.grad.any() and not x.grad.any()


@pytest.mark.parametrize(
    ("logit", "epilogue", "expected"),
    [(60, {"scale": 1 / 30, "activation": "tanh", "output_scale": 30}, 28.9208), (8, {"scale": 0.125}, 1.31326)],
)
def test_a_soft_cap_and_a_scale(world, logit, epilogue, expected):
    x, weight, target = world.tensor([[1]]), world.tensor([[logit], [0]]), world.tensor([1], torch.int64)
    assert fusedact.linear_cross_entropy(x, weight, target, **epilogue).item() == pytest.approx(expected, rel=1e-5)


def test_float16_keeps_small_gradients_under_a_loss_scale(fused):
    """One token of a mean over 4,096."""
    half, target = torch.float16, fused.tensor([0], torch.int64)
    weight, logits = (fused.tensor(torch.zeros(shape), half, grad=True) for shape in [(16384, 1), (1, 16384)])
    loss = fusedact.linear_cross_entropy(fused.tensor([[1]], half), weight, target) + cross_entropy(logits, target)
    (loss / 4096 * 1024).backward()
    assert [weight.grad[1, 0].item(), logits.grad[0, 1].item()] == pytest.approx([1.526e-5] * 2, rel=1e-3)


@pytest.mark.usefixtures("library")
def test_a_float16_mean_over_many_tokens_keeps_small_gradients():
    x, weight = torch.zeros(4096, 1).half(), torch.zeros(16384, 1).half().requires_grad_()
    x[0] = 1
    (fusedact.linear_cross_entropy(x, weight, torch.zeros(4096).long()) * 1024).backward()
    assert weight.grad[1, 0].item() == pytest.approx(1.526e-5, rel=1e-3)


def test_float16_does_not_overflow_under_a_large_scale(fused):
    arguments = head(fused, torch.float16)
    check(fused, arguments | {"input": arguments["input"] / 512, "scale": 512.0})


def test_the_loss_scale_of_float16_does_not_overflow_a_sum_under_autocast(fused):
    x, weight = fused.tensor([[64]] * 16), fused.tensor([[0], [0]], grad=True)
    with torch.autocast(fused.device, torch.float16):
        loss = fusedact.linear_cross_entropy(x, weight, fused.tensor([0] * 16, torch.int64))
    assert torch.autograd.grad(loss, weight)[0].flatten().tolist() == [-32, 32]


@pytest.mark.usefixtures("small_chunks")
def test_chunks_are_summed_in_float32(fused):
    rows = 1024 if fused.route == "library" else 544  # from 256 on, bfloat16 would drop each chunk's 1
    x, weight = fused.tensor([[1]] * rows, torch.bfloat16), fused.tensor([[0], [0]], torch.bfloat16, grad=True)
    losses.CPU_CHUNK_ROWS = 2 if fused.route == "library" else 16
    fusedact.linear_cross_entropy(x, weight, fused.tensor([0] * rows, torch.int64), reduction="sum").backward()
    assert weight.grad.flatten().tolist() == [-rows / 2, rows / 2]


@pytest.mark.parametrize(("reduction", "dy", "expected"), [("none", [0, 3], 3), ("sum", 2, 3), ("mean", 4, 3)])
def test_backward_twice(world, reduction, dy, expected):
    weight = world.tensor([[0], [0]], grad=True)
    target = world.tensor([0, 0], torch.int64)
    loss = fusedact.linear_cross_entropy(world.tensor([[1], [2]]), weight, target, reduction=reduction)
    passes = [torch.autograd.grad(loss, weight, world.tensor(dy), retain_graph=again) for again in (True, False)]
    assert [gradient.flatten().tolist() for (gradient,) in passes] == [[-expected, expected]] * 2


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_double_backward(reduction):
    def penalty(function):
        def run(input, **rest):
            (gradient,) = torch.autograd.grad(function(input, **rest).square().sum(), input, create_graph=True)
            return gradient.square().sum()

        return run

    settings = {"reduction": reduction, "label_smoothing": 0.1}
    of_head = head() | {"bias": torch.randn(70), "scale": torch.tensor(0.7), "activation": "tanh"} | settings
    of_logits = {"input": torch.randn(3, 13, 70), "target": of_head["target"]} | settings
    for arguments, *functions in (
        (of_head, fusedact.linear_cross_entropy, plain),
        (of_logits, cross_entropy, plain_loss),
    ):
        torch.testing.assert_close(*[outcome(penalty(each), arguments) for each in functions], rtol=1e-4, atol=1e-5)


def test_autocast(fused):
    def plain(input, weight, target, bias):
        return plain_loss(F.linear(input, weight, bias), target)

    arguments = head(fused) | {"bias": fused.randn(70)}
    with fused.on_route() as calls:
        got, eager = (
            outcome(torch.autocast(fused.device, torch.bfloat16)(each), arguments)
            for each in (fusedact.linear_cross_entropy, plain)
        )
    assert calls[0].problem.dtype == torch.bfloat16 and {each.dtype for each in got.values()} == {torch.float32}
    for name, exact in outcome(plain, arguments, dtype=torch.float64).items():
        assert_accurate(got[name], exact, eager[name], torch.bfloat16, name)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_under_a_checkpoint(reduction):
    arguments = head() | {"reduction": reduction}
    got = outcome(partial(checkpoint, fusedact.linear_cross_entropy, use_reentrant=False), arguments)
    torch.testing.assert_close(got, outcome(plain, arguments))


@pytest.mark.slow
@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend):
    compiled = torch.compile(fusedact.linear_cross_entropy, fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 13), (4, 9):
        arguments = head(rows=rows) | {"scale": 0.5, "activation": "tanh", "label_smoothing": 0.1}
        with fusedact.record() as calls:
            got = outcome(compiled, arguments)
        assert [call.route for call in calls] == ["library"]
        torch.testing.assert_close(got, outcome(plain, arguments))


@pytest.mark.usefixtures("library", "small_chunks")
@pytest.mark.parametrize("frozen", [(), ("weight",)], ids=str)
def test_it_does_eagers_arithmetic(frozen):
    def flops(function):
        with torch.profiler.profile(record_shapes=True) as trace:
            outcome(function, head(), frozen)
        first = {"aten::mm": 0, "aten::addmm_": 1}  # of the factors, among the arguments
        factors = [event.input_shapes[first[event.name] :] for event in trace.events() if event.name in first]
        with FlopCounterMode(display=False) as counter:
            outcome(function, head(), frozen)
        return sum(2 * math.prod(a) * b[1] for a, b, *_ in factors), counter.get_total_flops()

    assert flops(fusedact.linear_cross_entropy) == flops(plain) == (2 * 39 * 16 * 70 * (3 - len(frozen)),) * 2


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(("dtype", "frozen"), [(torch.float32, ()), (torch.bfloat16, ()), (torch.float32, ("weight",))])
def test_memory_does_not_grow_with_the_rows(dtype, frozen, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_BYTES", 0)

    def beyond_the_gradients(rows, classes=512):
        arguments = head(dtype=dtype, rows=(rows,), features=128, classes=classes)
        peak = peak_memory(lambda: outcome(fusedact.linear_cross_entropy, arguments, frozen), torch.device("cpu"))
        return peak - sum(arguments[name].nbytes for name in ("input", "weight") if name not in frozen)

    assert beyond_the_gradients(2560) <= beyond_the_gradients(256) + 16 * 2560  # a few numbers for each row
    if dtype == torch.float32:  # and nothing of the weight's size, but for its gradient
        assert beyond_the_gradients(4, classes=8192) < 8192 * 128


@pytest.mark.parametrize("label", [70, -1, 2**40])
def test_a_label_out_of_bounds(world, label):
    if world.device != "cpu":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    arguments = head()
    arguments["target"][1, 1] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        fusedact.linear_cross_entropy(**arguments)
    assert not world.launches


def test_the_kernel_never_reads_at_a_label(triton, monkeypatch):
    """On a GPU, it may start before the labels' check has failed. The interpreter refuses any stray access."""
    monkeypatch.setattr(losses, "_checked_labels", lambda op, target, classes: target)
    arguments = head(triton, rows=(3,)) | {"target": triton.tensor([70, -7, 2**32 + 1], torch.int64)}
    got = outcome(fusedact.linear_cross_entropy, arguments | {"reduction": "none"})["output"]
    torch.testing.assert_close(got, F.linear(arguments["input"], arguments["weight"]).logsumexp(1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(70, 15)}, ValueError, r"\(3, 13, 16\) and weight \(70, 15\) do not fit"),
        ({"weight": torch.ones(0, 16)}, ValueError, "have no classes"),
        ({"weight": torch.ones(70, 16).half()}, TypeError, "weight is torch.float16"),
        ({"target": torch.zeros(39).long()}, ValueError, "one label for each row"),
        ({"target": torch.zeros(3, 13)}, TypeError, "must be torch.int64"),
        ({"target": None}, TypeError, "target must be a tensor"),
        ({"bias": torch.ones(13, 1)}, ValueError, "one for each of the 70 classes"),
        ({"reduction": "average"}, ValueError, "reduction must be"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fusedact.linear_cross_entropy(**head() | change)


@pytest.mark.slow
def test_the_compiled_kernel_passes_its_check_at_first_use(compiled):
    with ptx.checked():
        check(compiled, head(compiled, torch.bfloat16) | {"scale": 0.5, "activation": "tanh", "output_scale": 2.0})
        arguments = {"logits": compiled.randn(3, 13, 70), "target": head(compiled)["target"]}
        check(compiled, arguments, function=cross_entropy, reference=plain_loss)
