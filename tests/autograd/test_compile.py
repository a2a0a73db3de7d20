"""The ops under torch.compile and torch.export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedact
from tests.autograd.test_autograd import CALLS, assert_same, every_op, gradients, setup
from tests.support import harness


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def compiled_matches(world, name, backend):
    ours, plain, tensors = setup(name, world.device)
    with world.on_route():
        y = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)(*tensors)
    forward_launches = len(world.launches)
    assert_same((y, *gradients(y, tensors)), (plain(*tensors), *gradients(plain(*tensors), tensors)))
    assert 0 < forward_launches < len(world.launches) or not world.has_kernels


@every_op
def test_one_graph_forward_and_backward(fused, name):
    compiled_matches(fused, name, "aot_eager")


@pytest.mark.slow
@every_op
def test_inductor(fused, name):
    compiled_matches(fused, name, "inductor")


def test_dynamic_rows_share_one_graph(fused):
    counter = CompileCounterWithBackend("aot_eager")
    layer = torch.compile(
        lambda x, w, b: fusedact.linear(x, w, b, activation="gelu"), backend=counter, fullgraph=True, dynamic=True
    )
    weight, bias = fused.randn(24, 8, grad=True), fused.randn(24, grad=True)
    for rows in (17, 33, 64):
        tensors = fused.randn(rows, 8, grad=True), weight, bias
        assert_same(
            gradients(layer(*tensors), tensors), gradients(harness.linear(*tensors, activation="gelu"), tensors)
        )
    assert counter.frame_count == 1


def test_same_padding_at_dynamic_sizes():
    counter = CompileCounterWithBackend("aot_eager")
    layer = lambda x, w: fusedact.conv2d(x, w, None, 2, "same", activation="relu")  # noqa: E731
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for height, width in ((9, 12), (14, 11)):
        tensors = torch.randn(2, 3, height, width, requires_grad=True), torch.randn(4, 3, 5, 6, requires_grad=True)
        assert_same(gradients(compiled(*tensors), tensors), gradients(layer(*tensors), tensors))
    assert counter.frame_count == 1


MODULE, VALUE = torch.nn.LeakyReLU(0.3), fusedact.activation("clamp", min=-0.25)


@pytest.mark.parametrize(
    "activation",
    [lambda: MODULE, lambda: VALUE, lambda: fusedact.activation("elu", alpha=-0.5), lambda: PRELU],
    ids=["module", "value", "built inside", "prelu"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_way_to_name_an_activation(activation, dynamic):
    tensors = torch.randn(5, 4, requires_grad=True), torch.randn(6, 4, requires_grad=True)
    layer = lambda x, w: fusedact.linear(x, w, activation=activation())  # noqa: E731
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same(gradients(compiled(*tensors), tensors), gradients(layer(*tensors), tensors))


PRELU = torch.nn.PReLU(6)


def test_options_are_guarded():
    counter = CompileCounterWithBackend("eager")
    ours, _, tensors = setup("linear")
    compiled = torch.compile(ours, backend=counter, fullgraph=True)
    for options in ({}, {"route": "unfused"}, {"fuse_training": False}):
        with fusedact.options(**options):
            compiled(*tensors)
    assert ["fusedact.linear" in graph.code for graph in counter.graphs] == [True, False, False]


@pytest.mark.parametrize("name", ["linear", "gated_mlp"])
def test_autocast(fused, name):
    ours, _, tensors = setup(name, fused.device)
    with torch.autocast(fused.device, torch.bfloat16):
        got, expected = torch.compile(ours, backend="aot_eager", fullgraph=True)(*tensors), ours(*tensors)
    assert_same((got, *gradients(got, tensors)), (expected, *gradients(expected, tensors)))


@every_op
def test_opcheck(name):
    ours, _, tensors = setup(name)
    seen = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fusedact":
                seen.append((op, args))
            return op(*args, **kwargs or {})

    with Spy(), fusedact.options(route="library"):
        ours(*tensors).sum().backward()
    assert [op.name() for op, _ in seen] == [f"fusedact::{name.split()[0]}", "fusedact::backward"]
    torch.library.opcheck(*seen[0])
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, seen[1][1])
    torch.library.opcheck(seen[1][0], detached, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["linear", "conv2d", "gated_mlp"])
def test_export_gives_standard_ops(name, strict):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return CALLS[name][0](fusedact, *tensors)

    _, plain, tensors = setup(name)
    program = torch.export.export(Model(), tuple(tensors), strict=strict)
    assert "fusedact" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    assert_same(program.module()(*tensors), plain(*tensors))


@pytest.mark.parametrize("name", ["linear", "bias_activation", "gated_mlp"])
def test_a_row_count_that_depends_on_the_data(name):
    ours, plain, (_, *rest) = setup(name)
    x = torch.randn(16, 8, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        y = torch.compile(lambda x: ours(x[x[:, 0] > 0], *rest), fullgraph=True, backend="aot_eager")(x)
    assert_same(gradients(y, [x, *rest]), gradients(plain(x[x[:, 0] > 0], *rest), [x, *rest]))
