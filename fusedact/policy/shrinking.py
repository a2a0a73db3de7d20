"""Problems like a given one but smaller, among which a check looks for one that runs the same compiled kernel.

A kernel is specialised on its tile, on which strides are 1, and on which sizes and strides are multiples of 16. So each
size keeps its divisors up to 16, and each tensor its order in memory, its gaps and its broadcasts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from fusedact.errors import ArgumentError
from fusedact.ir.layout import Layout
from fusedact.ops.base import Op, Problem, Shape

Shapes = dict[str, Shape]

FEWEST_ROWS = 200  # more than the tallest tile of a product, and several of most others
FEATURE_UNIT = 256  # the widest tile. A size that changes by multiples of it ends in the same partial tile


def ladder(problem: Problem) -> Iterator[Problem]:
    """From the smallest with several tiles, by about doubling, to the problem itself."""
    op, shapes = problem.op, {name: layout.shape for name, layout in problem.operands.items()}
    rungs = [shapes]
    for shrink in (_fewer_rows, _fewer_features):
        while smaller := next((each for each in shrink(op, rungs[-1]) if _fits(op, each)), None):
            rungs.append(smaller)
    if taller := next((each for each in _more_rows(op, rungs[-1]) if _fits(op, each)), None):
        rungs.append(taller)
    for rung in reversed(rungs):
        layouts = {name: resized(layout, rung[name]) for name, layout in problem.operands.items()}
        yield op.problem(problem.activation, op.arrange(**layouts), problem.needs_grad, problem.device, problem.tf32)


def resized(layout: Layout, shape: Sequence[int]) -> Layout:
    """Each stride is the same multiple of what lies inside it as before, with the same remainder."""
    strides, inside, new_inside = list(layout.strides), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (layout.strides[dim], layout.shape[dim])):
        times, gap = divmod(layout.strides[dim], inside)
        strides[dim] = times * new_inside + gap
        if layout.shape[dim] > 1 and layout.strides[dim]:
            inside, new_inside = layout.shape[dim] * layout.strides[dim], shape[dim] * strides[dim]
    return layout._replace(shape=tuple(shape), strides=tuple(strides))


def _fits(op: Op, shapes: Shapes) -> bool:
    try:
        op.check_shapes(shapes)
    except ArgumentError:
        return False
    return True


def _rows(op: Op, shapes: Shapes) -> dict[int, int]:
    """The input's sizes other than its channels, from the largest on, by their dimensions as counted from the end."""
    input = shapes[op.operands[0]]
    dims = [dim for dim in range(-len(input), 0) if dim != -1 - op.spatial_dims and input[dim] > 1]
    return {dim: input[dim] for dim in sorted(dims, key=lambda dim: -input[dim])}


def _fewer_rows(op: Op, shapes: Shapes) -> Iterator[Shapes]:
    rows = _rows(op, shapes)
    for dim, size in rows.items():
        half = _scaled(size, 1 / 2, 32 if dim >= -op.spatial_dims else 16)  # a stride of 2 halves it again
        if 1 < half < size and math.prod(rows.values()) // size * half >= FEWEST_ROWS:
            yield _with_rows(op, shapes, dim, half)


def _more_rows(op: Op, shapes: Shapes) -> Iterator[Shapes]:
    """A call with one tile may be the first of a kernel that later calls run with many."""
    rows = _rows(op, shapes)
    if (total := math.prod(rows.values())) < FEWEST_ROWS:
        for dim, size in rows.items():
            yield _with_rows(op, shapes, dim, _scaled(size, 2 * FEWEST_ROWS / total))


def _scaled(size: int, factor: float, divisor: int = 16) -> int:
    """An odd multiple of what the size has in common with `divisor`, so that the last tile is not full."""
    unit = math.gcd(size, divisor)
    return unit * (max(0, int(size // unit * factor) - 1) | 1)


def _with_rows(op: Op, shapes: Shapes, dim: int, size: int) -> Shapes:
    input, *weights = op.factors
    changed = dict(shapes)
    for name, shape in shapes.items():
        own = dim + 1 if name in op.integers else dim  # labels have no channels
        has_rows = name not in weights and (len(shape) > 1 or name in op.integers)
        if has_rows and -own <= len(shape) and shape[own] == shapes[input][dim]:
            changed[name] = _replaced(shape, [len(shape) + own], lambda _: size)
    return changed


def _fewer_features(op: Op, shapes: Shapes) -> Iterator[Shapes]:
    """A convolution's kernels are specialised on its channels, and its weights are small."""
    _, *weights = op.factors
    smaller = dict(shapes)
    for name, shape in shapes.items():
        if name not in op.integers:
            smaller[name] = _replaced(shape, range(len(shape))[-2 if name in weights else -1 :], _half_the_features)
    if smaller != shapes and not op.spatial_dims:
        yield smaller


def _half_the_features(size: int) -> int:
    units, rest = divmod(size, FEATURE_UNIT)
    return size if units < 2 else units // 2 * FEATURE_UNIT + rest


def _replaced(shape: Shape, dims: Sequence[int], change: Callable[[int], int]) -> Shape:
    return tuple(change(size) if dim in dims else size for dim, size in enumerate(shape))
