"""What a two-layer block is made of: its linear layers, its hidden values, and which of those backward needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from fusedact.activations import Activation
from fusedact.backends.vendor.problem import VendorProblem
from fusedact.errors import ArgumentValueError
from fusedact.ir import LINEAR, Activate, Add, Epilogue, Operand, Scale, Stage
from fusedact.ir.layout import Layout
from fusedact.ops.base import Op, Problem, Shape, Work, nbytes
from fusedact.ops.gating import GATE, GATED_ACTIVATION, UP
from fusedact.ops.layer import layer_operands
from fusedact.ops.matmul import LINEAR_OP, Linear

INPUT, HIDDEN = "input", "hidden"


class Projection(Linear):
    """One of a block's linear layers, which takes its operands under the block's names for them."""

    def __init__(self, input: str, weight: str, bias: str, *stages: Stage) -> None:
        self.input, self.weight, self.factors = input, weight, (input, weight)
        self.epilogue = Epilogue(Add(bias), *stages)
        self.operands = layer_operands(input, weight, bias, self.epilogue)

    def within(self, block: Problem, activation: Activation = LINEAR, wanted: Collection[str] = ()) -> Problem:
        """Its part of the block's problem, with the gradients that are `wanted` of it."""
        operands = block.operands | {HIDDEN: hidden_layout(block)}
        layouts, needs_grad = [operands.get(name) for name in self.operands], [name in wanted for name in self.operands]
        return self.problem(activation, layouts, needs_grad, block.device, block.tf32)


