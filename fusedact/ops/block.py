"""What a two-layer block is made of: its linear layers, its hidden values, and which of those backward needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.errors import ArgumentValueError
from fusedact.ir import LINEAR, Activate, Add, Epilogue, Operand, Scale, Stage
from fusedact.ir.layout import Layout, nbytes
from fusedact.ops.base import Backward, Op, Problem, Shape, Work
from fusedact.ops.block_backward import HIDDEN, INPUT, BlockKernels, MiddleBackward, after_matmul, block_gradients
from fusedact.ops.matmul import LINEAR_OP, Matmul
from fusedact.ops.pointwise import GATE, GATED_ACTIVATION, UP


class Block(Op):
    """`down(activation(gate(input)) * up(input))`, where a plain block has no `up`.

    The hidden outputs are the results of `gate` and `up`. Backward rebuilds the second layer's input from them, so that
    is kept only in their place.
    """

    def __init__(self, name: str, branches: Mapping[str, tuple[str, str]], down: tuple[str, str]) -> None:
        """Each layer is given as the names of its weight and its bias."""
        self.name = name
        self.branches = {branch: _linear(INPUT, *names, Activate(), Scale(UP)) for branch, names in branches.items()}
        self.down = _linear(HIDDEN, *down, Scale("output_scale"), Add("residual", promotes=True))
        self.epilogue = self.down.epilogue
        layers = [*self.branches.values(), self.down]
        self.factors = (INPUT, *[layer.weight for layer in layers])
        self.operands = (INPUT, *[name for layer in layers for name in layer.operands[1:] if name != UP])

    @property
    def gated(self) -> bool:
        return UP in self.branches

    def extended(self) -> Op:
        block = super().extended()
        vars(block).update(branches=self.branches | {GATE: self.branches[GATE].extended()})
        return block

    def preactivation(self, operands: Mapping[str, Tensor]) -> tuple[Shape, torch.dtype]:
        input, weight = operands[INPUT], operands[self.branches[GATE].weight]
        return (*input.shape[:-1], weight.shape[0]), input.dtype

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
        return _within(problem, self.down, LINEAR, {HIDDEN: hidden_layout(problem)}, wanted)

    def branch(self, problem: Problem, name: str) -> Problem:
        """The problem of one of the first layers, without the middle."""
        return _within(problem, self.branches[name], LINEAR, {})

    def activated_gate(self, problem: Problem) -> Problem:
        """The gate's problem with the middle in its epilogue. Its hidden output, if it has one, is GATE."""
        hidden = hidden_layout(problem)
        gate = _within(problem, self.branches[GATE], problem.activation, {UP: hidden} if self.gated else {})
        if GATE not in problem.written:
            return gate
        before_middle = next(link.input for link in gate.epilogue.links if link.stage.name != gate.op.operands[2])
        return gate.writing(before_middle, hidden)

    def first_outputs(self, problem: Problem) -> dict[str, Layout]:
        """The second layer's input, and then the branches' results that backward needs."""
        kept = [branch for branch in self.branches if branch in problem.written]
        return dict.fromkeys([HIDDEN, *kept], hidden_layout(problem))

    def last_half_flops(self, problem: Problem) -> float:
        return self.down.work(self.last(problem)).flops

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        def result(layer: Matmul, input: Shape, source: str) -> Shape:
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
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        hidden = _dense_result(operands[INPUT], operands[self.branches[GATE].weight])
        last = self.down.outputs(LINEAR, {**operands, HIDDEN: hidden}, wanted, device)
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
        kept = self._kept(problem.activation, wanted)
        return [*saved, *kept, *(problem.activation.definition.tensors if GATE in kept else ())]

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
        activation = replace(activation, tensors=tuple([named[name] for name in activation.definition.tensors]))

        def linear(layer: Matmul, input: Tensor, activation: Activation = LINEAR, **stages: Operand) -> Tensor:
            given = LINEAR_OP.arrange(input=input, weight=named[layer.weight], bias=named.get(layer.bias), **stages)
            return call(LINEAR_OP, activation, given)

        if self.gated:
            branches = {branch: linear(layer, named[INPUT]) for branch, layer in self.branches.items()}
            hidden = call(GATED_ACTIVATION, activation, GATED_ACTIVATION.arrange(**branches))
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
            tail_ops=Activate(activation=problem.activation).passes + 2 * gated,
            products=2 + gated,
            output_ops=sum(stage.name != self.down.bias for stage in problem.epilogue.stages),
            saves_memory=gated or problem.activation.saves == "input",
        )

    def middle_backward(self, problem: Problem, *, owns_dy: bool) -> MiddleBackward:
        """In what it gives, GATE and UP stand for those values' gradients, and HIDDEN for the rebuilt value."""
        layers, wanted = self.branches, problem.wanted
        multiplied = [branch for branch in layers if INPUT in wanted or layers[branch].weight in wanted]
        rebuilt = [HIDDEN] if self.down.weight in wanted and HIDDEN not in problem.written else []
        whole = [name for name in (GATE, HIDDEN, UP) if name in (*multiplied, *rebuilt)]
        biases = {layer.bias: wanted[layer.bias] for layer in layers.values() if layer.bias in wanted}
        tensors = problem.activation.definition.tensors
        learned = {name: wanted[name] for name in tensors if name in wanted}
        return MiddleBackward(
            self.middle(problem.activation, owns_gradient=owns_dy),
            wanted=dict.fromkeys(whole, hidden_layout(problem)) | biases | learned,
            reads=[*(name for name in (GATE, UP, HIDDEN) if name in problem.written), *tensors],
            branches=[*self.trained_branches(wanted), *learned],
            biases={branch: layer.bias for branch, layer in layers.items()},
        )

    def backward(self, problem: Problem, kernels: BlockKernels | None = None) -> Backward:
        """The second layer's epilogue comes first, then the middle, and then the gradients of the weights and input."""
        if kernels is None:
            of_middle = after_matmul(torch.mm, self.middle_backward(problem, owns_dy=False).in_pytorch)
            of_epilogue = self.down.epilogue_backward(self.last(problem)).in_pytorch
            kernels = BlockKernels(of_epilogue, of_middle, torch.mm, torch.addmm)
        layers = {branch: self.branches[branch] for branch in self.trained_branches(problem.wanted)}
        kept = [name for name in (GATE, UP, HIDDEN) if name in problem.written]
        return partial(block_gradients, kernels, layers, self.down, problem.wanted, kept)

    def backward_flops(self, problem: Problem) -> float:
        wanted, operands = problem.wanted, problem.operands
        matmuls = {layer.weight: (layer.weight in wanted) + (INPUT in wanted) for layer in self.branches.values()}
        matmuls[self.down.weight] = (self.down.weight in wanted) + bool(self.trained_branches(wanted))
        rows = math.prod(operands[INPUT].shape[:-1])
        return sum(2 * rows * operands[weight].numel * count for weight, count in matmuls.items())


