"""The backward of a layer with a low-rank adapter."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.ir import PRODUCT
from fusedact.ir.backward import Named
from fusedact.ir.layout import Layout
from fusedact.ops.base import Backward, fitted
from fusedact.ops.block_backward import HIDDEN, INPUT
from fusedact.ops.matmul import Mm, as_matrix, weight_gradient
from fusedact.ops.pointwise import UP

BASE, LORA_INPUT, LOW = "base", "lora_input", "low"


def _scaled_mm(scaling: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return a @ b * scaling


def _add_mm(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (total + a @ b).to(total.dtype)


class LoraKernels(NamedTuple):
    """What a back end brings to this backward. The defaults can be differentiated again."""

    epilogue: Backward
    middle: Backward | None
    mm: Mm = torch.mm  # for the base's products
    scaled_mm: Callable[[Tensor, Tensor, Tensor], Tensor] = _scaled_mm
    add_mm: Callable[[Tensor, Tensor, Tensor], Tensor] = _add_mm  # it may overwrite its first argument


def reaches_low(operands: Container[str], wanted: Container[str]) -> bool:
    """Whether any of the wanted gradients follows from that of LOW."""
    return any(name in wanted for name in ("lora_a", UP, LORA_INPUT if LORA_INPUT in operands else INPUT))


def lora_gradients(
    kernels: LoraKernels, operands: Mapping[str, Layout], wanted: Mapping[str, Layout], saved: Named, grads: Named
) -> Named:
    """The epilogue comes first, then `lora_b`, then the input, and last the weights that read what that rebuilds."""
    gradients = kernels.epilogue(saved, grads)
    if PRODUCT not in gradients:
        return gradients
    if BASE in wanted:
        gradients[BASE] = gradients[PRODUCT]
    dz = as_matrix(gradients.pop(PRODUCT)).contiguous()  # once, for all of the matmuls that read it
    dtype, scaled_mm = operands["lora_a"].dtype, partial(kernels.scaled_mm, saved["scaling"])

    def finish_weight(name: str, mm: Mm, dy: Tensor, input: Tensor) -> None:
        gradients[name] = weight_gradient(mm, dy, input.to(dy.dtype), wanted[name].strides[1] == 1)

    d_update = dz.to(dtype)
    if "lora_b" in wanted:
        finish_weight("lora_b", scaled_mm, d_update, saved[LOW])
    if "lora_bias" in wanted:
        gradients["lora_bias"] = d_update.sum(0) * saved["scaling"]
    if reaches_low(operands, wanted):
        d_low = scaled_mm(d_update, saved["lora_b"])
        d_low = d_low + as_matrix(grads[LOW]) if LOW in grads else d_low
    del d_update

    if LORA_INPUT in wanted:
        gradients[LORA_INPUT] = d_low @ saved["lora_a"]
    if INPUT in wanted or UP in wanted:
        if BASE in operands:
            gradients[INPUT] = d_low @ saved["lora_a"]
        elif LORA_INPUT in operands:
            gradients[INPUT] = kernels.mm(dz, saved["weight"])
        else:
            gradients[INPUT] = kernels.add_mm(kernels.mm(dz, saved["weight"]), d_low, saved["lora_a"])
    if kernels.middle is not None:
        gradients |= kernels.middle(saved, {HIDDEN: gradients.pop(INPUT).view(operands[INPUT].shape)})

    values = {**saved, HIDDEN: gradients.pop(HIDDEN)} if HIDDEN in gradients else saved
    input = HIDDEN if HIDDEN in values else INPUT
    if "lora_a" in wanted:
        finish_weight("lora_a", torch.mm, d_low, values[LORA_INPUT if LORA_INPUT in operands else input])
    if "weight" in wanted:
        finish_weight("weight", kernels.mm, dz, values[input])
    return fitted(gradients, wanted)
