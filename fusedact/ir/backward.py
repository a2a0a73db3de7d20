"""An epilogue's gradients. One walk through the stages in reverse gives PyTorch ops, or a single kernel's epilogue."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Generic

from torch import Tensor

from fusedact.ir.graph import EpilogueGraph, Load, Product, Renderer, Store, Sum, Tensors, Value
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import Epilogue, Link, Values
from fusedact.ir.stage import T

Named = dict[str, Tensor]

MAX_LAYOUTS = 16  # for one plan's backward. The layout of dy is the caller's choice, and hooks can change the others


class _Saved(Generic[T]):
    def __init__(self, values: Values[T] | Mapping[str, T], link: Link) -> None:
        self._values: Values[T] | Mapping[str, T] = values
        self._link = link

    @property
    def input(self) -> T:
        return self._values[self._link.input]

    @property
    def output(self) -> T:
        return self._values[self._link.output]

    @property
    def operands(self) -> list[T]:
        return [self._values[name] for name in self._link.stage.operands]

    @property
    def operand(self) -> T:
        (operand,) = self.operands
        return operand


class Walk:
    """The way back through an epilogue to the `wanted` operands and source, worked out once."""

    def __init__(self, epilogue: Epilogue, wanted: Container[str]) -> None:
        self._source = epilogue.source if epilogue.source in wanted else None
        self._steps = [
            (link, [name for name in link.stage.operands if name in wanted], input_gradient)
            for link, input_gradient in reversed(epilogue.backward_links(wanted))
        ]

    def __call__(self, values: Values[T] | Mapping[str, T], dy: T, extra: Mapping[str, T]) -> Iterator[tuple[str, T]]:
        """The gradients by name, each in the shape of `dy`.

        When backward is itself differentiated, the values that it read get gradients of their own, which are `extra`.
        """

        def total(name: str, gradient: T) -> T:
            return gradient + extra[name] if name in extra else gradient

        for link, operands, input_gradient in self._steps:
            gradients = link.stage.gradients(dy, _Saved(values, link), operands)
            for name in operands:
                yield name, total(name, next(gradients))
            if input_gradient:
                dy = total(link.input, next(gradients))
            del gradients  # it holds the earlier `dy`
        if self._source is not None:
            yield self._source, dy


def walk_back(values: Values[T], dy: T, wanted: Container[str], extra: Mapping[str, T]) -> Iterator[tuple[str, T]]:
    return Walk(values.epilogue, wanted)(values, dy, extra)


def summed(gradients: Iterable[tuple[str, Tensor]], wanted: Mapping[str, Layout]) -> Named:
    """Each wanted one in its layout's shape and dtype. PyTorch's sums accumulate in float32 at least."""
    results = {}
    for name, gradient in gradients:
        if (target := wanted.get(name)) is not None:
            if target.dtype.itemsize > gradient.dtype.itemsize:
                gradient = gradient.to(target.dtype)
            results[name] = gradient.sum_to_size(target.shape).to(target.dtype)
        del gradient  # so that it is freed before the next one is computed
    return results


class GradientGraph:
    """The kernel's form of `summed`. Nothing is written twice: gradients that are the same share one tensor.

    A gradient of the output's shape is stored, and any other is a sum. `given` is a value that is in memory already.
    """

    def __init__(
        self,
        gradients: Mapping[str, Value],
        wanted: Mapping[str, Layout],
        output: Layout,
        *,
        given: Store | None = None,
    ) -> None:
        results: dict[str, Store | Sum] = {}
        for name, target in wanted.items():
            value = gradients[name]
            results[name] = Store(value, target.dtype) if target.shape == output.shape else Sum(value, target)
        distinct = [result for result in dict.fromkeys(results.values()) if result != given]
        stores, sums = [x for x in distinct if isinstance(x, Store)], [x for x in distinct if isinstance(x, Sum)]
        self.graph = EpilogueGraph(output, stores, sums)
        self.operands = self.graph.operands
        self._positions = {name: [*stores, *sums, given].index(result) for name, result in results.items()}

    def pick(self, saved: Mapping[str, Tensor]) -> Tensors:
        """The kernel's operands."""
        return tuple([saved[name] for name in self.operands])

    def name(self, results: list[Tensor]) -> Named:
        """From what the kernel gave back, followed by the given tensor if there is one."""
        return {name: results[position] for name, position in self._positions.items()}

    def in_one_pass(
        self, render: Renderer, dy: Layout, *, owns_dy: bool = False
    ) -> Callable[[Tensor, Mapping[str, Tensor]], Named]:
        """From the given tensor `dy` and the saved ones to the gradients. It launches nothing if they all are `dy`."""
        stores, sums = self.graph.stores, self.graph.sums
        if not stores and not sums:
            return lambda dy, _: self.name([dy])
        kernel, returns_dy = render([dy], self.graph), len(stores) + len(sums) in self._positions.values()
        overwrite = 0 if owns_dy and not returns_dy and stores and self.graph.output.to(stores[0].dtype) == dy else None
        return lambda dy, saved: self.name([*kernel((dy,), self.pick(saved), overwrite), dy])


class EpilogueBackward:
    """From the gradient of an epilogue's result and the tensors named in `reads`, to the `wanted` gradients.

    Each of its forms is a function of the saved tensors and the outputs' gradients, out of which it takes the result's.
    """

    owns_dy = False  # nothing else reads the result's gradient, so a kernel may overwrite it

    def __init__(self, epilogue: Epilogue, wanted: Mapping[str, Layout], reads: Iterable[str] | None = None) -> None:
        self.epilogue, self.wanted = epilogue, wanted
        self.reads = epilogue.kept(wanted) if reads is None else list(reads)
        self._walk = Walk(epilogue, wanted)
        self._recomputes = not set(epilogue.read(wanted)).issubset(self.reads)

    def walk(self, dy: T, saved: Mapping[str, T], extra: Mapping[str, T]) -> Iterator[tuple[str, T]]:
        return self._walk(Values(self.epilogue, saved) if self._recomputes else saved, dy, extra)

    def in_pytorch(self, saved: Named, grads: Named) -> Named:
        return summed(self.walk(grads.pop(self.epilogue.result), saved, grads), self.wanted)

    def rendered(self, render: Renderer) -> Callable[[Named, Named], Named]:
        """In one pass, or none where every gradient is the result's own."""
        planned = lru_cache(MAX_LAYOUTS)(partial(self._plan, render))

        def run(saved: Named, grads: Named) -> Named:
            dy = grads.pop(self.epilogue.result)
            return planned(Layout.of(dy), *[Layout.of(saved[name]) for name in self.reads])(dy, saved)

        return run

    def _plan(self, render: Renderer, dy: Layout, *layouts: Layout) -> Callable[[Tensor, Mapping[str, Tensor]], Named]:
        loads: dict[str, Value] = {name: Load(name, layout) for name, layout in zip(self.reads, layouts)}
        gradients = dict(self.walk(Product(), loads, {}))
        given, source = Store(Product(), dy.dtype), self.wanted.get(self.epilogue.source)
        # The source's gradient goes on to a matmul or a convolution, so it sets the order in memory if it is written.
        written = source is not None and Store(gradients[self.epilogue.source], source.dtype) != given
        output = source if source is not None and written else dy.like()
        graph = GradientGraph(gradients, self.wanted, output.to(dy.dtype), given=given)
        return graph.in_one_pass(render, dy, owns_dy=self.owns_dy)
