"""An activation as a step of PyTorch code, and as the epilogue of a kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedact.activations import Activation, resolve
from fusedact.ops.base import Problem
from fusedact.triton_kernels.epilogue import layer_forward
from fusedact.triton_kernels.layout import Layout
from fusedact.triton_kernels.stage import Epilogue

LINEAR = resolve(None)


def parameters(activation: Activation, slope: Tensor | None) -> tuple[Any, ...]:
    return activation.values if slope is None else (slope,)


def activate(activation: Activation, z: Tensor, slope: Tensor | None = None, *, inplace: bool = False) -> Tensor:
    """`inplace` allows overwriting `z`."""
    definition = activation.definition
    formula = definition.inplace if inplace and definition.inplace is not None else definition.reference
    return formula(z, *parameters(activation, slope))


def kernel_epilogue(
    run: Any,
    activation: Activation,
    output: Layout,
    dtypes: tuple[torch.dtype | None, ...],
    operands: tuple[Layout | None, ...],
    sums: tuple[Layout | None, ...] = (),
    recompute: bool = False,
) -> Epilogue:
    definition = activation.definition
    forward, backward = definition.forward, definition.backward
    cheap = definition.cheap
    if definition.fast is not None and output.dtype != torch.float32:
        (forward, backward), cheap = definition.fast, True
    return Epilogue(output, dtypes, run, operands, sums, forward, backward, activation.values, recompute, cheap)


def forward_epilogue(problem: Problem) -> Epilogue:
    """A layer's whole epilogue."""
    layer: Any = problem.op
    bias, scale, residual, slope = map(layer.aligned, problem.layouts[2:])
    dtypes = tuple(layout and layout.dtype for layout in problem.outputs)
    return kernel_epilogue(
        layer_forward, problem.activation, problem.outputs[0], dtypes, (scale, bias, residual, slope)
    )
