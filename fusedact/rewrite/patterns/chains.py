"""What the matcher finds: a chain of nodes, and the conditions under which one call can replace it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch.fx import Node
from torch.fx.node import Argument

from fusedact.activations import Activation
from fusedact.rewrite.capture.operations import mutates
from fusedact.rewrite.patterns.layers import LayerNode, path_of
from fusedact.rewrite.patterns.misses import Miss, MissKind
from fusedact.rewrite.patterns.nodes import between, is_pure, reads, reads_no_values, updates_state, users
from fusedact.rewrite.patterns.parts import Part
from fusedact.rewrite.patterns.rules import ActivationPart


@dataclass(frozen=True)
class Chain:
    """Nodes that one call of the op `op` can replace: a head, which is a layer, a block or a norm, and its parts."""

    op: str
    head: tuple[Node, ...]  # in the graph's order
    operands: Mapping[str, Argument]  # the head's, by name
    parts: tuple[Part, ...] = ()
    layers: tuple[LayerNode, ...] = ()
    middle: ActivationPart | None = None  # the activation inside a block or a gated_activation
    edits: tuple[Node, ...] = ()  # the later nodes that may overwrite an operand which the op borrows

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return (*self.head, *(node for part in self.parts for node in part.nodes))

    @property
    def input(self) -> Argument:
        return self.operands["input"]

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @property
    def stages(self) -> list[str]:
        return [part.stage for part in self.parts]

    def part(self, stage: str) -> Part | None:
        return next((part for part in self.parts if part.stage == stage), None)

    @property
    def activation(self) -> Activation | None:
        return next((part.activation for part in (self.middle, *self.parts) if isinstance(part, ActivationPart)), None)

    @property
    def arguments(self) -> list[tuple[str, Argument]]:
        """The head's operands and then those of each part, with their names."""
        return [*self.operands.items(), *(item for part in self.parts for item in part.arguments.items())]

    @property
    def halves(self) -> tuple[Node, ...]:
        """The gate and up projections, where the chain starts after them."""
        halves = map(self.operands.get, ("input", "up")) if self.op in ("gated_activation", "lora_down") else ()
        return tuple(half for half in halves if isinstance(half, Node))

    @property
    def context(self) -> tuple[Node, ...]:
        """The nodes outside the chain on which the match rests. It would be lost if they became opaque calls."""
        overwritten = [target for node in self.nodes if mutates(node) for target in node.args[:1]]
        found = (*self.halves, *overwritten)
        return tuple(node for node in found if isinstance(node, Node) and node not in self.nodes)

    @property
    def pattern(self) -> str:
        head = f"{self.op}[{self.middle}]" if self.middle else self.op
        shown = {part.stage: str(part) for part in self.parts if part.stage != "permute"}
        return " + ".join([head, *shown.values()])

    @property
    def paths(self) -> tuple[str, ...]:
        """The names of its layers or of its norm, under the traced module."""
        nodes = [layer.node for layer in self.layers] or self.halves or self.head[-1:]
        return tuple(dict.fromkeys(map(path_of, nodes)))

    @property
    def is_bare(self) -> bool:
        """Whether there is nothing to fuse. `F.rms_norm` alone has casts, or on a CPU, several ops."""
        return len(self.nodes) == 1 and self.op != "rms_norm"

    @property
    def is_worth_a_step(self) -> bool:
        """A bare depthwise or 1x1 convolution is, for the sake of its kernel."""
        return not self.is_bare or any(layer.own_kernel_stride for layer in self.layers)

    @property
    def is_complete(self) -> bool:
        """Whether each part is followed by a stage that it needs."""
        stages = self.stages
        return all(not part.needs or {*part.needs} & {*stages[index + 1 :]} for index, part in enumerate(self.parts))

    def prefix(self, count: int) -> Chain:
        return replace(self, parts=self.parts[:count])

    def prefixes(self) -> Iterator[Chain]:
        """The chain and each shorter one that is complete, the longest first."""
        return (chain for chain in map(self.prefix, range(len(self.parts), -1, -1)) if chain.is_complete)

    def as_far_as(self, node: Node) -> Chain:
        """The prefix whose result has the shape of this node's."""
        return self.prefix(sum(part.nodes[0] <= node for part in self.parts))

    def readers(self) -> list[tuple[Node, Node]]:
        """Each value that fusion removes, with each node that reads its rank, shape or dtype."""
        found = [(node, user) for node in self.nodes[:-1] for user in node.users if reads(user)]
        return [(node, user) for node, user in found if user not in self.nodes]

    def input_stands_in(self, node: Node, reader: Node) -> bool:
        """Whether the reader would learn the same from the chain's input as from `node`."""
        parts = self.as_far_as(node).parts
        if reader > self.output or not all(part.keeps_shape for part in parts):
            return False
        if reads(reader) == "rank":
            return self.op != "matmul"
        return len(self.head) == 1 and not self.layers and (reads(reader) == "shape" or self._keeps_dtype(node))

    def _keeps_dtype(self, node: Node) -> bool:
        """Whether autocast and casts leave the dtype of `node` as the head's operands suggest."""
        if self.op.startswith("lora"):
            return False
        return self.op != "group_norm" and self.as_far_as(node).part("activation") is None

    def _can_answer(self, node: Node, reader: Node) -> bool:
        """Whether the input or an outline (see outline.py) can stand in for `node`."""
        if any(mutates(user) and user < reader for user in node.users):
            return False  # the reader looks at a tensor that lives on under another name
        if self.input_stands_in(node, reader):
            return True
        # An outline of unusual tensors runs the nodes a first time, so those must write to nothing outside the chain.
        writes = any(mutates(each) and each.args[0] not in self.nodes for each in self.nodes if each <= node)
        known = reads(reader) != "type" or self._keeps_dtype(node)
        return bool(self.layers) and node >= self.head[-1] and known and not writes

    def obstacle(self) -> Miss | None:
        """Why the nodes cannot become one call in the place of the last, if they cannot."""
        return next(self._obstacles(), None)

    def _obstacles(self) -> Iterator[Miss]:
        inside = {*self.nodes, *self.halves}
        for node in self.nodes[:-1]:
            yield from (Miss(MissKind.READ_ELSEWHERE, user) for user in users(node) if user not in inside)
        for _, operand in self.arguments:
            if isinstance(operand, Node) and operand in self.nodes:
                yield Miss(MissKind.OPERAND_INSIDE, operand)
        crossed = [node for node in between(self.nodes[0], self.output) if node not in inside]
        yield from (Miss(MissKind.SIDE_EFFECT, node) for node in crossed if not is_pure(node))
        if updates_state(self.nodes[0]):
            yield from (Miss(MissKind.STATISTICS_READ, node) for node in crossed if not reads_no_values(node))
        yield from (
            Miss(MissKind.SHAPE_READ, user) for node, user in self.readers() if not self._can_answer(node, user)
        )
