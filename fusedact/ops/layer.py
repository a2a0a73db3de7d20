"""A layer: any product of an input and a weight, and then an epilogue."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.ir import RESULT, Activate, Add, Epilogue, Operand, Scale, Stage
from fusedact.ir.backward import EpilogueBackward, Named
from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout, nbytes
from fusedact.ir.sequence import forward_graph, run_stages
from fusedact.ops.base import Backward, Op, Problem, Work, fitted

EPILOGUE = Epilogue(
    Scale("scale"),
    Add("bias"),
    Add("residual", promotes=True),
    Activate("prelu_weight"),
    Scale("output_scale"),
    Add("output_residual", promotes=True),
)


class Shaped(Protocol):
    """A tensor or a layout."""

    @property
    def shape(self) -> Sequence[int]: ...


# From the product's gradient, the input and the weight, to the gradients of those two. Each factor is None unless the
# other one's gradient is needed.
FactorGradients = Callable[[Tensor, Tensor | None, Tensor | None], tuple[Tensor | None, Tensor | None]]


def each_gradient(
    of_input: Callable[[Tensor, Tensor], Tensor], of_weight: Callable[[Tensor, Tensor], Tensor]
) -> FactorGradients:
    """From a function for each factor, of the product's gradient and the other factor."""
    return lambda dz, input, weight: (
        None if weight is None else of_input(dz, weight),
        None if input is None else of_weight(dz, input),
    )


def layer_operands(input: str, weight: str, bias: str, epilogue: Epilogue) -> tuple[str, ...]:
    """A layer's operands start as those of PyTorch's ops do, and the rest follow in their stages' order."""
    return (input, weight, bias, *[name for name in epilogue.operands if name != bias])


