import pytest
import torch

import fusedact
from fusedact.activations import TABLE
from fusedact.language import jit, tl
from tests.support.harness import saved_tensors


@pytest.fixture(autouse=True)
def _restore_table():
    before = dict(TABLE)
    yield
    for name in TABLE.keys() - before.keys():
        del TABLE[name]


@jit
def cubic(z, a, b):
    return a * z * z * z + b * z


@jit
def cubic_backward(dy, z, a, b):
    return dy * (3 * a * z * z + b)


@jit
def power_of_two(z):
    return tl.exp2(z)


@jit
def power_of_two_backward(dy, y):
    return dy * y * 0.6931471805599453


def layer(activation):
    return {
        "input": torch.randn(9, 8),
        "weight": torch.randn(6, 8) / 3,
        "bias": torch.randn(6),
        "activation": activation,
    }


def test_parameters_reach_the_kernels_and_the_reference_by_name(world):
    fusedact.register_activation(
        "cubic",
        reference=lambda z, b, a: a * z**3 + b * z,
        forward=cubic,
        backward=cubic_backward,
        params={"a": 1, "b": 2},
    )
    activation = fusedact.activation("cubic", b=-1)
    assert fusedact.apply_activation(world.tensor([2.0]), activation).item() == 6
    world.check("linear", layer(activation))


def test_one_that_saves_its_output(fused):
    kernels = {"forward": power_of_two, "backward": power_of_two_backward}
    activation = fusedact.register_activation("power_of_two", reference=torch.exp2, saves="output", **kernels)
    fused.check("linear", layer(activation))
    shapes = {"input": (9, 8), "weight1": (6, 8), "bias1": (6,), "weight2": (5, 6), "bias2": (5,)}
    fused.check("mlp", {key: torch.randn(shape) / 2 for key, shape in shapes.items()} | {"activation": activation})
    fused.check("gated_activation", {"gate": torch.randn(9, 8), "up": torch.randn(9, 8), "activation": activation})

    x, weight = fused.randn(9, 8, grad=True), fused.randn(6, 8)
    saved, y = saved_tensors(lambda: fusedact.linear(x, weight, activation=activation))
    (kept,) = [tensor for tensor in saved if tensor.shape == y.shape]
    torch.testing.assert_close(kept, x @ weight.T)  # the caller may edit the result if the reference allows that

    def penalty(y):
        return torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum(), x)

    torch.testing.assert_close(penalty(y), penalty(torch.exp2(x @ weight.T)), rtol=1e-4, atol=1e-4)


def test_one_without_kernels_says_so(triton):
    fusedact.register_activation("cube", reference=lambda z: z.sum() ** 2 * z)
    with pytest.raises(RuntimeError, match="cube calls `sum`"):
        fusedact.apply_activation(triton.tensor([2.0]), "cube")
    with fusedact.options(route="auto"):
        assert fusedact.apply_activation(triton.tensor([2.0]), "cube").item() == 8


def test_compile_sees_a_new_definition():
    for power in (3, 5):
        TABLE.pop("power", None)
        fusedact.register_activation("power", reference=lambda z, power=power: z**power)
        x = torch.tensor([2.0], requires_grad=True)
        torch.compile(lambda x: fusedact.apply_activation(x, "power"), backend="aot_eager", fullgraph=True)(
            x
        ).backward()
        assert x.grad.item() == power * 2 ** (power - 1)


@pytest.mark.parametrize(
    ("name", "fields", "error", "message"),
    [
        ("relu", {}, ValueError, "'relu' is taken"),
        ("two words", {}, ValueError, "identifier"),
        ("new", {"saves": "both"}, ValueError, "saves must be"),
        ("new", {"reference": None}, TypeError, "reference must be a function"),
        ("new", {"forward": torch.exp}, TypeError, "triton.jit"),
        ("new", {"forward": cubic}, TypeError, r"must take \(z\)"),
        ("new", {"backward": power_of_two_backward}, ValueError, "needs a Triton forward"),
        ("new", {"params": {"a": "1"}}, TypeError, "numbers"),
    ],
)
def test_bad_registrations_change_nothing(name, fields, error, message):
    if "forward" in fields:  # without Triton, a jit function cannot be told from any other
        pytest.importorskip("triton")
    before = dict(TABLE)
    with pytest.raises(error, match=message):
        fusedact.register_activation(name, **{"reference": torch.exp} | fields)
    assert before == TABLE


@pytest.mark.parametrize("compiled", [False, True])
def test_a_reference_that_holds_a_parameter_keeps_its_gradient(compiled):
    gain = torch.nn.Parameter(torch.tensor(1.5))
    fusedact.register_activation("gained", reference=lambda z: gain * z)
    call = lambda x: fusedact.linear(x, x, activation="gained")  # noqa: E731
    (torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call)(torch.ones(1, 3)).backward()
    assert gain.grad == 3
    with fusedact.options(route="library"), pytest.raises(RuntimeError, match="needs a gradient"):
        call(torch.ones(1, 3))
