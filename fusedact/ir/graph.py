"""An epilogue as every back end receives it: expressions over products, and which of them to store or sum."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusedact.activations import Definition
from fusedact.ir.layout import Layout

Tensors = tuple[Tensor, ...]


class Primitive(Enum):
    """The functions that every back end can apply, besides the activations."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    MAXIMUM = auto()  # it keeps NaN, as MINIMUM does
    MINIMUM = auto()
    GREATER = auto()  # 1 or 0, as are the next two
    AT_LEAST = auto()
    EQUAL = auto()
    CONSTANT = auto()  # its one parameter
    SELECT = auto()  # (a, b, condition): a where the condition is positive, and b elsewhere
    RSTD = auto()  # (variance, eps): 1 / sqrt(variance + eps)
    SLOPE_GRADIENT = auto()  # (dy, z): that of PReLU's slope


class Activated(NamedTuple):
    """An activation as a function: of (z), or with `backward`, of (dy, saved)."""

    definition: Definition
    backward: bool = False


class Value:
    """A tile of float32 inside a kernel. Arithmetic on it builds an expression, and computes nothing."""

    def __add__(self, other: Value) -> Value:
        return Apply(Primitive.ADD, (self, other))

    def __sub__(self, other: Value) -> Value:
        return Apply(Primitive.SUBTRACT, (self, other))

    def __mul__(self, other: Value) -> Value:
        return Apply(Primitive.MULTIPLY, (self, other))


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

    function: Primitive | Activated
    sources: tuple[Value, ...]
    params: tuple[float, ...] = ()


def pinned(load: Load) -> Value:
    """A loaded tile in the register layout of a matmul's accumulator.

    Without it, the compiler evaluates an activation of that tile twice, in two layouts, and spills. The select always
    takes the load, which the compiler cannot know.
    """
    return Apply(Primitive.SELECT, (Product(), load), params=(0.0,))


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
        self.applied = [value for value in used if isinstance(value, Apply)]
        products = 1 + max((value.index for value in used if isinstance(value, Product)), default=0)
        self.values = [*map(Product, range(products)), *self.loads, *self.applied]

    @staticmethod
    def plain(output: Layout) -> EpilogueGraph:
        """Stores the product as it is."""
        return EpilogueGraph(output, [Store(Product(), output.dtype)])

    @property
    def operands(self) -> list[str]:
        """The names of the loads."""
        return [load.name for load in self.loads]

    @property
    def loaded(self) -> list[Layout]:
        """The loads' layouts, each with the output's shape."""
        return [load.layout.expand(self.output.shape) for load in self.loads]

    @property
    def broadcast(self) -> list[Layout]:
        """The layouts of the output, the loads and the sums, each with the output's shape."""
        sums = [each.target.like() for each in self.sums]
        return [*(layout.expand(self.output.shape) for layout in (self.output, *sums)), *self.loaded]


class Pass(Protocol):
    """A kernel that runs a graph on tensors in memory. Its `inputs` are the products, and its `operands` the loads.

    It gives back the stores and then the sums. `overwrite` picks the store that takes the first input's memory.
    """

    def __call__(self, inputs: Tensors, operands: Tensors, overwrite: int | None = None, /) -> list[Tensor]: ...


Renderer = Callable[[Sequence[Layout], EpilogueGraph], Pass]  # how a back end makes one, from the inputs' layouts


def _in_order(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they are computed from, each once and after its sources."""
    ordered: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in ordered:
            for source in value.sources if isinstance(value, Apply) else ():
                visit(source)
            ordered[value] = None

    for root in roots:
        visit(root)
    return list(ordered)
