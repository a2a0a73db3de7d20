"""The cross-entropy of logits that are in memory, and of logits that a linear head computes a few rows at a time."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact.activations import Activation
from fusedact.errors import ArgumentValueError
from fusedact.ir import RESULT, Activate, Add, Epilogue, Scale, Values
from fusedact.ir.backward import Named, summed, walk_back
from fusedact.ir.layout import Layout, nbytes
from fusedact.ops.base import Argument, Backward, Op, Problem, Shape, Work, broadcasts
from fusedact.ops.matmul import LINEAR_OP, as_matrix

REDUCTIONS = ("none", "mean", "sum")
LOGITS = "logits"
# A row's log-sum-exp in two terms: its largest logit, and the rest. Their sum would lose digits to large logits.
STATISTICS = "statistics"

_SMOOTHING_UNIT = 2**62  # an op's attributes are integers


@dataclass(frozen=True)
class Loss(Op):
    """`F.cross_entropy` of the logits in float32, with the classes on the last axis. The epilogue makes the logits."""

    integers = ("target",)
    borrowed = ("input", "weight")

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0

    @property
    def attributes(self) -> list[int]:
        return [self.ignore_index, REDUCTIONS.index(self.reduction), round(self.label_smoothing * _SMOOTHING_UNIT)]

    @classmethod
    def from_attributes(cls, attributes: Sequence[int]) -> Op:
        ignore_index, reduction, smoothing = attributes
        return cls(ignore_index, REDUCTIONS[reduction], smoothing / _SMOOTHING_UNIT)

    @abstractmethod
    def logits(self, activation: Activation, operands: Mapping[str, Tensor]) -> Tensor: ...

    def logits_layout(self, problem: Problem) -> Layout:
        """As a matrix."""
        *rows, classes = self.product_shape(*[factor.shape for factor in problem.factors])
        return Layout.dense((math.prod(rows), classes), problem.dtype)

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        logits = self.product_shape(*[shapes[name] for name in self.factors])
        if len(logits) == 0 or logits[-1] == 0:
            raise ArgumentValueError(f"{self.name}: logits of shape {logits} have no classes")
        if shapes["target"] != logits[:-1]:
            raise ArgumentValueError(
                f"{self.name}: target {shapes['target']} must have one label for each row of input {shapes['input']}"
            )
        for name in self.epilogue.operands:
            if name in shapes and not broadcasts(shapes[name], logits[-1:]):
                raise ArgumentValueError(
                    f"{self.name}: {name} of shape {shapes[name]} must be one value, or one for each of the "
                    f"{logits[-1]} classes"
                )

    def result_layout(self, operands: Mapping[str, Layout]) -> Layout:
        return Layout.dense(operands["target"].shape if self.reduction == "none" else (), torch.float32)

    def reference(self, activation: Activation, *arguments: Argument) -> Tensor:
        operands = self.named(arguments)
        logits, target = as_matrix(_widened(self.logits(activation, operands))), operands["target"]
        loss = F.cross_entropy(
            logits,
            target.reshape(-1),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
        return loss.reshape(target.shape) if self.reduction == "none" else loss

    def upstream(self, dy: Tensor, target: Tensor) -> Tensor:
        """The gradient of each row's loss, as a vector. It is 0 for an ignored row, even where `dy` is not finite."""
        counts = target != self.ignore_index
        return torch.where(counts, dy / counts.sum() if self.reduction == "mean" else dy, 0).reshape(-1)

    def logits_gradient(self, logits: Tensor, target: Tensor, dy: Tensor) -> Tensor:
        """For a matrix of logits, as ops that can be differentiated again."""
        classes = logits.shape[1]
        expected = (torch.arange(classes, device=logits.device) == target.reshape(-1, 1)).to(logits.dtype)
        expected = expected * (1 - self.label_smoothing) + self.label_smoothing / classes
        return (logits.softmax(1) - expected) * self.upstream(dy, target)[:, None]

    def work(self, problem: Problem) -> Work:
        """Beside the epilogue's passes, PyTorch takes a log-softmax, and before that widens 16 bits."""
        logits, depth = self.logits_layout(problem), problem.factors[0].shape[-1] * self.has_products
        passes = len(problem.epilogue.stages) + 1 + (problem.dtype != torch.float32)
        moved = nbytes(*problem.layouts, *problem.outputs)
        return Work("loss", 2 * depth * logits.numel, moved, nbytes(logits), passes, saves_memory=True)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """It keeps the logits, and each row's statistics."""

    name = "cross_entropy"
    operands = ("input", "target")
    factors = ("input",)
    epilogue = Epilogue(source="input", result=LOGITS)
    autocasts = has_products = False

    def logits(self, activation: Activation, operands: Mapping[str, Tensor]) -> Tensor:
        return operands["input"]

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        statistics = Layout.dense((*operands["target"].shape, 2), torch.float32)
        return {RESULT: self.result_layout(operands)} | ({STATISTICS: statistics} if wanted else {})

    def saved(self, problem: Problem) -> list[str]:
        return [*self.operands, STATISTICS]

    def backward(self, problem: Problem) -> Backward:
        def run(saved: Named, grads: Named) -> Named:
            input = saved["input"]
            gradient = self.logits_gradient(as_matrix(_widened(input)), saved["target"], grads[RESULT])
            return {"input": gradient.reshape(input.shape).to(input.dtype)}

        return run


