"""The ops inside the rest of PyTorch: autocast, higher orders, torch.func, checkpoints and subclasses."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fusedact
from fusedact.policy.timing import peak_memory
from tests.rewrite.compare import torchscript
from tests.support import harness

# Each is a function of the module that supplies the ops, and the shapes of its tensors.
CALLS = {
    "linear": (lambda ops, x, w, b: ops.linear(x, w, b, activation="gelu"), [(2, 8, 8), (8, 8), (8,)]),
    "matmul": (
        lambda ops, x, w, s, r, p: ops.matmul(x, w, activation="prelu", scale=s, residual=r, prelu_weight=p),
        [(8, 8), (2, 8, 8), (8,), (2, 8, 8), (8, 1)],
    ),
    "linear with later stages": (
        lambda ops, x, w, s, r: ops.linear(x, w, activation="tanh", scale=0.5, output_scale=s, output_residual=r),
        [(2, 8, 8), (8, 8), (8,), (8, 8)],
    ),
    "bias_activation": (lambda ops, x, b: ops.bias_activation(x, b, activation="tanh"), [(8, 8), (8,)]),
    "apply_activation": (lambda ops, x: ops.apply_activation(x, activation="mish"), [(8, 8)]),
    "conv2d": (
        lambda ops, x, w, b: ops.conv2d(x, w, b, (2, 1), ((0, 1), (2, 1)), activation="silu"),
        [(2, 3, 5, 6), (4, 3, 2, 3), (4,)],
    ),
    "depthwise_conv2d": (
        lambda ops, x, w, s: ops.depthwise_conv2d(x, w, scale=s, activation="elu"),
        [(2, 3, 5, 6), (6, 1, 2, 3), (6,)],
    ),
    "group_norm": (
        lambda ops, x, w, b: ops.group_norm(x, 2, w, b, activation="silu"),
        [(2, 4, 5, 6), (4,), (4,)],
    ),
    "mlp": (lambda ops, *t: ops.mlp(*t, activation="gelu"), [(8, 8), (8, 8), (8,), (8, 8), (8,)]),
    "mlp from its output": (lambda ops, *t: ops.mlp(*t, None, activation="tanh"), [(8, 8), (8, 8), (8,), (8, 8)]),
    "mlp with a layer scale": (
        lambda ops, x, *t: ops.mlp(x, *t[:4], activation="gelu", output_scale=t[4], residual=x),
        [(8, 8), (8, 8), (8,), (8, 8), (8,), (8,)],
    ),
    "gated_mlp": (lambda ops, x, *w: ops.gated_mlp(x, *w, residual=x), [(2, 4, 8), (8, 8), (8, 8), (8, 8)]),
    "gated_activation": (lambda ops, *t: ops.gated_activation(*t, activation="sigmoid"), [(8, 8), (8, 8)]),
}
every_op = pytest.mark.parametrize("name", CALLS)


def setup(name, device="cpu"):
    """The fused function, the plain one, and their tensors."""
    call, shapes = CALLS[name]
    tensors = [(torch.randn(shape) / 2).to(device).requires_grad_() for shape in shapes]
    return lambda *t: call(fusedact, *t), lambda *t: call(harness, *t), tensors


def gradients(y, tensors, **keywords):
    return torch.autograd.grad(y.float().square().sum(), tensors, materialize_grads=True, **keywords)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@every_op
def test_autocast(world, name):
    ours, plain, tensors = setup(name, world.device)
    with torch.autocast(world.device, torch.bfloat16), world.on_route():
        y, eager = ours(*tensors), plain(*tensors)
    assert y.dtype == eager.dtype
    exact = plain(*tensors)
    for got, expected in zip((y, *gradients(y, tensors)), (exact, *gradients(exact, tensors))):
        assert (got - expected).norm() < 0.03 * expected.norm()
        assert got is y or got.dtype == torch.float32


def test_autocast_keeps_a_float32_residual_stream(world):
    x = world.randn(4, 4)
    with torch.autocast(world.device, torch.bfloat16):
        assert fusedact.linear(x, x, x[0], activation="relu").dtype == torch.bfloat16
        assert fusedact.linear(x, x, residual=x, activation="relu").dtype == torch.float32
    assert fusedact.linear(x, x, x[0], activation="relu").dtype == torch.float32


@pytest.mark.parametrize("name", ["linear", "matmul", "apply_activation", "conv2d", "mlp", "gated_mlp"])
def test_the_output_can_be_modified_in_place(world, name):
    ours, plain, tensors = setup(name, world.device)
    assert_same(gradients(ours(*tensors).add_(1), tensors), gradients(plain(*tensors) + 1, tensors))


def test_modifying_a_saved_output_is_autograds_error(fused):
    y = fusedact.linear(fused.randn(3, 3, grad=True), fused.randn(3, 3), activation="tanh").add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@every_op
def test_nothing_is_overwritten(world, name):
    ours, _, tensors = setup(name, world.device)
    before = [tensor.detach().clone() for tensor in tensors]
    y = ours(*tensors)
    dy = torch.randn_like(y)
    kept = y.detach().clone(), dy.clone()
    y.backward(dy, retain_graph=True)
    once = [tensor.grad.clone() for tensor in tensors]
    y.backward(dy)
    with torch.no_grad():
        ours(*tensors)
    torch.testing.assert_close([tensor.grad for tensor in tensors], [2 * grad for grad in once], rtol=0, atol=0)
    torch.testing.assert_close([y, dy, *tensors], [*kept, *before], rtol=0, atol=0)


def test_a_layer_frees_its_pre_activation_before_the_factors_gradients(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # it would copy a transposed factor
    x, weight = torch.randn(512, 512, requires_grad=True), torch.randn(512, 512, requires_grad=True)
    dy = torch.randn(512, 512)

    def peak(function):
        return peak_memory(lambda: torch.autograd.grad(function(), [x, weight], dy), x.device)

    with fusedact.options(route="library"):
        assert peak(lambda: fusedact.linear(x, weight, activation="gelu")) <= peak(lambda: F.gelu(x @ weight.T)) + 64


@every_op
def test_gradient_penalty(world, name):
    def penalised(function):
        first = gradients(function(*tensors), tensors, create_graph=True)
        return gradients(torch.cat([grad.flatten() for grad in first]) / 100, tensors)

    ours, plain, tensors = setup(name, world.device)
    assert_same(penalised(ours), penalised(plain))


@every_op
def test_a_gradient_that_does_not_depend_on_the_output(fused, name):
    def penalised(function):
        (first,) = torch.autograd.grad(function(*tensors).sum(), tensors[0], create_graph=True)
        return gradients(first, tensors)

    ours, plain, tensors = setup(name, fused.device)
    assert_same(penalised(ours), penalised(plain))


@every_op
def test_batched_upstream_gradients(fused, name):
    ours, plain, tensors = setup(name, fused.device)
    dy = torch.randn(3, *plain(*tensors).shape, device=fused.device)
    assert_same(*(torch.autograd.grad(f(*tensors), tensors, dy, is_grads_batched=True) for f in (ours, plain)))


def test_batched_upstream_gradients_of_a_call_that_a_dispatch_mode_watched(fused):
    ours, plain, tensors = setup("linear", fused.device)
    with FlopCounterMode(display=False), fused.on_route():
        results = ours(*tensors), plain(*tensors)
    dy = torch.randn(3, *results[0].shape, device=fused.device)
    assert_same(*(torch.autograd.grad(y, tensors, dy, is_grads_batched=True) for y in results))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*")
@every_op
def test_jit_trace(name):
    ours, plain, tensors = setup(name)
    others = [torch.randn_like(tensor) for tensor in tensors]
    assert_same(torchscript("trace")(ours, tensors)(*others), plain(*others))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize(("stride", "zeros"), [(1, (1, 1)), (2, (1, 1)), (4, (1, 1)), (3, (0, 0))])
def test_a_traced_layer_with_same_padding_takes_other_sizes(stride, zeros):
    weight, x = torch.randn(4, 3, 3), torch.randn(5, 3, 9)
    layer = lambda x: fusedact.conv1d(x, weight, stride=stride, padding="same", activation="relu")  # noqa: E731
    traced = torchscript("trace")(layer, torch.randn(2, 3, 6))
    assert_same(traced(x), F.conv1d(F.pad(x, zeros), weight, stride=stride).relu())


TRANSFORMS = {
    "vmap of grad": lambda f, x: torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(torch.stack([x, 2 * x])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
}


@pytest.mark.parametrize("name", ["linear", "conv2d", "gated_mlp"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("compiled", [False, True])
def test_torch_func(name, transform, compiled):
    ours, plain, (x, *rest) = setup(name)
    x, rest = x.detach(), [tensor.detach() for tensor in rest]
    run = lambda x: transform(lambda x: ours(x, *rest), x)  # noqa: E731
    torch.compiler.reset()
    got = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x)
    assert got.any()
    assert_same(got, transform(lambda x: plain(x, *rest), x))


def test_forward_mode():
    ours, plain, (x, *rest) = setup("linear")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        assert_same(*(forward_ad.unpack_dual(f(dual, *rest)).tangent for f in (ours, plain)))


@pytest.mark.parametrize("name", ["linear", "mlp", "mlp with a layer scale", "gated_activation"])
def test_forward_mode_through_backward(fused, name):
    ours, plain, tensors = setup(name, fused.device)
    with fused.on_route():
        results = ours(*tensors), plain(*tensors)
    with forward_ad.dual_level():
        dy = forward_ad.make_dual(*torch.randn(2, *results[0].shape, device=fused.device))
        assert_same(*(forward_ad.unpack_dual(torch.autograd.grad(y, tensors[0], dy)[0]).tangent for y in results))


@pytest.mark.slow
@every_op
def test_compiled_autograd_after_an_eager_forward(fused, name, monkeypatch):
    monkeypatch.setattr(
        "fusedact.autograd.function.differentiable_gradients", lambda *_: pytest.fail("backward ran unfused")
    )
    ours, plain, tensors = setup(name, fused.device)
    with fused.on_route():
        loss = ours(*tensors).square().sum()
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_same([tensor.grad for tensor in tensors], torch.autograd.grad(plain(*tensors).square().sum(), tensors))


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])


@every_op
@pytest.mark.parametrize(
    "how",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": selective}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(fused, name, how):
    ours, plain, tensors = setup(name, fused.device)
    checkpoint(ours, *tensors, **how).square().sum().backward()
    assert_same([tensor.grad for tensor in tensors], gradients(plain(*tensors), tensors))


@every_op
@pytest.mark.parametrize(("forward", "later"), [("triton", "library"), ("library", "unfused"), ("unfused", "triton")])
def test_a_recomputation_takes_the_route_of_its_forward(triton, name, forward, later):
    ours, plain, tensors = setup(name, triton.device)
    with fusedact.options(route=forward):
        y = checkpoint(lambda *tensors: ours(*tensors).sin(), *tensors, use_reentrant=False)
    with fusedact.options(route=later), fusedact.record() as calls:
        assert_same(gradients(y, tensors), gradients(plain(*tensors).sin(), tensors))
    assert [call.route for call in calls] == [forward]


def test_backward_keeps_its_forwards_route(triton):
    ours, _, tensors = setup("linear", triton.device)
    y = ours(*tensors)
    with fusedact.options(route="unfused"):
        y.sum().backward()
    assert triton.launches == ["matmul_pointer", "pointwise_kernel"]
    assert y.grad_fn.name() == "FusedLayerFunctionBackward"


def test_inference_mode_then_training(fused):
    ours, plain, tensors = setup("linear", fused.device)
    with torch.inference_mode():
        assert_same(ours(*tensors), plain(*tensors))
    assert_same(gradients(ours(*tensors), tensors), gradients(plain(*tensors), tensors))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("convert", "reason"),
    [
        (torch.Tensor.double, "float64"),
        (lambda t: t.to("meta"), "meta"),
        (lambda t: t.as_subclass(Subclass), "subclass"),
        (lambda t: torch.complex(t, -t).conj().imag, "subclass"),
    ],
)
def test_other_tensors_take_the_unfused_route(convert, reason):
    x, weight = convert(torch.randn(4, 3)), convert(torch.randn(5, 3))
    with fusedact.testing.interpreted(), fusedact.record() as calls:
        y = fusedact.linear(x, weight, activation="relu")
    torch.testing.assert_close(y, F.linear(x, weight).relu())
    assert type(y) is type(x) and calls[0].route == "unfused" and reason in calls[0].reason
    with fusedact.options(route="library"), pytest.raises(RuntimeError, match=f"'library' cannot run: .*{reason}"):
        fusedact.linear(x, weight, activation="relu")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    rows, weight, bias = [torch.randn(2, 3), torch.randn(4, 3)], torch.randn(5, 3), torch.randn(5)
    y = fusedact.linear(torch.nested.nested_tensor(rows, layout=layout), weight, bias, activation="relu")
    torch.testing.assert_close(y.unbind(), [F.linear(x, weight, bias).relu() for x in rows])


def test_a_sparse_input():
    x, weight = torch.randn(4, 3), torch.randn(3, 5)
    torch.testing.assert_close(fusedact.matmul(x.to_sparse(), weight, activation="relu"), (x @ weight).relu())


@pytest.mark.parametrize("name", ["group_norm", "apply_activation"])
def test_a_result_may_be_edited_under_a_policy_that_repeats_activations(name):
    repeated = torch.ops.aten.silu.default, torch.ops.aten.mish.default, torch.ops.aten.add_.Tensor
    contexts = partial(create_selective_checkpoint_contexts, lambda _, op, *args, **kwargs: op not in repeated)

    def run(function):
        y = checkpoint(lambda *t: function(*t).add_(1).sin(), *tensors, use_reentrant=False, context_fn=contexts)
        return gradients(y, tensors)

    ours, plain, tensors = setup(name)
    with fusedact.options(route="library"):
        assert_same(run(ours), run(plain))


@pytest.mark.parametrize("route", ["auto", "library"])
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_dispatch_mode_around_one_pass_of_a_checkpoint(route, counted):
    def mode(name):
        return FlopCounterMode(display=False) if name == counted else contextlib.nullcontext()

    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    with fusedact.options(route=route):
        with mode("forward"):
            y = checkpoint(lambda x, w: fusedact.linear(x, w, activation="gelu"), x, weight, use_reentrant=False)
        with mode("backward"):
            got = gradients(y, [x, weight])
    assert_same(got, gradients(F.gelu(x @ weight.T), [x, weight]))


@pytest.mark.parametrize("name", ["linear", "conv2d", "mlp", "gated_mlp", "gated_activation"])
def test_flops_are_counted(fused, name):
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            gradients(function(*tensors), tensors)
        return counter.get_total_flops()

    ours, plain, tensors = setup(name, fused.device)
    with fused.on_route():
        assert flops(ours) == flops(plain)


def test_hooks_that_compress_saved_tensors(fused):
    def pack(tensor):
        return (tensor / tensor.abs().max()).half(), tensor.abs().max()

    ours, plain, tensors = setup("linear", fused.device)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].float() * packed[1]):
        y = ours(*tensors)
    torch.testing.assert_close(gradients(y, tensors), gradients(plain(*tensors), tensors), rtol=0, atol=2e-2)


def test_a_gradient_that_is_a_lazy_zero(fused):
    ours, _, tensors = setup("linear", fused.device)
    assert not any(grad.any() for grad in torch.autograd.grad(ours(*tensors).sgn().sum(), tensors))


@every_op
@pytest.mark.parametrize("world", ["triton", "gpu-library"], indirect=True)
def test_a_float32_backward_inside_autocast_stays_float32(world, name):
    ours, plain, tensors = setup(name, world.device)
    y = ours(*tensors)
    with torch.autocast(world.device, torch.bfloat16):
        got = gradients(y, tensors)
    assert_same(got, gradients(plain(*tensors), tensors))


@every_op
def test_expanded_operands(fused, name):
    ours, plain, tensors = setup(name, fused.device)
    for dim in (0, -1):
        expanded = [tensor.narrow(dim, 0, 1).expand_as(tensor) for tensor in tensors]
        assert_same(gradients(ours(*expanded), tensors), gradients(plain(*expanded), tensors))