class Layer(Op):
    """A family adds a product. The epilogue, its routes and its gradients are shared."""

    epilogue = EPILOGUE
    operands = layer_operands("input", "weight", "bias", EPILOGUE)
    factors: tuple[str, ...] = ("input", "weight")

    @abstractmethod
    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        """PyTorch's own op for factors like these, as a function of (input, weight, bias)."""

    @abstractmethod
    def channels(self, *factors: Shaped) -> int | None:
        """The length of the bias that `product` takes, if it takes one."""

    @abstractmethod
    def factor_gradients(self, problem: Problem) -> FactorGradients:
        """From PyTorch's own ops."""

    @abstractmethod
    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        """The kind of kernel, and the multiply-adds for each element of the output."""

    @property
    def bias(self) -> str:
        """The name of the operand that PyTorch's own op can add."""
        _, _, bias, *_ = self.operands
        return bias

    def product_layout(self, epilogue: Epilogue, device: torch.device, *factors: Layout) -> Layout:
        return Layout.dense(self.product_shape(*[factor.shape for factor in factors]), factors[0].dtype)

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        """`weight` with a per-channel scale folded in."""
        return weight * scale.view(-1, *[1] * (weight.dim() - 1))

    def per_channel(self, name: str, operands: Mapping[str, Shaped]) -> bool:
        shape = operands[name].shape
        return len(shape) == 1 and shape[0] == self.channels(*[operands[factor] for factor in self.factors])

    def starts_with_bias(self, stages: Sequence[Stage], operands: Mapping[str, Shaped]) -> bool:
        """Whether the first stage adds a bias of the shape that `product` takes."""
        return len(stages) > 0 and stages[0].name == self.bias and self.per_channel(self.bias, operands)

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        epilogue = self.epilogue.select(activation, operands)
        product = self.product_layout(epilogue, device, *[operands[name] for name in self.factors])
        layouts, kept = epilogue.layouts(product, operands), epilogue.kept(self._wanted_of_epilogue(wanted))
        return {name: layouts[name] for name in (RESULT, *kept) if name not in operands}

    def _wanted_of_epilogue(self, wanted: Collection[str]) -> list[str]:
        """The gradients that the epilogue's backward makes. The factors' follow from the product's."""
        return [self.epilogue.source if name in self.factors else name for name in wanted]

    def saved(self, problem: Problem) -> list[str]:
        wanted = problem.wanted
        kept = problem.epilogue.kept(self._wanted_of_epilogue(wanted))
        partners = [name for name in self.factors if any(other != name and other in wanted for other in self.factors)]
        return [*partners, *kept]

    def reference(self, activation: Activation, *operands: Operand) -> Tensor:
        return self.compute(activation, self.named(operands))

    def compute(self, activation: Activation, operands: Mapping[str, Tensor]) -> Tensor:
        """`reference`, from operands by name."""
        stages = self.epilogue.select(activation, operands).stages
        input, weight, *_ = self.operands
        product, bias = self.product(*[operands[name] for name in self.factors]), None
        if self.starts_with_bias(stages, operands):
            bias, stages = operands[self.bias].to(operands[input].dtype), stages[1:]
        rest = {name: self.aligned(operands[name]) for stage in stages for name in stage.operands}
        return run_stages(stages, product(operands[input], operands.get(weight), bias), rest)

    def unfused(self, problem: Problem) -> Callable[..., Tensor]:
        operands, stages = problem.operands, problem.epilogue.stages
        stages = stages[1:] if self.starts_with_bias(stages, operands) else stages
        widening = [layout for layout in operands.values() if layout.shape or not problem.result.shape]
        needs_casts = any(layout.dtype != problem.dtype for layout in widening)
        if needs_casts or any(stage.name == self.bias for stage in stages):
            return super().unfused(problem)
        product = self.product(*problem.factors)
        steps = [(stage.forward, self.aligned_picker(problem, stage.operands)) for stage in stages]

        def run(*operands: Operand) -> Tensor:
            z = product(*operands[:3])  # the input, the weight and the bias
            for forward, pick in steps:
                z = forward(z, *pick(operands))
            return z

        return run

    def graph(self, problem: Problem, outputs: Mapping[str, Layout]) -> EpilogueGraph:
        """The whole epilogue as a kernel's, which stores these outputs."""
        return forward_graph(problem.epilogue.trace(self.all_aligned(problem.operands)), outputs)

    def epilogue_backward(self, problem: Problem) -> EpilogueBackward:
        """From the result's gradient to those of the product and of the epilogue's operands."""
        wanted = {name: self.aligned(layout) for name, layout in problem.wanted.items() if name not in self.factors}
        if len(wanted) < len(problem.wanted):
            wanted = {self.epilogue.source: problem.result.to(problem.dtype), **wanted}
        return EpilogueBackward(problem.epilogue, wanted)

    def backward(
        self,
        problem: Problem,
        of_epilogue: Backward | None = None,
        of_factors: FactorGradients | None = None,
        *,
        frees_early: bool = False,
    ) -> Backward:
        """The epilogue's backward and then the factors' gradients, for each of which a back end may have kernels.

        `frees_early` drops what the epilogue saved between the two. No kernel of ours may follow then, since a call
        starts again if one fails.
        """
        of_epilogue = of_epilogue or self.epilogue_backward(problem).in_pytorch
        of_factors = of_factors or self.factor_gradients(problem)
        input, weight, *_ = self.operands
        source, wanted = self.epilogue.source, problem.wanted
        per_channel = [name for name, layout in problem.operands.items() if self.aligned(layout) != layout]
        flattened = {name: wanted[name] for name in per_channel if name in wanted}
        freed = [name for name in self.saved(problem) if name in problem.written] if frees_early else []

        def run(saved: Named, grads: Named) -> Named:
            gradients = of_epilogue(self.all_aligned(saved) if per_channel else saved, grads)
            for name in freed:
                del saved[name]
            if source in gradients:
                factors = saved.get(input) if weight in wanted else None, saved.get(weight) if input in wanted else None
                d_input, d_weight = of_factors(gradients.pop(source), *factors)
                if d_input is not None:
                    gradients[input] = d_input
                if d_weight is not None:
                    gradients[weight] = d_weight
            return fitted(gradients, flattened) if flattened else gradients

        return run

    def work(self, problem: Problem) -> Work:
        kind, depth = self.arithmetic(problem)
        operands, stages, y = problem.operands, problem.epilogue.stages, problem.result
        # cuDNN's convolution adds its bias in a kernel of its own. The matmuls and oneDNN do not.
        if self.starts_with_bias(stages, operands) and (kind == "matmul" or problem.device.type == "cpu"):
            stages = stages[1:]
        moved = nbytes(*problem.layouts, *problem.outputs)
        return Work(kind, 2 * depth * y.numel, moved, nbytes(y), sum(stage.passes for stage in stages))
