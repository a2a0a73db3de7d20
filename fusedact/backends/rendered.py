"""An epilogue as one compiled pass, for any back end that can render its graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fusedact.backends.candidate import Finish
from fusedact.ir import Epilogue
from fusedact.ir.backward import EpilogueBackward
from fusedact.ir.graph import Renderer
from fusedact.ir.layout import conform
from fusedact.ir.sequence import forward_graph
from fusedact.ops.base import Argument, Backward, Problem, picker


class OnePass(NamedTuple):
    name: str
    description: str
    render: Renderer

    def forward(self, problem: Problem, rest: Epilogue) -> Finish:
        op, source = problem.op, rest.source
        is_operand, layout = source in problem.operands, problem.values[source]
        stored = {name: each for name, each in problem.written.items() if name != source}
        graph = forward_graph(rest.trace(op.all_aligned(problem.operands)), stored)
        one_pass, loaded = self.render([layout], graph), op.picker(graph.operands)
        # The pass overwrites the product, unless backward needs that or the outputs are of a wider dtype.
        reusable = [position for position, each in enumerate(stored.values()) if each.dtype == layout.dtype]
        overwrite = reusable[-1] if reusable and not is_operand and source not in problem.written else None
        in_order = picker([*stored, source], problem.output_names)

        def finish(z: Tensor, arguments: Sequence[Argument]) -> Sequence[Tensor]:
            z = z if is_operand else conform(z, layout)
            return in_order((*one_pass((z,), loaded(arguments), overwrite), z))

        return finish

    def backward(self, epilogue: EpilogueBackward) -> Backward:
        return epilogue.rendered(self.render)
