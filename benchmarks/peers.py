"""The other ways to run a case. Each returns a forward on the given tensors, or None where it does not apply."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedact
from fusedact.activations import resolve
from fusedact.backends.vendor import onednn
from fusedact.bench.case import Case, Tensors
from fusedact.bench.harness import Peer
from fusedact.policy.cache import Name
from fusedact.tuning.candidates import candidates, planned

Forward = Callable[[], Tensor] | None


def _compile(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    def forward(**tensors: Tensor) -> Tensor:
        return function(**tensors)

    forward.__code__ = forward.__code__.replace()  # Dynamo caches by code object, so each peer gets its own
    return torch.compile(forward, dynamic=False, options=options)


def compiled(case: Case, tensors: Tensors, training: bool, **options: Any) -> Forward:
    return partial(_compile(case.eager, **options), **tensors)


def max_autotune(case: Case, tensors: Tensors, training: bool) -> Forward:
    options = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    return compiled(case, tensors, training, **options, **{"triton.enable_persistent_tma_matmul": True})


def frozen(case: Case, tensors: Tensors, training: bool) -> Forward:
    """Inductor packs the weights once and calls oneDNN's fused kernels, whose relu turns NaN into 0."""
    if training:
        return None
    inputs = {name: tensor for name, tensor in tensors.items() if name in ("input", "gate", "up", "residual")}
    weights = torch.nn.ParameterDict({name: tensor for name, tensor in tensors.items() if name not in inputs})
    eager = case.eager
    forward = _compile(lambda **inputs: eager(**inputs, **weights))
    return partial(torch._inductor.config.patch(freezing=True)(forward), **inputs)


def addmm_activation(case: Case, tensors: Tensors, training: bool) -> Forward:
    if training or case.op != "linear" or "bias" not in tensors:
        return None
    gelu = "gelu_tanh" if tensors["input"].is_cuda else "gelu"  # it computes a different GELU on each device
    if case.activation not in ("relu", gelu):
        return None
    arguments = tensors["bias"], tensors["input"], tensors["weight"].T
    return partial(torch._addmm_activation, *arguments, use_gelu=case.activation == gelu)


def _convolution(case: Case, tensors: Tensors) -> tuple[list[int], list[int], list[int], int]:
    groups = tensors["input"].shape[1] // tensors["weight"].shape[1]
    return [case.settings["stride"]] * 2, [case.settings["padding"]] * 2, [1, 1], groups


def cudnn_relu(case: Case, tensors: Tensors, training: bool) -> Forward:
    if training or not case.is_conv2d or case.activation != "relu":
        return None
    x, weight, bias = tensors["input"], tensors["weight"], tensors["bias"]
    if "residual" in tensors:
        return partial(
            torch.cudnn_convolution_add_relu, x, weight, tensors["residual"], 1, bias, *_convolution(case, tensors)
        )
    return partial(torch.cudnn_convolution_relu, x, weight, bias, *_convolution(case, tensors))


def raw_onednn(case: Case, tensors: Tensors, training: bool) -> Forward:
    """The bare fused call, with no checks and no care for NaN: the most that the library route could reach."""
    post = onednn.RECTIFIERS.get(case.activation) or onednn.post_op(resolve(case.activation))
    if (
        training
        or post is None
        or not (case.op == "linear" or case.is_conv2d)
        or not onednn.available(tensors["input"].dtype)
    ):
        return None
    x, weight, bias = tensors["input"], tensors["weight"], tensors.get("bias")
    if case.op == "linear":
        return partial(torch.ops.mkldnn._linear_pointwise.default, x, weight, bias, *post)
    stride, padding, dilation, groups = _convolution(case, tensors)
    arguments, op = (weight, bias, padding, stride, dilation, groups), torch.ops.mkldnn._convolution_pointwise
    if "residual" in tensors:
        post = post if case.activation != "linear" else (None, [], None)
        return partial(op.binary, x, tensors["residual"], *arguments, "add", None, *post)
    return partial(op.default, x, *arguments, *post)


