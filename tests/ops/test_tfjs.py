"""The results recorded from TensorFlow.js, on every route."""

import json
import math
from pathlib import Path

import pytest
import torch

import fusedact

NAMES = {"leakyRelu": "leakyrelu", "logSigmoid": "logsigmoid", "clipByValue": "clamp"}
PARAMS = {"clipValueMin": "min", "clipValueMax": "max", "alpha": "alpha"}


def cases(*files):
    folder = Path(__file__).parents[1] / "tfjs_cases"
    loaded = [case for name in files for case in json.loads((folder / f"{name}.json").read_text())["cases"]]
    return pytest.mark.parametrize("case", loaded, ids=[case["name"] for case in loaded])


def unary(op, t, args):
    activation = fusedact.activation(NAMES.get(op, op), **{PARAMS[key]: value for key, value in args.items()})
    return fusedact.apply_activation(t["x"], activation, t.get("alpha"))


def epilogue(t, args):
    params = {"alpha": args["leakyreluAlpha"]} if "leakyreluAlpha" in args else {}
    activation = fusedact.activation(args.get("activation", "linear"), **params)
    return {"bias": t.get("bias"), "activation": activation, "prelu_weight": t.get("preluActivationWeights")}


def matmul(op, t, args):
    a, b = (t[name].mT if args.get(f"transpose{name.upper()}") else t[name] for name in "ab")
    return fusedact.matmul(a, b, **epilogue(t, args))


def pair(value):
    return tuple(value) if isinstance(value, list) else (value, value)


def explicit_padding(size, extent, stride, sides, rounding):
    """TensorFlow.js can round the output's size up, which amounts to more zeros after the image."""
    steps = (size + sum(sides) - extent) / stride
    steps = {"ceil": math.ceil(steps), "round": math.floor(steps + 0.5)}.get(rounding, math.floor(steps))
    return sides[0], max(sides[1], steps * stride + extent - size - sides[0])


def convolution(op, t, args):
    nhwc = args.get("dataFormat", "NHWC") == "NHWC"
    x, filter = t["x"].movedim(-1, -3) if nhwc else t["x"], t["filter"]
    stride, dilation, padding = pair(args["strides"]), pair(args.get("dilations", 1)), args["pad"]
    if not isinstance(padding, str):
        sides = [(padding, padding)] * 2 if isinstance(padding, int) else padding[1:3] if nhwc else padding[2:]
        extents = [(taps - 1) * step + 1 for taps, step in zip(filter.shape, dilation)]
        axes = zip(x.shape[-2:], extents, stride, sides)
        padding = tuple(explicit_padding(*axis, args.get("dimRoundingMode")) for axis in axes)

    def channels_first(operand):
        if not nhwc or not torch.is_tensor(operand) or operand.dim() < 2:
            return operand
        return (operand[None] if operand.dim() == 2 else operand).movedim(-1, -3)

    keywords = {key: channels_first(value) for key, value in epilogue(t, args).items()}
    keywords |= {"stride": stride, "padding": padding, "dilation": dilation}
    if op == "fused.conv2d":
        y = fusedact.conv2d(x, filter.permute(3, 2, 0, 1), **keywords)
    else:
        y = fusedact.depthwise_conv2d(x, filter.flatten(2).permute(2, 0, 1)[:, None], **keywords)
    return y.movedim(-3, -1) if nhwc else y


def check(world, case, call):
    def tensor(spec, grad=False):
        values = torch.tensor([float(value) for value in spec["data"]]).reshape(spec["shape"])
        return world.tensor(values, grad=grad)

    def expect(got, spec):
        torch.testing.assert_close(got, tensor(spec), rtol=1e-4, atol=1e-5, equal_nan=True)

    inputs = {name: tensor(spec, name in case["grads"]) for name, spec in case["inputs"].items()}
    with world.on_route():
        y = call(case["op"], inputs, case["args"])
    assert world.launches or world.route != "triton"
    expect(y, case["output"])
    if case["grads"]:
        y.backward(tensor(case["dy"]))
    for name, spec in case["grads"].items():
        expect(inputs[name].grad, spec)


@cases("unary")
def test_unary(world, case):
    check(world, case, unary)


@cases("matmul")
def test_matmul(world, case):
    check(world, case, matmul)


@cases("conv2d", "depthwise")
def test_convolution(world, case):
    check(world, case, convolution)
