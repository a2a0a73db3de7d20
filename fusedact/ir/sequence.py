"""An epilogue: its stages in order, the values between them, and which of those backward needs."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.ir.graph import EpilogueGraph, Load, Product, Store, Value
from fusedact.ir.layout import Layout
from fusedact.ir.stage import Stage, T

PRODUCT, RESULT = "product", "result"


class Link(NamedTuple):
    """A stage, with the names of the values on either side of it."""

    input: str
    stage: Stage
    output: str


class Epilogue:
    """An op declares every stage that it can have, and `select` leaves those of one call.

    Operands and values share one set of names. The first value is `source`, the last is `result`, and one in between is
    named for the stage that reads it, as in "before activation". Dynamo traces `select`.
    """

    def __init__(self, *stages: Stage, source: str = PRODUCT, result: str = RESULT) -> None:
        self.stages, self.source, self.result = stages, source, result

    @property
    def operands(self) -> list[str]:
        return [name for stage in self.stages for name in stage.operands]

    @property
    def links(self) -> list[Link]:
        between = [f"before {stage.name}" for stage in self.stages[1:]]
        return list(map(Link, [self.source, *between], self.stages, [*between, self.result]))

    def promotes(self, operand: str) -> bool:
        return operand in [stage.name for stage in self.stages if stage.promotes]

    def select(self, activation: Activation, operands: Container[str]) -> Epilogue:
        selected = [stage.select(activation, operands) for stage in self.stages]
        return Epilogue(*[stage for stage in selected if stage is not None], source=self.source, result=self.result)

    def after(self, count: int) -> Epilogue:
        """What remains when something else has run the first `count` stages. The values keep their names."""
        source = [self.source, *(link.output for link in self.links)][count]
        return Epilogue(*self.stages[count:], source=source, result=self.result)

    def layouts(self, source: Layout, operands: Mapping[str, Layout]) -> dict[str, Layout]:
        """The operands' layouts and those of the values, which differ only in dtype."""
        layouts, z = {**operands, self.source: source}, source
        for _, stage, output in self.links:
            z = layouts[output] = stage.result_layout(z, operands)
        return layouts | {self.result: z}

    def backward_links(self, wanted: Container[str]) -> list[tuple[Link, bool]]:
        """The stages that backward passes through, in forward's order, each with whether its input needs a gradient.

        `wanted` names the operands that need a gradient, and the source if that does.
        """
        links, earlier = [], self.source in wanted
        for link in self.links:
            if earlier or link.stage.is_wanted(wanted):
                links.append((link, earlier))
                earlier = True
        return links

    def read(self, wanted: Container[str]) -> list[str]:
        """The values and operands that backward reads for these gradients."""
        names = []
        for (input, stage, output), input_gradient in self.backward_links(wanted):
            needs = stage.needs(input_gradient, stage.is_wanted(wanted))
            if needs.input:
                names.append(input)
            if needs.output:
                names.append(output)
            if needs.operand:
                names += stage.operands
        return list(dict.fromkeys(names))

    def kept(self, wanted: Container[str]) -> list[str]:
        """Those of them that backward does not compute again."""
        read = self.read(wanted)
        recomputed = [output for input, stage, output in self.links if stage.recomputed and input in read]
        return [name for name in read if name not in recomputed]

    def trace(self, operands: Mapping[str, Layout], **known: Value) -> Values[Value]:
        """The values inside a kernel, where the source is the kernel's product unless it is among the `known`."""
        loads = {name: Load(name, layout) for name, layout in operands.items()}
        return Values(self, {**loads, self.source: Product(), **known})


def run_stages(stages: Sequence[Stage], z: Tensor, operands: Mapping[str, Tensor]) -> Tensor:
    """The stages as plain PyTorch ops, which is the reference for every route. Dynamo traces this."""
    dtype = z.dtype
    for stage in stages:
        own = [operands[name] for name in stage.operands]
        if stage.defers_rounding:
            z = stage.forward(z, *own)
        else:
            z = stage.forward(_rounded(z, dtype), *own)
            dtype = z.dtype
    return _rounded(z, dtype)


def _rounded(z: Tensor, dtype: torch.dtype) -> Tensor:
    return z if z.dtype == dtype else z.to(dtype)


class Values(Generic[T]):
    """An epilogue's operands and values, by name. A value that is not `known` is computed from the one before it."""

    def __init__(self, epilogue: Epilogue, known: Mapping[str, T]) -> None:
        self.epilogue = epilogue
        self._known: dict[str, T] = dict(known)

    def __getitem__(self, name: str) -> T:
        if name not in self._known:
            self._known[name] = self._compute(name)
        return self._known[name]

    def of(self, part: Epilogue) -> Values[T]:
        """The same values, for a part of the epilogue that `after` gave."""
        return Values(part, self._known | {part.source: self[part.source]})

    def _compute(self, name: str) -> T:
        if name == self.epilogue.result and not self.epilogue.stages:
            return self[self.epilogue.source]
        input, stage, _ = {link.output: link for link in self.epilogue.links}[name]
        return stage.forward(self[input], *[self[name] for name in stage.operands])


def forward_graph(values: Values[Value], outputs: Mapping[str, Layout]) -> EpilogueGraph:
    """A kernel's epilogue that stores these values, of which the first is the result."""
    result, *_ = outputs.values()
    return EpilogueGraph(result, [Store(values[name], layout.dtype) for name, layout in outputs.items()])