class Block(Op):
    """`down(activation(gate(input)) * up(input))`, where a plain block has no `up`.

    The hidden outputs are the results of `gate` and `up`. Backward rebuilds the second layer's input from them, so that
    is kept only in their place.
    """

    def __init__(self, name: str, branches: Mapping[str, tuple[str, str]], down: tuple[str, str]) -> None:
        """Each layer is given as the names of its weight and its bias."""
        self.name = name
        self.branches = {branch: Projection(INPUT, *names, Activate()) for branch, names in branches.items()}
        self.down = Projection(HIDDEN, *down, Scale("output_scale"), Add("residual", promotes=True))
        self.epilogue = self.down.epilogue
        layers = [*self.branches.values(), self.down]
        self.factors = (INPUT, *[layer.weight for layer in layers])
        self.operands = (INPUT, *[name for layer in layers for name in layer.operands if name != layer.input])

    @property
    def gated(self) -> bool:
        return UP in self.branches

    def middle(self, activation: Activation, *, owns_gradient: bool = False) -> Epilogue:
        """From the first layers' results to the second layer's input."""
        middle = Epilogue(Activate(owns_gradient=owns_gradient), Scale(UP), source=GATE, result=HIDDEN)
        return middle.select(activation, self.branches)

    def trained_branches(self, wanted: Collection[str]) -> list[str]:
        """Those whose results need a gradient."""
        return [branch for branch, layer in self.branches.items() if any(name in wanted for name in layer.operands)]

    def last(self, problem: Problem) -> Problem:
        """The second layer's problem."""
        wanted = [*problem.wanted, HIDDEN] if self.trained_branches(problem.wanted) else problem.wanted
        return self.down.within(problem, wanted=wanted)

    def first_outputs(self, problem: Problem) -> dict[str, Layout]:
        """The second layer's input, and then the branches' results that backward needs."""
        kept = [branch for branch in self.branches if branch in problem.written]
        return dict.fromkeys([HIDDEN, *kept], hidden_layout(problem))

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        def result(layer: Projection, input: Shape, source: str) -> Shape:
            weight = shapes[layer.weight]
            if len(input) == 0 or len(weight) != 2 or weight[1] != input[-1]:
                raise ArgumentValueError(
                    f"{self.name}: {layer.weight} {weight} must be (out_features, in_features) "
                    f"for {source} of shape {input}"
                )
            output = (*input[:-1], weight[0])
            for name in layer.epilogue.operands:
                self.check_broadcast(name, shapes.get(name), output)
            return output

        hidden = result(self.branches[GATE], shapes[INPUT], "an input")
        if self.gated and result(self.branches[UP], shapes[INPUT], "an input") != hidden:
            gate, up = shapes["gate_weight"], shapes["up_weight"]
            raise ArgumentValueError(f"{self.name}: up_weight {up} must have the shape of gate_weight, {gate}")
        result(self.down, hidden, "a hidden layer")

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str]
    ) -> dict[str, Layout]:
        hidden = _dense_result(operands[INPUT], operands[self.branches[GATE].weight])
        last = self.down.outputs(LINEAR, {**operands, HIDDEN: hidden}, wanted)
        return last | dict.fromkeys(self._kept(activation, wanted), hidden)

    def _kept(self, activation: Activation, wanted: Collection[str]) -> list[str]:
        """The hidden-size tensors that backward needs."""
        branches, rebuilds = self.trained_branches(wanted), self.down.weight in wanted
        if not branches:
            return [HIDDEN] if rebuilds else []
        if self.gated:
            return [GATE, UP] if GATE in branches or rebuilds else [GATE]
        if activation.saves == "input" or activation.definition.gradient is None:
            return [GATE]
        return [HIDDEN] if activation.saves == "output" or rebuilds else []

    def saved(self, problem: Problem) -> list[str]:
        wanted, weights = problem.wanted, [layer.weight for layer in self.branches.values()]
        saved = [INPUT] if any(weight in wanted for weight in weights) else []
        saved += weights if INPUT in wanted else []
        saved += [name for name in self.down.saved(self.last(problem)) if name != HIDDEN]
        return saved + self._kept(problem.activation, wanted)

    def reference(self, activation: Activation, *operands: Operand) -> Tensor:
        named = self.named(operands)
        hidden = self.branches[GATE].compute(activation, named)
        if self.gated:
            hidden = hidden * self.branches[UP].compute(LINEAR, named)
        return self.down.compute(LINEAR, {**named, HIDDEN: hidden})

    def layer_by_layer(
        self, activation: Activation, operands: Sequence[Operand], call: Callable[..., Tensor]
    ) -> Tensor:
        """The result from smaller ops, each of which `call(op, activation, operands)` runs."""
        named = self.named(operands)

        def linear(layer: Projection, input: Tensor, activation: Activation = LINEAR, **stages: Operand) -> Tensor:
            given = LINEAR_OP.arrange(input=input, weight=named[layer.weight], bias=named.get(layer.bias), **stages)
            return call(LINEAR_OP, activation, given)

        if self.gated:
            hidden = call(GATED_ACTIVATION, activation, [linear(each, named[INPUT]) for each in self.branches.values()])
        else:
            hidden = linear(self.branches[GATE], named[INPUT], activation)
        return linear(self.down, hidden, output_scale=named.get("output_scale"), output_residual=named.get("residual"))

    def work(self, problem: Problem) -> Work:
        hidden, gated = hidden_layout(problem), self.gated
        input, *_, down_weight = problem.factors
        depth = input.shape[-1] * len(self.branches) + down_weight.shape[0]
        return Work(
            "matmul",
            flops=2 * depth * hidden.numel,
            bytes=nbytes(*problem.layouts, *problem.outputs, hidden, hidden),
            tail_bytes=nbytes(hidden),
            tail_ops=1 + 2 * gated,
            products=2 + gated,
            output_ops=sum(stage.name != self.down.bias for stage in problem.epilogue.stages),
            saves_memory=gated or problem.activation.saves == "input",
        )

    def vendor_problem(self, problem: Problem) -> VendorProblem | None:
        return self.down.vendor_problem(self.last(problem))

    def backward_flops(self, problem: Problem) -> float:
        wanted, operands = problem.wanted, problem.operands
        matmuls = {layer.weight: (layer.weight in wanted) + (INPUT in wanted) for layer in self.branches.values()}
        matmuls[self.down.weight] = (self.down.weight in wanted) + bool(self.trained_branches(wanted))
        rows = math.prod(operands[INPUT].shape[:-1])
        return sum(2 * rows * operands[weight].numel * count for weight, count in matmuls.items())


def hidden_layout(block: Problem) -> Layout:
    input, first_weight, *_ = block.factors
    return _dense_result(input, first_weight)


def _dense_result(input: Layout, weight: Layout) -> Layout:
    return Layout.dense((*input.shape[:-1], weight.shape[0]), input.dtype)