@dataclass(frozen=True)
class LinearCrossEntropy(Loss):
    """Forward finds the gradients of the summed losses while it has a chunk's logits, and backward only scales them."""

    name = "linear_cross_entropy"
    operands = ("input", "weight", "target", "bias", "scale", "output_scale")
    factors = ("input", "weight")
    epilogue = Epilogue(Scale("scale"), Add("bias"), Activate(), Scale("output_scale"), result=LOGITS)

    def product_shape(self, *factors: Shape) -> Shape:
        input, weight = factors
        if len(input) == 0 or len(weight) != 2 or input[-1] != weight[1]:
            raise ArgumentValueError(
                f"{self.name}: input {tuple(input)} and weight {tuple(weight)} do not fit: "
                "they must be (..., features) and (classes, features)"
            )
        return (*input[:-1], weight[0])

    def logits(self, activation: Activation, operands: Mapping[str, Tensor]) -> Tensor:
        return LINEAR_OP.compute(activation, operands)

    def early_gradients(self, wanted: Collection[str]) -> dict[str, str]:
        """The hidden output in which forward leaves each operand's gradient.

        Where each row has a loss of its own, a gradient that sums over the rows must wait for backward, which then
        computes the logits again.
        """
        must_wait = self.reduction == "none" and any(name != "input" for name in wanted)
        return {} if must_wait else {name: f"gradient of {name}" for name in wanted}

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        early = {output: accumulator(name, operands[name]) for name, output in self.early_gradients(wanted).items()}
        return {RESULT: self.result_layout(operands), **early}

    def saved(self, problem: Problem) -> list[str]:
        return [*problem.operands, *self.spent(problem)]

    def copied(self, problem: Problem) -> list[str]:
        """A factor whose partner is frozen is not copied, since that would take the memory which the op is to save."""
        return ["bias"] if "bias" in problem.operands else []

    def spent(self, problem: Problem) -> list[str]:
        return list(self.early_gradients(problem.wanted).values())

    def backward_flops(self, problem: Problem) -> float:
        recomputes = not self.early_gradients(problem.wanted)
        return super().backward_flops(problem) + recomputes * self.work(problem).flops

    def backward(self, problem: Problem) -> Backward:
        epilogue, wanted = problem.epilogue, problem.wanted

        def run(saved: Named, grads: Named) -> Named:
            input, weight = as_matrix(saved["input"]), saved["weight"]
            values = Values(epilogue, saved | {epilogue.source: _widened(input @ weight.mT)})
            d_logits = self.logits_gradient(values[LOGITS], saved["target"], grads[RESULT])
            found = dict(walk_back(values, d_logits, [epilogue.source, *wanted], {}))
            dz, gradients = found[epilogue.source].to(input.dtype), summed(found.items(), wanted)
            if "input" in wanted:
                gradients["input"] = (dz @ weight).reshape(saved["input"].shape)
            if "weight" in wanted:
                gradients["weight"] = dz.mT @ input
            return gradients

        return run


def accumulator(name: str, operand: Layout) -> Layout:
    """For an operand's gradient. All but the input's are sums over the chunks, which 16 bits would round each time."""
    return Layout.dense(operand.shape, operand.dtype if name == "input" else torch.float32)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