def onednn_unfused(case: Case, tensors: Tensors, training: bool) -> Forward:
    """oneDNN's matmul and then eager's activation, which separates the gain from fusion from the gain from oneDNN."""
    if training or case.op != "linear" or not onednn.available(tensors["input"].dtype):
        return None
    arguments = tensors["input"], tensors["weight"], tensors.get("bias"), "none", [], ""
    activation = resolve(case.activation)
    return lambda: activation.definition.reference(torch.ops.mkldnn._linear_pointwise(*arguments), *activation.values)


def liger(case: Case, tensors: Tensors, training: bool) -> Forward:
    if case.op != "gated_mlp" or case.activation != "silu":
        return None
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    x, gate, up, down = tensors.values()
    return lambda: F.linear(LigerSiLUMulFunction.apply(F.linear(x, gate), F.linear(x, up)), down)


def quack(case: Case, tensors: Tensors, training: bool) -> Forward:
    """With its default tiles, as ours are untuned. It has no exact GELU."""
    activation = {"relu": "relu", "silu": "silu", "gelu_tanh": "gelu_tanh_approx"}.get(case.activation)
    if activation is None or case.op not in ("linear", "mlp", "gated_mlp") or "residual" in tensors:
        return None
    from quack.linear import linear_act_func
    from quack.mlp import mlp_func

    if case.op == "mlp":
        x, weight1, bias1, weight2, bias2 = tensors.values()
        return partial(mlp_func, x, weight1, weight2, activation, bias1, bias2, tuned=False)
    if training:  # a layer's activation has no backward there, and gate and up are one weight with one gradient
        return None
    if case.op == "gated_mlp":
        x, gate, up, down = tensors.values()
        return partial(mlp_func, x, torch.stack([gate, up], dim=1).flatten(0, 1), down, "swiglu", tuned=False)
    x, weight, bias = tensors.values()
    return lambda: linear_act_func(x, weight, activation, bias, store_preact=False, tuned=False)[1]


def forced(route: str, case: Case, tensors: Tensors, training: bool) -> Forward:
    """Not a peer: one of our own routes, which shows whether "auto" chose well."""
    fused = case.fused

    def forward() -> Tensor:
        with fusedact.options(route=route):
            return fused(**tensors)

    return forward


def named_kernels(case: Case, device: torch.device, dtype: torch.dtype, training: bool) -> dict[str, Peer]:
    """Not peers either: what `tune` would race for the row. Each runs its plan directly, without a call's lookup."""
    tensors = {name: tensor.requires_grad_(training) for name, tensor in case.tensors(device, dtype).items()}
    with fusedact.options(route="unfused"), fusedact.record() as calls:
        case.fused(**tensors)
    problem = calls[0].problem

    def peer(winner: Name, case: Case, tensors: Tensors, training: bool) -> Forward:
        return partial(planned(problem, winner), *problem.op.arrange(**tensors))

    return {f"fusedact, {winner}": partial(peer, winner) for winner in candidates(problem)}


OPTIONAL = {"Liger-Kernel": ("liger_kernel", liger), "QuACK": ("quack", quack)}  # each with the package that it needs


def available(gpu: bool, compiling: bool) -> dict[str, Peer]:
    """Those that need a compiler take seconds to minutes a row."""
    if gpu:
        installed = {name: peer for name, (package, peer) in OPTIONAL.items() if find_spec(package)}
        vendors, compilers = {"cudnn_convolution_relu": cudnn_relu}, {"max-autotune": max_autotune, **installed}
    else:
        vendors, compilers = {"raw oneDNN": raw_onednn, "oneDNN, unfused": onednn_unfused}, {"compile+freezing": frozen}
    vendors["_addmm_activation"] = addmm_activation
    return {"compile": compiled, **compilers, **vendors} if compiling else vendors
