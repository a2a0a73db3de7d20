"""A layer's epilogue as PyTorch's ops, one pass each."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusedact.backends.candidate import IN_PLACE, Finish
from fusedact.ir.backward import EpilogueBackward
from fusedact.ir.in_place import plan_passes
from fusedact.ir.layout import conform
from fusedact.ir.sequence import Epilogue
from fusedact.ops.base import Argument, Backward, Problem


class InPlace:
    name, description = IN_PLACE, "finished in place"

    def forward(self, problem: Problem, rest: Epilogue) -> Finish:
        source, written = rest.source, problem.written
        if not rest.stages:  # the source is an operand, which the result must not share
            return lambda z, _: [problem.result.empty(problem.device).copy_(z)]
        passes = plan_passes(rest, problem.values, preserved={*written, *problem.operands})
        steps = [
            (run, problem.op.aligned_picker(problem, names), target, output) for run, target, names, output in passes
        ]

        def finish(z: Tensor, arguments: Sequence[Argument]) -> Sequence[Tensor]:
            values = {source: z}
            for run, pick, target, name in steps:
                z = values[name] = run(z, target, *pick(arguments))
            return [conform(values[name], layout) for name, layout in written.items()]

        return finish

    def backward(self, epilogue: EpilogueBackward) -> Backward:
        return epilogue.in_pytorch
