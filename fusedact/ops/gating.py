"""gated_activation, `activation(gate) * up`, which is also the middle of a block."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from fusedact.activations import Activation
from fusedact.backends.vendor.kernels import PYTORCH_ONLY, Selectors
from fusedact.errors import ArgumentValueError
from fusedact.ir import RESULT, Activate, Epilogue, Operand, Scale
from fusedact.ir.backward import EpilogueBackward
from fusedact.ir.graph import Product
from fusedact.ir.in_place import plan_passes
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import forward_graph, run_stages
from fusedact.ops.base import Backward, Forward, Means, Op, Problem, Shape, Work, conform, nbytes
from fusedact.triton_kernels.common.binding import Binding
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.pointwise import plan_pointwise
from fusedact.triton_kernels.common.tiling import RULES, Choice

GATE, UP = "gate", "up"


class GatedActivation(Op):
    """It saves gate and up, and backward computes activation(gate) again."""

    name = "gated_activation"
    operands = factors = (GATE, UP)
    epilogue = Epilogue(Activate(), Scale(UP), source=GATE)
    autocasts = has_products = False

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        if shapes[GATE] != shapes[UP]:
            raise ArgumentValueError(
                f"gated_activation: gate {shapes[GATE]} and up {shapes[UP]} must have the same shape"
            )

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str]
    ) -> dict[str, Layout]:
        return {RESULT: operands[GATE].like()}

    def saved(self, problem: Problem) -> list[str]:
        return [GATE, UP] if GATE in problem.wanted else [GATE]

    def reference(self, activation: Activation, *operands: Operand) -> Tensor:
        named = self.named(operands)
        y = run_stages(Epilogue(Activate()).select(activation, named).stages, named[GATE], named)
        return y * named[UP]

    def kernel(self, problem: Problem) -> Binding:
        """From the inputs (gate, up)."""
        values = problem.epilogue.trace({}, up=Product(1))
        return plan_pointwise(problem.factors, forward_graph(values, problem.written))

    def triton(self, problem: Problem, gpu: Gpu, choice: Choice = RULES) -> Forward:
        kernel = self.kernel(problem)
        return Forward(lambda *factors: kernel(factors, ()), kernel.name)

    def library(self, problem: Problem, gpu: Gpu | None, selectors: Selectors = PYTORCH_ONLY) -> Forward:
        if gpu is not None:
            return self.triton(problem, gpu)
        epilogue, y = problem.epilogue, problem.result
        passes = plan_passes(epilogue, epilogue.layouts(y, problem.operands), preserved=self.operands)
        steps = [(each.run, each.target, self.picker(each.operands)) for each in passes]

        def run(*operands: Tensor) -> Sequence[Tensor]:
            z, _ = operands
            for apply, target, pick in steps:
                z = apply(z, target, *pick(operands))
            return [conform(z, y)]

        return Forward(run, "PyTorch's kernels")

    def backward(self, problem: Problem, means: Means) -> Backward:
        wanted = dict.fromkeys(problem.wanted, problem.result)
        epilogue = EpilogueBackward(problem.epilogue, wanted, reads=self.saved(problem), stored=[UP])
        if means.gpu is None:
            return lambda saved, grads: epilogue.in_pytorch(grads[RESULT], saved, extra=grads)
        return lambda saved, grads: epilogue.in_triton(grads[RESULT], saved)

    def work(self, problem: Problem) -> Work:
        moved = nbytes(*problem.layouts, problem.result)
        return Work("pointwise", 0, moved, nbytes(problem.result), 2, saves_memory=True)


GATED_ACTIVATION = GatedActivation()
