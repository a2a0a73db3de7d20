"""One call of every op, with all the operands that it takes, for the tests that walk the table of ops."""

from functools import partial

import pytest
import torch

import fusedact
from fusedact.dispatch import dispatch
from fusedact.ops.table import OPS
from tests.support import harness

WHOLE = object()  # stands for the shape of the result

_TAIL = {"residual": WHOLE, "output_scale": WHOLE, "output_residual": WHOLE}
_LAYER = {"bias": (4,), "scale": (4,), **_TAIL}
_NORM = {"input": (3, 4, 3, 5), "weight": (4,), "bias": (4,), **_TAIL}
_ADAPTED = {"input": (3, 5, 6), "lora_a": (2, 6), "lora_b": (4, 2), "scaling": 1.5, **_LAYER}
_BLOCK = {"input": (3, 5, 4), "output_scale": WHOLE, "residual": WHOLE}
_LOSS = {"target": torch.arange(15).view(3, 5) % 4, "bias": (4,)}


def _convolution(axes, weight=(4, 4)):
    return {"input": (2, 4, *(3, 4, 5)[:axes]), "weight": (*weight, *[2] * axes), **_LAYER}


# A tuple is the shape of a tensor that needs a gradient. Anything else is passed as it is.
CALLS = {
    "linear": {"input": (3, 5, 6), "weight": (4, 6), **_LAYER},
    "matmul": {"input": (3, 5, 6), "other": (6, 4), **_LAYER},
    "bias_activation": {"input": (3, 5, 4), "bias": WHOLE},
    "apply_activation": {"x": (3, 5, 4)},
    "gated_activation": {"gate": (3, 5, 4), "up": (3, 5, 4)},
    **{f"conv{axes}d": _convolution(axes) for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": _convolution(axes) for axes in (1, 2, 3)},
    "depthwise_conv2d": _convolution(2, weight=(4, 1)),
    "mlp": {**_BLOCK, "weight1": (6, 4), "bias1": (6,), "weight2": (4, 6), "bias2": WHOLE},
    "gated_mlp": {**_BLOCK, "gate_weight": (6, 4), "up_weight": (6, 4), "down_weight": (4, 6), "down_bias": (4,)},
    "linear_cross_entropy": {"input": (3, 5, 6), "weight": (4, 6), **_LOSS, "scale": (4,), "output_scale": ()},
    "lora_linear": {**_ADAPTED, "weight": (4, 6)},
    "lora_update": {**_ADAPTED, "base": (3, 5, 4), "lora_bias": (4,)},
    "lora_down": {**_ADAPTED, "weight": (4, 6), "up": (3, 5, 6)},
    "batch_norm": {**_NORM, "running_mean": None, "running_var": None, "training": True},
    "group_norm": {**_NORM, "num_groups": 2},
    "rms_norm": {"input": (3, 4, 3, 5), "normalized_shape": [5], "weight": (5,), "bias": (5,), **_TAIL},
}
every_op = pytest.mark.parametrize("op", CALLS)


def arguments(op, device="cpu", *, without=(), **more):
    """Keywords for the op, whose tensors are the same in every call."""
    generator = torch.Generator().manual_seed(0)
    given = {name: value for name, value in (CALLS[op] | more).items() if name not in without}

    def tensors(entries):
        leaf = lambda shape: torch.randn(shape, generator=generator).div(2).to(device).requires_grad_()  # noqa: E731
        moved = {name: value.to(device) for name, value in entries.items() if torch.is_tensor(value)}
        return {name: leaf(value) if isinstance(value, tuple) else value for name, value in (entries | moved).items()}

    known = tensors({name: value for name, value in given.items() if value is not WHOLE})
    whole = [name for name, value in given.items() if value is WHOLE]
    shape = tuple(plain(op)(**known, **dict.fromkeys(whole)).shape) if whole else ()
    return known | tensors(dict.fromkeys(whole, shape))


def leaves(keywords):
    return {name: value for name, value in keywords.items() if torch.is_tensor(value) and value.requires_grad}


def ours(op):
    return partial(_as_fuse_calls, OPS[op]) if op in ("lora_update", "lora_down") else getattr(fusedact, op)


def _as_fuse_calls(op, input, activation=None, **operands):
    """The gate that it hands to lora_down is a tensor that nothing else reads."""
    return dispatch(op, activation, op.arrange(input=input.clone() if op.ends_block else input, **operands))


def plain(op):
    return harness.reference(op)