def _linear(input: str, weight: str, bias: str, *stages: Stage) -> Matmul:
    """One of a block's layers, which takes its operands under the block's names for them."""
    return Matmul("linear", input, weight, bias, Epilogue(Add(bias), *stages))


def _within(
    block: Problem, layer: Matmul, activation: Activation, hidden: Mapping[str, Layout], wanted: Collection[str] = ()
) -> Problem:
    """A layer's part of the block's problem, given its operands of hidden size."""
    operands = {**block.operands, **hidden}
    layouts, needs_grad = [operands.get(name) for name in layer.operands], [name in wanted for name in layer.operands]
    return layer.problem(activation, layouts, needs_grad, block.device, block.tf32)


def hidden_layout(block: Problem) -> Layout:
    input, first_weight, *_ = block.factors
    return _dense_result(input, first_weight)


def _dense_result(input: Layout, weight: Layout) -> Layout:
    return Layout.dense((*input.shape[:-1], weight.shape[0]), input.dtype)


MLP = Block("mlp", {GATE: ("weight1", "bias1")}, down=("weight2", "bias2"))
GATED_MLP = Block(
    "gated_mlp", {GATE: ("gate_weight", "gate_bias"), UP: ("up_weight", "up_bias")}, down=("down_weight", "down_bias")
)
