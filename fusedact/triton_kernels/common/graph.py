"""An epilogue as the host describes it: expressions over a kernel's products, and which of them to store or sum."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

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


class Value:
    """A tile of float32 inside a kernel. Arithmetic on it builds an expression, and computes nothing."""

    def __add__(self, other: Value) -> Value:
        return Apply(_add, (self, other))

    def __sub__(self, other: Value) -> Value:
        return Apply(_subtract, (self, other))

    def __mul__(self, other: Value) -> Value:
        return Apply(_multiply, (self, other))


@dataclass(frozen=True)
class Product(Value):
    """What the kernel has accumulated. A gated layer's kernel has two."""

    index: int = 0


@dataclass(frozen=True)
class Load(Value):
    """An operand, whose layout broadcasts to the output's."""

    name: str
    layout: Layout


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """`function(*sources, *params)`, element by element."""

    function: JitFunction
    sources: tuple[Value, ...]
    params: tuple[float, ...] = ()
    cheap: bool = True  # it takes a few instructions; a costly function gets smaller tiles
    fast: JitFunction | None = None  # a cheap form of it that is accurate enough for 16-bit results


def pinned(load: Load) -> Value:
    """A loaded tile in the register layout of a matmul's accumulator.

    Without it, the compiler evaluates an activation of that tile twice, in two layouts, and spills. The select always
    takes the load, which the compiler cannot know.
    """
    return Apply(_select, (Product(), load), params=(0.0,))


class Store(NamedTuple):
    value: Value
    dtype: torch.dtype


class Sum(NamedTuple):
    value: Value
    target: Layout  # the shape and dtype that it is summed to


class EpilogueGraph:
    """A kernel that ends in this graph takes a tensor for each of `loads`, and gives back its stores, then its sums.

    `output` has the shape and strides of every store. A kernel that goes on to use a value in its registers asks for it
    as `returns`.
    """

    def __init__(
        self,
        output: Layout,
        stores: Sequence[Store],
        sums: Sequence[Sum] = (),
        *,
        returns: Sequence[Value] = (),
    ) -> None:
        self.output, self.stores, self.sums = output, stores, sums
        self.returns = [*(each.value for each in sums), *returns]
        # The first store is the main result. The others are computed before it, which frees their registers sooner.
        used = _in_order([*(store.value for store in reversed(stores)), *self.returns])
        self.loads = [value for value in used if isinstance(value, Load)]
        self._applied = [value for value in used if isinstance(value, Apply)]
        products = 1 + max((value.index for value in used if isinstance(value, Product)), default=0)
        self._numbered = [*map(Product, range(products)), *self.loads, *self._applied]

    @staticmethod
    def plain(output: Layout) -> EpilogueGraph:
        """Stores the product as it is."""
        return EpilogueGraph(output, [Store(Product(), output.dtype)])

    @property
    def operands(self) -> list[str]:
        """The names of the loads."""
        return [load.name for load in self.loads]

    def numbers(self, values: Iterable[Value]) -> tuple[tl.constexpr, ...]:
        """How the kernel refers to these values."""
        return tuple(tl.constexpr(self._numbered.index(value)) for value in values)

    def instructions(self) -> tuple[Instruction, ...]:
        return tuple(
            Instruction(
                value.fast if self._is_fast(value) else value.function, self.numbers(value.sources), value.params
            )
            for value in self._applied
        )

    def _is_fast(self, value: Apply) -> bool:
        return value.fast is not None and self.output.dtype != torch.float32

    @property
    def loaded(self) -> list[Layout]:
        """The loads' layouts, each with the output's shape."""
        return [load.layout.expand(self.output.shape) for load in self.loads]

    @property
    def broadcast(self) -> list[Layout]:
        """The layouts of the output, the loads and the sums, each with the output's shape."""
        sums = [each.target.like() for each in self.sums]
        return [*(layout.expand(self.output.shape) for layout in (self.output, *sums)), *self.loaded]

    def footprint(self, row_dims: Sequence[int], col_dims: Sequence[int]) -> Footprint:
        # Tiles that cannot be read as whole rows change layout through shared memory after they are widened.
        full = [
            layout.dtype.itemsize if layout.axes(col_dims)[0][1] == 1 and layout.vectorizes else 4
            for layout in self.loaded
            if layout.axes(row_dims) and layout.axes(col_dims)
        ]
        stored = sum(dtype.itemsize for dtype in {store.dtype for store in self.stores})
        return Footprint(stored, sum(full), all(value.cheap or self._is_fast(value) for value in self._applied))

    def index_type(self, *inputs: Layout) -> tl.dtype:
        return index_type(*(layout.span for layout in (self.output, *self.loaded, *inputs)))


def _in_order(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they are computed from, each once and after its sources."""
    ordered: list[Value] = []
    for root in roots:
        sources = _in_order(root.sources) if isinstance(root, Apply) else []
        ordered += [value for value in (*sources, root) if value not in ordered]
    return ordered
