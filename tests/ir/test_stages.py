"""Every stage that an op declares, alone and with all the others. A new stage is tested as soon as it is declared."""

import math

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedact
from fusedact import dispatch
from fusedact.errors import ArgumentError
from fusedact.ops.block import MLP
from fusedact.ops.layer import EPILOGUE
from tests.support import harness

# For each op, its epilogue, the shapes of its required tensors, and the shape of its result.
OPS = {
    "linear": (EPILOGUE, {"input": (2, 5, 8), "weight": (6, 8)}, (2, 5, 6)),
    "conv2d": (EPILOGUE, {"input": (2, 3, 5, 4), "weight": (6, 3, 2, 2)}, (2, 6, 4, 3)),
    "depthwise_conv2d": (EPILOGUE, {"input": (2, 6, 5, 4), "weight": (6, 1, 2, 2)}, (2, 6, 4, 3)),
    "mlp": (MLP.epilogue, {"input": (2, 5, 8), "weight1": (16, 8), "bias1": (16,), "weight2": (6, 16)}, (2, 5, 6)),
}
CHANNELS = 6
STAGES = [(op, name) for op, (epilogue, _, _) in OPS.items() for name in epilogue.operands]
SCALES = [(op, stage.name) for op, (epilogue, _, _) in OPS.items() for stage in epilogue.stages if stage.takes_number]


def arguments(op, names, activation="gelu", dtype=torch.float32):
    """An operand that promotes has the result's shape, and the others have a value for each channel."""
    epilogue, required, result = OPS[op]
    shapes = required | {name: result if epilogue.promotes(name) else (CHANNELS,) for name in names}
    absent = {"bias2": None} if op == "mlp" else {}
    tensors = {name: (torch.randn(shape) / 2).to(dtype) for name, shape in shapes.items()}
    return absent | tensors | {"activation": "prelu" if "prelu_weight" in names else activation}


def every_operand(op):
    return [name for name in OPS[op][0].operands if name != "prelu_weight"]


@pytest.mark.parametrize(("op", "name"), [(op, name) for op, name in STAGES if op in ("linear", "mlp")])
def test_a_stage_alone(world, op, name):
    world.check(op, arguments(op, [name]))


@pytest.mark.parametrize(("activation", "dtype"), [("gelu", torch.bfloat16), ("relu", torch.float32)])
@pytest.mark.parametrize("op", OPS)
def test_all_stages_together(world, op, activation, dtype):
    world.check(op, arguments(op, every_operand(op), activation, dtype))


@pytest.mark.parametrize("activation", ["gelu", "relu"])
@pytest.mark.parametrize("name", every_operand("linear"))
def test_only_one_stage_needs_a_gradient(fused, name, activation):
    given = arguments("linear", every_operand("linear"), activation)
    fused.check("linear", given, frozen=given.keys() - {name})


def test_all_stages_take_one_launch_each_way(triton):
    triton.check("linear", arguments("linear", EPILOGUE.operands), kernels=["matmul_pointer", "pointwise_kernel"])


@pytest.mark.parametrize(("op", "name"), SCALES)
def test_a_scale_of_zero_has_a_gradient(fused, op, name):
    fused.check(op, arguments(op, every_operand(op)) | {name: torch.zeros(CHANNELS)})


@pytest.mark.parametrize(("op", "name"), SCALES)
def test_a_number_as_a_scale(world, op, name):
    world.check(op, arguments(op, every_operand(op), dtype=torch.bfloat16) | {name: 0.3})


@pytest.mark.parametrize("number", [0, -0.0, 1, 3, np.float32(0.5), 1e40, math.inf, math.nan])
def test_any_number_multiplies_as_in_pytorch(world, number):
    x, weight = world.randn(3, 4), world.randn(5, 4)
    with world.on_route():
        y = fusedact.linear(x, weight, activation="relu", output_scale=number)
    torch.testing.assert_close(y, (x @ weight.T).relu() * number, equal_nan=True)


def test_a_number_is_not_rounded_to_16_bits(world):
    x, bias = world.tensor([[1.0]], torch.bfloat16), world.tensor([0.0], torch.bfloat16)
    with world.on_route():
        y = fusedact.linear(x * 255, x, bias, scale=1.0035)  # which is 1 in bfloat16
    assert y.item() == 256


