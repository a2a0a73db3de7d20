"""An epilogue's graph in Triton's terms: the instructions that a kernel unrolls, and what they ask of it."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence

import torch

from fusedact.ir.graph import Apply, EpilogueGraph, Primitive, Value
from fusedact.ir.layout import Layout
from fusedact.language import JitFunction, jit, libdevice, tl
from fusedact.triton_kernels.common.epilogue import Instruction
from fusedact.triton_kernels.common.launch import index_type
from fusedact.triton_kernels.common.tiling import Footprint

_MOST_VALUES = 20  # more than any op computes with a built-in activation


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
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a / b


@jit
def _power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.where(a > b, a, a), tl.where(a > b, b, b)  # tiles, even where one was a number
    size = tl.where((b == 0) | (tl.abs(a) == 1), 1.0, libdevice.exp(b * libdevice.log(tl.abs(a))))
    half = 0.5 * b
    signed = tl.where(tl.floor(half) == half, size, -size)
    return tl.where(a < 0, tl.where(tl.floor(b) == b, signed, libdevice.log(a)), size)


@jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a > b, 1.0, 0.0)


@jit
def _at_least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a >= b, 1.0, 0.0)


@jit
def _equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a == b, 1.0, 0.0)


@jit
def _constant(number: tl.tensor) -> tl.tensor:
    return number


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
    Primitive.DIVIDE: _divide,
    Primitive.POWER: _power,
    Primitive.MAXIMUM: _maximum,
    Primitive.MINIMUM: _minimum,
    Primitive.GREATER: _greater,
    Primitive.AT_LEAST: _at_least,
    Primitive.EQUAL: _equal,
    Primitive.CONSTANT: _constant,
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
        return value.function not in (Primitive.DIVIDE, Primitive.POWER)
    definition = value.function.definition
    return definition.cheap or (definition.fast is not None and graph.output.dtype != torch.float32)


def is_long(graph: EpilogueGraph) -> bool:
    """Whether it computes more than one tuned activation and its derivative, as a traced activation may."""
    activated = [value for value in graph.applied if not isinstance(value.function, Primitive)]
    has_several = len(activated) > 2 and not all(_is_cheap(graph, value) for value in activated)
    return has_several or len(graph.applied) > _MOST_VALUES


def footprint(graph: EpilogueGraph, row_dims: Sequence[int], col_dims: Sequence[int]) -> Footprint:
    # Tiles that cannot be read as whole rows change layout through shared memory after they are widened.
    full = [
        layout.dtype.itemsize if layout.axes(col_dims)[0][1] == 1 and layout.vectorizes else 4
        for layout in graph.loaded
        if layout.axes(row_dims) and layout.axes(col_dims)
    ]
    stored = sum(dtype.itemsize for dtype in {store.dtype for store in graph.stores})
    is_cheap = not is_long(graph) and all(_is_cheap(graph, value) for value in graph.applied)
    return Footprint(stored, sum(full), is_cheap)


def offset_type(graph: EpilogueGraph, *inputs: Layout) -> tl.dtype:
    """The integer type for offsets into the graph's tensors and these."""
    return index_type(*(layout.span for layout in (graph.output, *graph.loaded, *inputs)))
