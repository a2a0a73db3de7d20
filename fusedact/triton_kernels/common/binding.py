"""Binds an epilogue to one kernel: the `Program` that describes it, and the tensors to allocate for each launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from fusedact.ir.graph import EpilogueGraph
from fusedact.triton_kernels.common.epilogue import Program
from fusedact.triton_kernels.common.render import instructions, numbers
from fusedact.triton_kernels.common.sums import is_stack, plan_sum
from fusedact.triton_kernels.common.tile import view_of
from fusedact.triton_kernels.common.tiling import Tiling

Tensors = tuple[Tensor, ...]


class Kernel(Protocol):
    """A planned kernel: from its inputs and its epilogue's operands to the epilogue's stores, and then its sums."""

    @property
    def name(self) -> str: ...

    @property
    def tilings(self) -> tuple[Tiling, ...]: ...

    def __call__(self, inputs: Tensors, operands: Tensors, /) -> list[Tensor]: ...


class Prepared(NamedTuple):
    """A kernel whose inputs first pass through `prepare`."""

    kernel: Kernel
    prepare: Callable[..., Tensors]

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def tilings(self) -> tuple[Tiling, ...]:
        return self.kernel.tilings

    def __call__(self, inputs: Tensors, operands: Tensors) -> list[Tensor]:
        return self.kernel(self.prepare(*inputs), operands)


class Binding:
    """An epilogue bound to the rows and columns of one kernel's output, and then to that kernel's launch.

    A kernel that can write partial sums gives `blocks`, the counts of its tiles along the rows and along the columns.
    Any other kernel refuses an epilogue with sums. One that steps through `sample_dims` by itself names them too.
    """

    name: str
    launch: Callable[..., None]

    def __init__(
        self,
        epilogue: EpilogueGraph,
        row_dims: Sequence[int],
        col_dims: Sequence[int],
        blocks: tuple[int, int] | None = None,
        sample_dims: Sequence[int] = (),
    ) -> None:
        if epilogue.sums and blocks is None:
            raise NotImplementedError("This kernel cannot write the sums of an epilogue")
        output, dims = epilogue.output, (row_dims, col_dims)
        self.outputs = [output.to(store.dtype) for store in epilogue.stores]
        self.sums = [plan_sum(each.target, output, dims, blocks, sample_dims) for each in epilogue.sums if blocks]
        self._by_value = {position for position, load in enumerate(epilogue.loads) if load.layout.on_host}
        self.program = Program(
            instructions=instructions(epilogue),
            stored=numbers(epilogue, [store.value for store in epilogue.stores]),
            returned=numbers(epilogue, epilogue.returns),
            output=view_of(output, row_dims, col_dims),
            operands=tuple(view_of(layout, row_dims, col_dims) for layout in epilogue.loaded),
            sums=tuple(plan.reduction for plan in self.sums),
        )

    def bind(self, name: str, launch: Callable[..., None], *tilings: Tiling) -> Binding:
        """`launch` takes the device and the tuples of inputs, outputs, operands and sums."""
        self.name, self.launch, self.tilings = ", ".join([name, *map(str, tilings)]), launch, tilings
        return self

    def leave_stacked(self, count: int) -> int:
        """Give back the last sums, which have one target, as stacks for the caller to add up. Returns their height."""
        last = self.sums[-1]
        stacked = is_stack(last.partials, last.target)
        finish = (lambda partials: partials) if stacked else (lambda partials: last.finish(partials).contiguous())
        self.sums[-count:] = [last._replace(finish=finish)] * count
        return last.partials.numel // last.target.numel if stacked else 1

    def __call__(self, inputs: Tensors, operands: Tensors, overwrite: int | None = None) -> list[Tensor]:
        """`overwrite` picks the output that takes the first input's place in memory."""
        device = inputs[0].device
        arguments: Sequence[Tensor | float] = operands
        if self._by_value:
            arguments = tuple([t.item() if i in self._by_value else t for i, t in enumerate(operands)])
        outputs = []
        for index, layout in enumerate(self.outputs):
            outputs.append(inputs[0] if index == overwrite else layout.empty(device))
        if not self.sums:
            self.launch(device, inputs, tuple(outputs), arguments, ())
            return outputs
        partials = tuple([plan.partials.empty(device) for plan in self.sums])
        self.launch(device, inputs, tuple(outputs), arguments, partials)
        return outputs + [plan.finish(partial) for plan, partial in zip(self.sums, partials)]