@pytest.mark.parametrize(("dtype", "number"), [(torch.float64, 0.1), (torch.int64, 3)])
def test_a_number_keeps_the_precision_of_other_dtypes(dtype, number):
    x = torch.ones(2, 2, dtype=dtype)
    torch.testing.assert_close(fusedact.matmul(x, x, scale=number), x @ x * number, rtol=0, atol=0)


def test_a_new_number_needs_no_new_plan(world):
    x, weight = world.randn(3, 4, grad=True), world.randn(5, 4)
    plans = []
    for number in (0.5, 1, 2.5):
        y = fusedact.linear(x, weight, scale=number, output_scale=-number)
        torch.testing.assert_close(y, -(number**2) * x @ weight.T)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0][0], -(number**2) * weight.sum(0))
        plans.append(next(reversed(dispatch._entries.values())))
    assert plans[0] is plans[1] is plans[2]


def test_a_new_number_needs_no_new_graph(fused):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    layer = lambda x, w, s: fusedact.linear(x, w, activation="gelu", output_scale=s)  # noqa: E731
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    x, weight = fused.randn(3, 4), fused.randn(5, 4)
    for number in (0.5, 1.5, 2.5):
        with fused.on_route():
            torch.testing.assert_close(compiled(x, weight, number), layer(x, weight, 1) * number)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("depth", [64, 768])
def test_a_gpu_gets_a_number_by_value(depth):
    pytest.importorskip("triton")
    x, weight = (torch.empty(rows, depth, dtype=torch.bfloat16, device="meta") for rows in (16384, 1024))
    with fusedact.testing.compiled_for("sm_90") as launches, fusedact.options(route="triton"):
        for number in (1, 0.3):
            fusedact.linear(x, weight, activation="gelu", scale=number, output_scale=number)
    assert len({launch.kernel for launch in launches}) == 1
    assert not launches[0].spills and not launches[0].count("LDG")


@pytest.mark.parametrize(("op", "name"), STAGES)
def test_an_operand_that_does_not_broadcast_is_named(op, name):
    with pytest.raises(ValueError, match=rf"{op}: {name} of shape \(7,\) does not broadcast") as error:
        getattr(fusedact, op)(**arguments(op, [name]) | {name: torch.ones(7)})
    assert isinstance(error.value, ArgumentError)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("output_scale", "2", "output_scale must be a tensor or a number, got str"),
        ("scale", True, "scale must be a tensor or a number, got bool"),
        ("output_residual", 2.0, "output_residual must be a tensor, got float"),
        ("output_scale", torch.ones(6).double(), "output_scale is torch.float64"),
    ],
)
def test_an_operand_of_the_wrong_type_is_named(name, value, message):
    with pytest.raises(TypeError, match=message) as error:
        fusedact.linear(**arguments("linear", []) | {name: value})
    assert isinstance(error.value, ArgumentError)


def test_an_integer_layer_is_not_offered_a_float32_scale():
    integers = torch.ones(2, 2, dtype=torch.int64)
    with pytest.raises(
        TypeError, match=r"output_scale is torch.float32, but must have the dtype of input, torch.int64$"
    ):
        fusedact.linear(integers, integers, output_scale=0.5)


def test_only_a_residual_widens_the_result(world):
    x, wide = world.randn(4, 4, dtype=torch.bfloat16), world.randn(4)
    assert fusedact.linear(x, x, activation="relu", output_scale=wide).dtype == torch.bfloat16
    assert fusedact.linear(x, x, activation="relu", output_residual=wide).dtype == torch.float32


@pytest.mark.parametrize("scale_shape", [(8,), (2, 1, 1)], ids=["layer scale", "drop-path"])
@pytest.mark.parametrize(("op", "hidden_tensors"), [("mlp", 1), ("gated_mlp", 2)])
def test_a_scaled_block_keeps_no_more_hidden_tensors(fused, op, hidden_tensors, scale_shape):
    x, up, down = fused.randn(2, 5, 8, grad=True), fused.randn(32, 8, grad=True), fused.randn(8, 32, grad=True)
    weights = (up, None, down, None) if op == "mlp" else (up, up.flip(0), down)
    scale = fused.randn(*scale_shape, grad=len(scale_shape) == 1)
    saved, _ = harness.saved_tensors(
        lambda: getattr(fusedact, op)(x, *weights, activation="gelu", output_scale=scale, residual=x)
    )
    assert sum(tensor.shape == (2, 5, 32) for tensor in saved) == hidden_tensors
    assert sum(tensor.shape == x.shape for tensor in saved) == 1 + scale.requires_grad
