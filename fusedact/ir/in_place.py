"""An epilogue as PyTorch ops that overwrite the product wherever backward does not need it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.ir.layout import Layout
from fusedact.ir.sequence import Epilogue
from fusedact.ir.stage import Stage, destination
from fusedact.ir.stages import Add, Scale


class InPlaceOp(NamedTuple):
    """One PyTorch op: `z = run(z, target, *operands)`, as in `Stage.in_place`."""

    run: Callable[..., Tensor]
    target: Layout | None
    operands: tuple[str, ...]
    output: str


def plan_passes(epilogue: Epilogue, layouts: Mapping[str, Layout], preserved: Container[str]) -> list[InPlaceOp]:
    """`layouts` has those of the epilogue's values, and `preserved` names the ones that must not be overwritten."""
    passes, links = [], epilogue.links
    while links:
        input, stage, output = links.pop(0)
        run: Callable[..., Tensor] = stage.in_place
        operands = stage.operands
        if links and output not in preserved and _are_one_op(stage, links[0].stage, layouts[output].dtype, layouts):
            _, addition, output = links.pop(0)
            run, operands = _scale_and_add, stage.operands + addition.operands
        overwrites = input not in preserved and layouts[input].dtype == layouts[output].dtype
        passes.append(InPlaceOp(run, None if overwrites else layouts[output], operands, output))
    return passes


def _are_one_op(first: Stage, second: Stage, dtype: torch.dtype, layouts: Mapping[str, Layout]) -> bool:
    """Whether `addcmul` does both stages, and rounds as the reference does. It would round a scalar to 16 bits."""
    if not isinstance(first, Scale) or not isinstance(second, Add):
        return False
    return dtype == torch.float32 or (second.defers_rounding and bool(layouts[first.name].shape))


def _scale_and_add(z: Tensor, target: Layout | None, scale: Tensor, addend: Tensor) -> Tensor:
    return torch.addcmul(addend, z, scale, out=destination(z, target))
