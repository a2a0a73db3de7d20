"""An epilogue's graph in Triton's terms: the instructions that a kernel unrolls, and what they ask of it."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence

import torch

from fusedact.ir.graph import Apply, EpilogueGraph, Primitive, Value
from fusedact.ir.layout import Layout
from fusedact.language import JitFunction, jit, tl
from fusedact.triton_kernels.common.epilogue import Instruction
from fusedact.triton_kernels.common.launch import index_type
from fusedact.triton_kernels.common.tiling import Footprint


@jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@jit
def _subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@jit
def _select(a: tl.tensor, b: tl.tensor, condition: tl.tensor) -> tl.tensor:
    return tl.where(condition > 0, a, b)


@jit
def _rstd(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(variance + eps)


@jit
def _slope_gradient(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, 0.0, dy * z)


_PRIMITIVES = {
    Primitive.ADD: _add,
    Primitive.SUBTRACT: _subtract,
    Primitive.MULTIPLY: _multiply,
    Primitive.SELECT: _select,
    Primitive.RSTD: _rstd,
    Primitive.SLOPE_GRADIENT: _slope_gradient,
}


def numbers(graph: EpilogueGraph, values: Iterable[Value]) -> tuple[tl.constexpr, ...]:
    """How the kernel refers to these values."""
    return tuple(tl.constexpr(graph.values.index(value)) for value in values)


def instructions(graph: EpilogueGraph) -> tuple[Instruction, ...]:
    fast = graph.output.dtype != torch.float32
    return tuple(
        Instruction(function_of(value, fast), numbers(graph, value.sources), value.params, _owner(value))
        for value in graph.applied
    )


def _owner(value: Apply) -> tuple[tl.constexpr, ...]:
    if isinstance(value.function, Primitive) or not value.function.definition.digest:
        return ()
    return (tl.constexpr(zlib.crc32(value.function.definition.name.encode())),)


def function_of(value: Apply, fast: bool = False) -> JitFunction:
    """Its source for every device. `fast` allows the forms that are accurate enough for 16 bits."""
    if isinstance(value.function, Primitive):
        return _PRIMITIVES[value.function]
    definition = value.function.definition
    forward, backward = definition.forward, definition.backward
    if fast and definition.fast is not None:
        forward, backward = definition.fast
    return backward if value.function.backward else forward


def _is_cheap(graph: EpilogueGraph, value: Apply) -> bool:
    if isinstance(value.function, Primitive):
        return True
    definition = value.function.definition
    return definition.cheap or (definition.fast is not None and graph.output.dtype != torch.float32)


def footprint(graph: EpilogueGraph, row_dims: Sequence[int], col_dims: Sequence[int]) -> Footprint:
    # Tiles that cannot be read as whole rows change layout through shared memory after they are widened.
    full = [
        layout.dtype.itemsize if layout.axes(col_dims)[0][1] == 1 and layout.vectorizes else 4
        for layout in graph.loaded
        if layout.axes(row_dims) and layout.axes(col_dims)
    ]
    stored = sum(dtype.itemsize for dtype in {store.dtype for store in graph.stores})
    return Footprint(stored, sum(full), all(_is_cheap(graph, value) for value in graph.applied))


def offset_type(graph: EpilogueGraph, *inputs: Layout) -> tl.dtype:
    """The integer type for offsets into the graph's tensors and these."""
    return index_type(*(layout.span for layout in (graph.output, *graph.loaded, *inputs)))
