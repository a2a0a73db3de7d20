"""Which operation a node calls, however it is spelled, and whether calling it twice could be noticed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.fx import Node

from fusedact import compat

_WRAPPER_MODULES = {"torch.nn.functional", "torch.functional"}
OPERATORS = {"add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"}

# The families of operations that the tracer knows. Any other is recorded all the same, but nothing is assumed of it.
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
PRODUCTS = {"linear", "matmul", *CONVOLUTIONS}
NORMS = {"batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow"}
POINTWISE = {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid", "tanh"}
POINTWISE |= {"hardtanh", "hardswish", "hardsigmoid", "softplus", "exp", "erf", "sin", "cos", "sqrt", "rsqrt", "square"}
POINTWISE |= {"neg", "abs"}
RESIZING = {f"{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3)} | {"pad", "interpolate"}
REORDERING = {"contiguous", "clone", "detach", "permute", "transpose", "t"}
RESHAPING = {"view", "reshape", "expand", "flatten", "squeeze", "unsqueeze"}
CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
SPLITS = {"chunk", "split", "tensor_split", "unbind"}

_ALLOCATING = PRODUCTS | NORMS | ARITHMETIC | POINTWISE
_DETERMINISTIC = _ALLOCATING | RESIZING | REORDERING | RESHAPING | SPLITS | CASTS.keys()
_DETERMINISTIC |= {"to", "getitem", "getattr", "cat", "stack", "mean", "sum", "softmax", "max_pool2d", "prelu"}
_DETERMINISTIC |= {"eq", "ne", "lt", "le", "gt", "ge", "any", "all", "isnan", "isfinite"}


def is_torch_op(function: object) -> bool:
    """Whether this is one of PyTorch's tensor operations, which touch nothing but their arguments."""
    if isinstance(function, BuiltinFunctionType):
        return compat.is_native_op(function)
    # A wrapper that somebody patched into torch.nn.functional carries the name of the function that it replaced.
    unwrapped = isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
    return unwrapped and function.__module__ in _WRAPPER_MODULES


def spelling(node: Node) -> str | None:
    """The operation's name, ending in an underscore if it works in place. None for code that could do anything."""
    target = node.target
    if isinstance(target, str):
        return target if node.op == "call_method" and not target.startswith("__") else None
    if is_torch_op(target):
        return target.__name__.removeprefix("special_")
    if isinstance(target, BuiltinFunctionType) and target.__module__ == "_operator":
        name = target.__name__
        return f"{name[1:]}_" if name[0] == "i" and name[1:] in OPERATORS else name.rstrip("_")
    return target.__name__ if target in (getattr, len, min, max, int, float, torch.Size) else None


@functools.cache
def _parameters(function: Callable[..., object]) -> dict[str, object]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def arguments(node: Node, names: Sequence[str] = ()) -> dict[str, Any]:
    """The node's arguments by name. `names` orders them for a target that has no Python signature."""
    defaults = _parameters(node.target) if isinstance(node.target, FunctionType) else {}
    names = [*(defaults or names), *map(str, range(len(node.args)))]
    return {**defaults, **dict(zip(names, node.args)), **node.kwargs}


def tensor_inputs(node: Node) -> list[Node]:
    """The nodes that it reads, other than floats that change between calls."""
    return [source for source in node.all_input_nodes if "number" not in source.meta]


def mutates(node: Node) -> bool:
    """Whether a known operation writes to one of its arguments."""
    name = spelling(node)
    if name is None:
        return False
    return name.endswith("_") or name == "setitem" or "out" in node.kwargs or bool(arguments(node).get("inplace"))


def family_name(node: Node) -> str:
    """The name under which the families list the node's operation, in place or not."""
    return (spelling(node) or "").rstrip("_")


def can_be_repeated(node: Node) -> bool:
    """Whether the node surely draws no random number, and writes to nothing that existed before the forward began."""
    name = family_name(node)
    if name in DROPOUTS:
        given = arguments(node, ("input", "p", "training"))
        return given.get("training") is False or given.get("p") == 0
    if name in ("batch_norm", "instance_norm"):
        given = arguments(node, ("input", "weight", "bias", "running_mean", "running_var", "training"))
        return given.get("running_mean") is None or given.get("training", given.get("use_input_stats")) is False
    return name in _DETERMINISTIC and "out" not in node.kwargs and (not mutates(node) or _is_new(node))


def _is_new(tensor: object) -> bool:
    while isinstance(tensor, Node) and mutates(tensor):
        tensor = tensor.args[0] if tensor.args and "out" not in tensor.kwargs else None
    return isinstance(tensor, Node) and family_name(tensor) in _ALLOCATING
