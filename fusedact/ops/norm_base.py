"""A norm, whatever its route: its checks, its reference, what it keeps, and the formula of its gradient.

The norm's product is `(input - mean) * rstd`, where rstd is `1 / sqrt(variance + eps)`. Its weight and bias are the
first two stages of its epilogue, and the stages after them are its tail.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import PRODUCT, RESULT, Add, Epilogue, Scale, Values
from fusedact.ir.backward import EpilogueBackward, Named, summed, walk_back
from fusedact.ir.layout import Layout, channels_last_order, nbytes, suggests_channels_last
from fusedact.ir.sequence import run_stages
from fusedact.ir.stage import T
from fusedact.ops.base import Argument, Backward, Op, Problem, Shape, Work, fitted
from fusedact.ops.layer import EPILOGUE

MEAN, RSTD = "mean", "rstd"  # hidden outputs in float32, with a value for each channel, and in GroupNorm each sample
AFFINE, RUNNING = ("weight", "bias"), ("running_mean", "running_var")
TAIL = Epilogue(*[stage for stage in EPILOGUE.stages if stage.name not in ("scale", "bias")])


class NormArguments(NamedTuple):
    """The arguments of a call that PyTorch's own norm takes. GroupNorm has None for the three of BatchNorm."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float


def normalize(input: T, mean: T, rstd: T) -> T:
    return (input - mean) * rstd


def input_gradient(gradient: T, normalized: T, rstd: T, average: T, slope: T) -> T:
    """From the product's gradient. `average` and `slope` are the means of `gradient` and of `gradient * normalized`."""
    return (gradient - average - normalized * slope) * rstd


def tail(epilogue: Epilogue) -> Epilogue:
    return epilogue.after(len([stage for stage in epilogue.stages if stage.name in AFFINE]))


def in_memory_format(input: Layout) -> Layout:
    """Channels-last if PyTorch takes the input to be so, and otherwise contiguous."""
    _, channels, *sizes = input.shape
    differs = len(sizes) in (2, 3) and channels != 1 and any(size != 1 for size in sizes)  # from a contiguous one
    order = channels_last_order(len(input.shape)) if differs and suggests_channels_last(input) else None
    return Layout.dense(input.shape, input.dtype, order)


def reaches_norm(wanted: Collection[str]) -> bool:
    """Whether backward goes on past the tail."""
    return any(name in wanted for name in ("input", *AFFINE))


