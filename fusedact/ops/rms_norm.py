"""RMSNorm, whatever its route. Its product is `input * rstd`, where rstd is `1 / sqrt(mean(input ** 2) + eps)`.

Backward keeps the input and rstd, and computes the epilogue's values again from them. If the input needs no gradient,
PyTorch may not keep it, so the op then keeps those values as a layer does.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact.activations import Activation
from fusedact.errors import ArgumentValueError
from fusedact.ir import PRODUCT, RESULT, Epilogue, Values
from fusedact.ir.backward import EpilogueBackward, Named, summed, walk_back
from fusedact.ir.graph import Apply, Primitive
from fusedact.ir.layout import Layout, nbytes, suggests_channels_last
from fusedact.ir.sequence import run_stages
from fusedact.ir.stage import T
from fusedact.ops.base import FUSED_DTYPES, Argument, Backward, Op, Problem, Shape, Work
from fusedact.ops.norm_base import RSTD, Norm

_RESULT_DTYPES = (None, *FUSED_DTYPES)


@dataclass(frozen=True)
class RMSNorm(Op):
    name = "rms_norm"
    factors = borrowed = ("input",)
    epilogue = Norm.epilogue
    operands = ("input", *epilogue.operands)
    numbers: ClassVar[Mapping[str, float]] = {"eps": 1e-5}
    autocasts = has_products = False

    axes: int = 1  # how many of the last ones make a row, which has one rstd
    adds_one: bool = False  # it multiplies by `1 + weight`, as Gemma does
    dtype: torch.dtype | None = None  # of the result, if that is not the input's. The input is read as it is

    @property
    def attributes(self) -> list[int]:
        return [self.axes, int(self.adds_one), _RESULT_DTYPES.index(self.dtype)]

    @classmethod
    def from_attributes(cls, attributes: Sequence[int]) -> RMSNorm:
        axes, adds_one, dtype = attributes
        return cls(axes, bool(adds_one), _RESULT_DTYPES[dtype])

    @property
    def dims(self) -> list[int]:
        """Those of a row."""
        return list(range(-self.axes, 0))

    def width(self, input: Shape) -> int:
        """The elements in a row."""
        return math.prod(input[-self.axes :])

    def takes_number(self, name: str) -> bool:
        return name != "weight" and super().takes_number(name)

    def _check_dtype(self, name: str, dtype: torch.dtype, of_input: torch.dtype) -> None:
        if name != "weight" or not dtype.is_floating_point:
            super()._check_dtype(name, dtype, of_input)

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        row = shapes["input"][-self.axes :]
        if shapes.get("weight", row) != row:
            raise ArgumentValueError(f"rms_norm: weight of shape {shapes['weight']} must have the shape {row}")
        super().check_shapes(shapes)

    def product_layout(self, input: Layout) -> Layout:
        """PyTorch's result is contiguous, unless the input looks like images in channels_last."""
        keeps_order = len(input.shape) in (4, 5) and suggests_channels_last(input)
        layout = input.like() if keeps_order else Layout.dense(input.shape, input.dtype)
        return layout.to(self.dtype or input.dtype)

    def _read_back(self, epilogue: Epilogue, wanted: Collection[str]) -> list[str]:
        return epilogue.kept([PRODUCT if name == "input" else name for name in wanted])

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        input, epilogue = operands["input"], self.epilogue.select(activation, operands)
        layouts = epilogue.layouts(self.product_layout(input), operands)
        kept = [name for name in self._read_back(epilogue, wanted) if name not in operands]
        if "input" not in wanted:
            return {name: layouts[name] for name in (RESULT, *kept)}
        # What follows the residual cannot be computed again, because PyTorch lets a model overwrite that.
        kept = [name for name in kept if name != PRODUCT and "residual" in operands]
        rstd = Layout.dense((*input.shape[: -self.axes], *[1] * self.axes), torch.float32)
        return {name: layouts[name] for name in (RESULT, *kept)} | {RSTD: rstd}

    def saved(self, problem: Problem) -> list[str]:
        read, operands = self._read_back(problem.epilogue, problem.wanted), problem.operands
        if "input" not in problem.wanted:
            return read
        if "residual" in operands:
            return ["input", RSTD, *(name for name in read if name != PRODUCT)]
        passes_bias = "bias" in operands and any(name != PRODUCT and name not in operands for name in read)
        return ["input", RSTD, *(name for name in read if name in operands), *(["bias"] if passes_bias else [])]

    def copied(self, problem: Problem) -> list[str]:
        return ["bias"] if "bias" in self.saved(problem) else []

    def values(self, problem: Problem, known: Mapping[str, T], product: T) -> Values[T]:
        """The epilogue's, in float32, from the operands or from what was saved."""
        values: dict[str, T] = {**known, PRODUCT: product}
        if self.adds_one and "weight" in values:
            values["weight"] = _plus_one(values["weight"])
        return Values(problem.epilogue, values)

    def reference(self, activation: Activation, *arguments: Argument) -> Tensor:
        operands = self.named(arguments)
        input, weight, eps = operands.pop("input"), operands.pop("weight", None), arguments[-1]
        dtype = self.dtype or input.dtype
        weight = _plus_one(weight) if self.adds_one and weight is not None else weight
        if dtype != input.dtype or (weight is not None and weight.dtype != input.dtype):  # PyTorch's kernel takes one
            wide = torch.promote_types(input.dtype, torch.float32)
            input, weight = input.to(wide), None if weight is None else weight.to(wide)
        if input.is_cuda and torch.is_autocast_enabled("cuda"):
            with torch.autocast("cuda", enabled=False):  # it would make a float32 copy, which backward keeps
                z = F.rms_norm(input, input.shape[-self.axes :], weight, eps)
        else:
            z = F.rms_norm(input, input.shape[-self.axes :], weight, eps)
        return run_stages(self.epilogue.select(activation, operands).stages, z.to(dtype), operands)

    def backward(self, problem: Problem) -> Backward:
        """In float32. RSTD is an output, so what flows back to it is passed on to the input here."""
        if "input" not in problem.wanted:
            return EpilogueBackward(problem.epilogue, problem.wanted).in_pytorch
        (input,), wanted = problem.factors, problem.wanted
        layouts = {name: layout for name, layout in wanted.items() if name != "input"}
        layouts[PRODUCT] = input.to(torch.float32)

        def run(saved: Named, grads: Named) -> Named:
            rstd = saved[RSTD]
            normalized = saved["input"] * rstd
            values = self.values(problem, saved, normalized)
            gradients = summed(walk_back(values, grads[RESULT].float(), layouts, grads), layouts)
            gradient = gradients.pop(PRODUCT)
            slope = (gradient * normalized).sum(self.dims, keepdim=True)
            slope = slope + grads[RSTD] * rstd if RSTD in grads else slope
            dx = torch.addcmul(gradient, normalized, slope / -self.width(input.shape)) * rstd
            return gradients | {"input": dx.to(input.dtype)}

        return run

    def work(self, problem: Problem) -> Work:
        """PyTorch's arithmetic, and its casts around a GPU's kernel, take a pass or more beside the norm's own."""
        stages = [stage for stage in problem.epilogue.stages if stage.name != "weight"]
        moved = nbytes(*problem.layouts, *problem.outputs)
        return Work("norm", 0, moved, nbytes(problem.result), 1 + len(stages), saves_memory="input" in problem.wanted)


def _plus_one(weight: T) -> T:
    """In 16 bits, the sum would lose most of a small weight."""
    if isinstance(weight, Tensor):
        return 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
    return Apply(Primitive.ADD, (weight,), params=(1.0,))
