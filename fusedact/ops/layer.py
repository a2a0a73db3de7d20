"""A layer: any product of an input and a weight, and then an epilogue."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from fusedact.activations import Activation
from fusedact.ir import RESULT, Activate, Add, Epilogue, Operand, Scale, Stage
from fusedact.ir.backward import EpilogueBackward, Named
from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import forward_graph, run_stages
from fusedact.ops.base import Backward, Forward, Means, Problem, Work, nbytes
from fusedact.ops.channels import ChannelOp, must_recompute
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import RULES, Choice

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


def layer_operands(input: str, weight: str, bias: str, epilogue: Epilogue) -> tuple[str, ...]:
    """A layer's operands start as those of PyTorch's ops do, and the rest follow in their stages' order."""
    return (input, weight, bias, *[name for name in epilogue.operands if name != bias])


class Layer(ChannelOp):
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
    def kernel(self, problem: Problem, epilogue: EpilogueGraph, gpu: Gpu, choice: Choice) -> Kernel: ...

    @abstractmethod
    def factor_gradients(self, problem: Problem, means: Means) -> FactorGradients: ...

    @abstractmethod
    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        """The kind of kernel, and the multiply-adds for each element of the output."""

    @property
    def bias(self) -> str:
        """The name of the operand that PyTorch's own op can add."""
        _, _, bias, *_ = self.operands
        return bias

    def per_channel(self, name: str, operands: Mapping[str, Shaped]) -> bool:
        shape = operands[name].shape
        return len(shape) == 1 and shape[0] == self.channels(*[operands[factor] for factor in self.factors])

    def starts_with_bias(self, stages: Sequence[Stage], operands: Mapping[str, Shaped]) -> bool:
        """Whether the first stage adds a bias of the shape that `product` takes."""
        return len(stages) > 0 and stages[0].name == self.bias and self.per_channel(self.bias, operands)

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str]
    ) -> dict[str, Layout]:
        epilogue = self.epilogue.select(activation, operands)
        layouts, kept = self.value_layouts(epilogue, operands), epilogue.kept(self._wanted_of_epilogue(wanted))
        return {name: layouts[name] for name in (RESULT, *kept) if name not in operands}

    def _wanted_of_epilogue(self, wanted: Collection[str]) -> list[str]:
        """The gradients that the epilogue's backward makes. The factors' follow from the product's."""
        return [self.epilogue.source if name in self.factors else name for name in wanted]

    def saved(self, problem: Problem) -> list[str]:
        wanted = problem.wanted
        kept = problem.epilogue.kept(self._wanted_of_epilogue(wanted))
        if must_recompute(problem):
            return list(dict.fromkeys([*problem.operands, *kept]))
        partners = [name for name in self.factors if any(other != name and other in wanted for other in self.factors)]
        return [*partners, *kept]

    def reference(self, activation: Activation, *operands: Operand) -> Tensor:
        return self.compute(activation, self.named(operands))

    def compute(self, activation: Activation, operands: Mapping[str, Tensor]) -> Tensor:
        """`reference`, from operands by name."""
        return self._compute(self.epilogue.select(activation, operands).stages, operands)

    def _compute(self, stages: Sequence[Stage], operands: Mapping[str, Tensor]) -> Tensor:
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

    def triton(self, problem: Problem, gpu: Gpu, choice: Choice = RULES) -> Forward:
        if problem.factors[0].numel == 0:  # the product is all zeros, and no kernel needs a case for that
            return self.library(problem, gpu)
        graph = self.graph(problem, problem.written)
        kernel = self.kernel(problem, graph, gpu, choice)
        factors, loaded = self.picker(self.factors), self.picker(graph.operands)
        return Forward(lambda *operands: kernel(factors(operands), loaded(operands)), kernel.name, kernel.tilings)

    def epilogue_backward(self, problem: Problem) -> EpilogueBackward:
        """From the result's gradient to those of the product and of the epilogue's operands."""
        wanted = {name: self.aligned(layout) for name, layout in problem.wanted.items() if name not in self.factors}
        if len(wanted) < len(problem.wanted):
            wanted = {self.epilogue.source: problem.result.to(problem.dtype), **wanted}
        return EpilogueBackward(problem.epilogue, wanted)

    def backward(self, problem: Problem, means: Means) -> Backward:
        """One pass for the product's gradient and those of the epilogue's operands, and then the factors' gradients."""
        epilogue, wanted = self.epilogue_backward(problem), problem.wanted
        factor_gradients = self.factor_gradients(problem, means)
        input, weight, *_ = self.operands
        source, recomputes = self.epilogue.source, means.gpu is None and must_recompute(problem)
        reshaped = [name for name, layout in problem.operands.items() if self.spatial_dims and len(layout.shape) == 1]

        def run(saved: Named, grads: Named) -> Named:
            readable = saved | self._preactivation(problem.epilogue, saved) if recomputes else saved
            readable = self.all_aligned(readable) if reshaped else readable
            if means.gpu is None:
                gradients = epilogue.in_pytorch(grads[RESULT], readable, extra=grads)
            else:
                gradients = epilogue.in_triton(grads[RESULT], readable)
            for name in gradients.keys() & reshaped:
                gradients[name] = gradients[name].reshape(wanted[name].shape)
            if source in gradients:
                factors = saved.get(input) if weight in wanted else None, saved.get(weight) if input in wanted else None
                gradients |= self.named(factor_gradients(gradients.pop(source), *factors))
            return gradients

        return run

    def _preactivation(self, epilogue: Epilogue, operands: Named) -> Named:
        position = next(index for index, stage in enumerate(epilogue.stages) if isinstance(stage, Activate))
        return {epilogue.links[position].input: self._compute(epilogue.stages[:position], operands)}

    def work(self, problem: Problem) -> Work:
        kind, depth = self.arithmetic(problem)
        operands, stages, y = problem.operands, problem.epilogue.stages, problem.result
        # cuDNN's convolution adds its bias in a kernel of its own. The matmuls and oneDNN do not.
        if self.starts_with_bias(stages, operands) and (kind == "matmul" or problem.device.type == "cpu"):
            stages = stages[1:]
        slow = sum(stage.is_slow_unfused(operands) for stage in stages)
        moved = nbytes(*problem.layouts, *problem.outputs)
        return Work(kind, 2 * depth * y.numel, moved, nbytes(y), len(stages), broadcast_ops=slow)