class Norm(Op):
    """Backward computes the values up to the residual again from the input. It keeps later ones as a layer does."""

    factors = ("input",)
    epilogue = Epilogue(Scale("weight"), Add("bias"), *TAIL.stages)
    autocasts = has_products = False

    @property
    def measures(self) -> bool:
        """Whether the statistics are the input's own, and not running ones."""
        return True

    @abstractmethod
    def statistics_shape(self, input: Shape) -> Shape:
        """Of MEAN and RSTD, which broadcast to the input."""

    def pool(self, input: Shape) -> int:
        """How many neighbouring channels share their statistics."""
        return 1

    def count(self, input: Shape) -> int:
        """The elements that each mean is taken over."""
        return self.pool(input) * math.prod(input) // max(1, math.prod(self.statistics_shape(input)))

    @abstractmethod
    def in_pytorch(self, given: NormArguments) -> Tensor:
        """The norm with its weight and bias."""

    @abstractmethod
    def native(self, given: NormArguments) -> tuple[Tensor, Tensor, Tensor]:
        """`in_pytorch` for a dense input and float32 parameters, and then the mean and rstd of each channel."""

    @abstractmethod
    def native_gradients(
        self, dz: Tensor, input: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, wanted: list[bool]
    ) -> Sequence[Tensor | None]:
        """Those of `native`'s input, weight and bias."""

    def takes_number(self, name: str) -> bool:
        return name not in AFFINE and super().takes_number(name)

    def check(self, activation: Activation, operands: Sequence[object]) -> None:
        super().check(activation, operands)
        named = self.named(operands).items()
        dtypes = {name: x.dtype for name, x in named if name in AFFINE + RUNNING and isinstance(x, Tensor)}
        if len(set(dtypes.values())) > 1:
            listed = ", ".join([f"{name} is {dtype}" for name, dtype in dtypes.items()])
            raise ArgumentTypeError(f"{self.name}: {listed}, but they must have the same dtype")

    def product_shape(self, *factors: Shape) -> Shape:
        (input,) = factors
        if len(input) < 2:
            raise ArgumentValueError(f"{self.name}: input of shape {input} must be (batch, channels, ...)")
        return input

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        input = self.product_shape(shapes["input"])
        for name, shape in shapes.items():
            if name in AFFINE + RUNNING and shape != (input[1],):
                raise ArgumentValueError(
                    f"{self.name}: {name} of shape {shape} must have one value for each channel of input {input}"
                )
        super().check_shapes(shapes)

    @abstractmethod
    def product_layout(self, device: torch.device, operands: Mapping[str, Layout]) -> Layout:
        """That of `in_pytorch`'s result."""

    def statistics_layout(self, input: Layout) -> Layout:
        return Layout.dense(self.statistics_shape(input.shape), torch.float32)

    def read_back(self, epilogue: Epilogue, wanted: Collection[str]) -> list[str]:
        """The values of the tail that backward reads."""
        rest = tail(epilogue)
        kept = rest.kept([rest.source if name in ("input", *AFFINE) else name for name in wanted])
        return [name for name in kept if name not in self.operands]

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        epilogue = self.epilogue.select(activation, operands)
        # The residual is not kept, because PyTorch lets a model overwrite it before backward.
        can_recompute = reaches_norm(wanted) and "residual" not in operands
        kept = [] if can_recompute else self.read_back(epilogue, wanted)
        layouts = epilogue.layouts(self.product_layout(device, operands), operands)
        statistics = [MEAN, RSTD] if reaches_norm(wanted) else []
        values = {name: layouts[name] for name in (RESULT, *kept)}
        return values | dict.fromkeys(statistics, self.statistics_layout(operands["input"]))

    def saved(self, problem: Problem) -> list[str]:
        rest, wanted = tail(problem.epilogue), problem.wanted
        if not reaches_norm(wanted):
            return rest.kept(wanted)
        read = rest.kept([rest.source, *wanted])
        operands = ["input", "weight", *(["bias", "prelu_weight"] if self.recomputes_tail(problem) else []), *read]
        outputs = [name for name in problem.written if name != RESULT or RESULT in read]
        return [*(name for name in problem.operands if name in operands), *outputs]

    def recomputes_tail(self, problem: Problem) -> bool:
        """Whether backward can compute what it reads of the tail from the input. A kernel does, even the result."""
        return "residual" not in problem.operands and bool(self.read_back(problem.epilogue, problem.wanted))

    def copied(self, problem: Problem) -> list[str]:
        return ["bias"] if "bias" in self.saved(problem) else []

    def tail_backward(self, problem: Problem) -> EpilogueBackward:
        """From the result's gradient to those of the tail's operands, and of its source if backward goes on."""
        rest = tail(problem.epilogue)
        wanted = {name: self.aligned(layout) for name, layout in problem.wanted.items() if name in rest.operands}
        if reaches_norm(problem.wanted):
            wanted[rest.source] = self.product_layout(problem.device, problem.operands)
        # Where the tail is computed again, its backward starts from the norm's own result.
        return EpilogueBackward(rest, wanted, [rest.source, *rest.operands] if self.recomputes(problem) else None)

    def tail_only(self, problem: Problem, of_tail: Backward) -> Backward:
        """The whole backward, where it ends with the tail."""
        wanted = problem.wanted
        return lambda saved, grads: fitted(of_tail(self.all_aligned(saved), grads), wanted)

    def recomputes(self, problem: Problem) -> bool:
        """Whether backward reads a value that was not saved."""
        return not set(self.read_back(problem.epilogue, problem.wanted)).issubset(problem.written)

    def norm_picker(self) -> Callable[[Sequence[Argument]], NormArguments]:
        pick = self.picker([name if name in self.arguments else None for name in NormArguments._fields])
        return lambda arguments: NormArguments._make(pick(arguments))

    def reference(self, activation: Activation, *arguments: Argument) -> Tensor:
        named = dict(zip(self.arguments, arguments))
        stages = TAIL.select(activation, self.named(arguments)).stages
        operands = {name: self.aligned(named[name]) for stage in stages for name in stage.operands}
        given: list[Argument] = [named.get(name) for name in NormArguments._fields]
        return run_stages(stages, self.in_pytorch(NormArguments(*given)), operands)

    def unfused(self, problem: Problem) -> Callable[..., Tensor]:
        rest, given = tail(problem.epilogue), self.norm_picker()
        names, pick = rest.operands, self.aligned_picker(problem, rest.operands)

        def run(*arguments: Argument) -> Tensor:
            return run_stages(rest.stages, self.in_pytorch(given(arguments)), dict(zip(names, pick(arguments))))

        return run

    def backward(self, problem: Problem) -> Backward:
        """In float32. MEAN and RSTD are outputs, so what flows back to them is passed on to the input here."""
        shape, wanted = problem.result.shape, problem.wanted
        if not reaches_norm(wanted):
            return self.tail_only(problem, self.tail_backward(problem).in_pytorch)
        layouts = {name: self.aligned(layout) for name, layout in wanted.items() if name != "input"}
        layouts |= {PRODUCT: problem.result.to(torch.float32)} if "input" in wanted else {}

        def averaged(tensor: Tensor) -> Tensor:
            sums = tensor.sum_to_size(self.statistics_shape(shape))
            if (pool := self.pool(shape)) > 1:
                by_group = sums.reshape(shape[0], shape[1] // pool, pool, *sums.shape[2:])
                sums = by_group.sum(2).repeat_interleave(pool, 1)
            return sums / self.count(shape)

        def run(saved: Named, grads: Named) -> Named:
            rstd = saved[RSTD]
            normalized = normalize(saved["input"], saved[MEAN], rstd)
            values = Values(problem.epilogue, self.all_aligned(saved) | {PRODUCT: normalized})
            gradients = summed(walk_back(values, grads[RESULT].float(), layouts, grads), layouts)
            if "input" in wanted and self.measures:
                gradient = gradients.pop(PRODUCT)
                average, slope = averaged(gradient), averaged(gradient * normalized)
                average = average - averaged(grads[MEAN]) / rstd if MEAN in grads else average
                slope = slope + averaged(grads[RSTD]) * rstd if RSTD in grads else slope
                gradients["input"] = input_gradient(gradient, normalized, rstd, average, slope)
            elif "input" in wanted:
                gradients["input"] = gradients.pop(PRODUCT) * rstd
            return fitted(gradients, wanted)

        return run

    def work(self, problem: Problem) -> Work:
        (input,), stages = problem.factors, tail(problem.epilogue).stages
        moved = nbytes(*problem.layouts, *problem.outputs, input if self.measures else None)
        passes = sum(stage.passes for stage in stages)
        return Work("norm", 0, moved, nbytes(problem.result), passes, saves_memory=self.recomputes(problem))
