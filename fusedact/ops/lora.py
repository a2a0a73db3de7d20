"""Linear layers with a low-rank adapter: `epilogue(base + scaling * (input @ lora_a.T @ lora_b.T + lora_bias))`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact.activations import Activation
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import LINEAR, Activate, Add, Epilogue, Operand, Scale, Stage
from fusedact.ir.layout import Layout, nbytes
from fusedact.ir.sequence import run_stages
from fusedact.ops.base import Backward, Op, Problem, Shape, Work
from fusedact.ops.block_backward import HIDDEN, INPUT, MiddleBackward
from fusedact.ops.layer import EPILOGUE, Shaped
from fusedact.ops.lora_backward import BASE, LORA_INPUT, LOW, LoraKernels, lora_gradients, reaches_low
from fusedact.ops.matmul import Matmul
from fusedact.ops.pointwise import UP

BASE_LAYER = Matmul("linear", INPUT, "weight", "bias", Epilogue(Add("bias")))


class Lora(Op):
    """The adapter computes in its own dtype, which may be float32 beside a 16-bit base. The sum has the base's.

    The hidden output LOW is the result of `lora_a`. Each op of the family has some of these operands:

    - "weight", or in its place BASE, the result of a layer that somebody else has run.
    - LORA_INPUT, which the adapter reads in place of the input: what dropout has made of it.
    - UP, in the op that ends a feed-forward block. Both products then read `activation(input) * up`, which backward
      rebuilds, and the epilogue has no activation.
    """

    borrowed = (INPUT, UP)

    def __init__(self, name: str, own: Sequence[str], epilogue: Epilogue) -> None:
        self.name, self.epilogue, self.ends_block = name, epilogue, UP in own
        self.factors = (INPUT, "lora_a", "lora_b") if BASE in own else (INPUT, "weight", "lora_a", "lora_b")
        self.summed = (INPUT, *own, "lora_a", "lora_b", "lora_bias", "scaling")  # what the epilogue's source is made of
        self.operands = (*self.summed, *epilogue.operands)
        self.last_layer = Matmul("linear", LOW, "lora_b", "bias", epilogue)

    def extended(self) -> Op:
        op = super().extended()
        vars(op).update(last_layer=self.last_layer.extended())
        return op

    def takes_number(self, name: str) -> bool:
        return name == "scaling" or super().takes_number(name)

    def check(self, activation: Activation, operands: Sequence[object]) -> None:
        super().check(activation, operands)
        dtypes = {name: each.dtype for name, each in zip(self.operands, operands) if isinstance(each, Tensor)}
        for name, partner in (("lora_b", "lora_a"), ("lora_bias", "lora_a"), (UP, INPUT)):
            if dtypes.get(name, dtypes[partner]) != dtypes[partner]:
                raise ArgumentTypeError(
                    f"{self.name}: {name} is {dtypes[name]}, but must have the dtype of {partner}, {dtypes[partner]}"
                )

    def _check_dtype(self, name: str, dtype: torch.dtype, of_input: torch.dtype) -> None:
        if name in ("lora_a", "lora_b"):  # as a bias, they may be float32
            if dtype != of_input and (dtype != torch.float32 or of_input.itemsize > 2):
                wider = ", or be float32" if of_input.itemsize == 2 else ""
                raise ArgumentTypeError(
                    f"{self.name}: {name} is {dtype}, but must have the dtype of input, {of_input}{wider}"
                )
        elif name != BASE:
            super()._check_dtype(name, dtype, of_input)

    def product_shape(self, *factors: Shape) -> Shape:
        input, *weight, a, b = factors
        fits = len(input) > 0 and len(a) == len(b) == 2 and a[1] == input[-1] and b[1] == a[0]
        if not fits:
            raise ArgumentValueError(
                f"{self.name}: input {input}, lora_a {a} and lora_b {b} do not fit: "
                "they must be (..., in_features), (rank, in_features) and (out_features, rank)"
            )
        if weight and weight[0] != (b[0], a[1]):
            raise ArgumentValueError(
                f"{self.name}: weight {weight[0]} must be (out_features, in_features), "
                f"which for input {input} and lora_b {b} is {(b[0], a[1])}"
            )
        return (*input[:-1], b[0])

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        output = self.product_shape(*[shapes[name] for name in self.factors])
        exact = {BASE: output, LORA_INPUT: shapes[INPUT], UP: shapes[INPUT], "lora_bias": output[-1:], "scaling": ()}
        for name, shape in exact.items():
            if shapes.get(name, shape) != shape:
                raise ArgumentValueError(f"{self.name}: {name} must have the shape {shape}, got {shapes[name]}")
        for name in self.epilogue.operands:
            self.check_broadcast(name, shapes.get(name), output)

    def middle(self, activation: Activation, operands: Collection[str], *, owns_gradient: bool = False) -> Epilogue:
        """From the input of an op that ends a block to what its products read."""
        middle = Epilogue(Activate(owns_gradient=owns_gradient), Scale(UP), source=INPUT, result=HIDDEN)
        return middle.select(activation, operands)

    def base_adds_bias(self, stages: Sequence[Stage], operands: Mapping[str, Tensor] | Mapping[str, Layout]) -> bool:
        """Whether the base's product takes the first of the epilogue's stages, as `F.linear` would."""
        shapes: Mapping[str, Shaped] = operands
        has_bias = "weight" in operands and BASE_LAYER.starts_with_bias(stages, shapes)
        return has_bias and operands["bias"].dtype == operands[INPUT].dtype

    def base(self, problem: Problem) -> Problem:
        """The problem of BASE_LAYER, for an op with a weight."""
        operands = problem.operands
        input = hidden_layout(operands) if self.ends_block else operands[INPUT]
        bias = operands["bias"] if self.base_adds_bias(problem.epilogue.stages, operands) else None
        needs_grad = [name in problem.wanted for name in BASE_LAYER.operands]
        return BASE_LAYER.problem(LINEAR, (input, operands["weight"], bias), needs_grad, problem.device, problem.tf32)

    def last(self, problem: Problem) -> Problem:
        """The problem of `last_layer`, whose product stands for the whole sum, and has its dtype."""
        return self._last(problem.activation, problem.operands, problem.wanted, problem.device)

    def _last(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> Problem:
        layer, dtype = self.last_layer, operands.get(BASE, operands[INPUT]).dtype
        layouts = {**operands, LOW: low_layout(operands).to(dtype), "lora_b": operands["lora_b"].to(dtype)}
        needed = [*wanted, LOW] if any(name in wanted for name in self.summed) else wanted
        activation = LINEAR if self.ends_block else activation
        needs_grad = [name in needed for name in layer.operands]
        return layer.problem(activation, [layouts.get(name) for name in layer.operands], needs_grad, device, False)

    def after_sum(self, problem: Problem) -> Epilogue:
        """The stages that follow the sum of the two products."""
        epilogue = problem.epilogue
        return epilogue.after(int(self.base_adds_bias(epilogue.stages, problem.operands)))

    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        outputs = self._last(activation, operands, wanted, device).written
        if "lora_b" in wanted:
            outputs[LOW] = low_layout(operands)
        if self.ends_block and _reads_hidden(wanted) and not _branches(wanted):  # one tensor is less than gate and up
            outputs[HIDDEN] = hidden_layout(operands)
        return outputs

    def first_outputs(self, problem: Problem) -> dict[str, Layout]:
        """A recomputation that stops here has run only `lora_a`."""
        kept = {name: layout for name, layout in problem.written.items() if name == HIDDEN}
        return {LOW: low_layout(problem.operands), **kept}

    def last_half_flops(self, problem: Problem) -> float:
        return _flops(problem, [name for name in self.factors if name not in (INPUT, "lora_a")])

    def saved(self, problem: Problem) -> list[str]:
        operands, wanted, branches = problem.operands, problem.wanted, _branches(problem.wanted)
        source = LORA_INPUT if LORA_INPUT in operands else INPUT
        is_needed = {
            "scaling": any(name in wanted for name in self.summed),
            "weight": bool(branches),
            "lora_a": source in wanted or UP in wanted,
            "lora_b": reaches_low(operands, wanted),
            LORA_INPUT: "lora_a" in wanted,
            INPUT: bool(branches)
            if self.ends_block
            else "weight" in wanted or ("lora_a" in wanted and source == INPUT),
            UP: bool(branches),
        }
        saved = [name for name, needed in is_needed.items() if needed and name in operands]
        saved += [name for name in (LOW, HIDDEN) if name in problem.written]
        return saved + [name for name in self.last_layer.saved(self.last(problem)) if name not in (LOW, "lora_b")]

    def reference(self, activation: Activation, *operands: Operand) -> Tensor:
        named = self.named(operands)
        input, a, stages = named[INPUT], named["lora_a"], self.epilogue.select(activation, named).stages
        if self.ends_block:
            input = run_stages(self.middle(activation, named).stages, input, named)
        if self.base_adds_bias(stages, named):
            base, stages = F.linear(input, named["weight"], named["bias"]), stages[1:]
        else:
            base = named[BASE] if BASE in named else F.linear(input, named["weight"])
        low = F.linear(named.get(LORA_INPUT, input).to(a.dtype), a)
        update = F.linear(low, named["lora_b"], named.get("lora_bias")) * named["scaling"]
        return run_stages(stages, (base + update).to(base.dtype), named)

    def middle_backward(self, problem: Problem, *, owns_dy: bool) -> MiddleBackward | None:
        """None unless a gradient goes through the middle of a block."""
        operands, branches = problem.operands, _branches(problem.wanted)
        if not (self.ends_block and branches):
            return None
        rebuilt = [HIDDEN] if _reads_hidden(problem.wanted) else []
        return MiddleBackward(
            self.middle(problem.activation, operands, owns_gradient=owns_dy),
            wanted=dict.fromkeys([*branches, *rebuilt], hidden_layout(operands)),
            reads=_branches(operands),
            branches=branches,
            biases={},
        )

    def backward(self, problem: Problem, kernels: LoraKernels | None = None) -> Backward:
        if kernels is None:
            middle = self.middle_backward(problem, owns_dy=False)
            of_epilogue = self.last_layer.epilogue_backward(self.last(problem)).in_pytorch
            kernels = LoraKernels(of_epilogue, middle.in_pytorch if middle else None)
        return partial(lora_gradients, kernels, problem.operands, problem.wanted)

    def work(self, problem: Problem) -> Work:
        """Plain PyTorch scales the adapter's result and adds it, in two passes."""
        return Work(
            "lora",
            flops=_flops(problem, self.factors[1:]),
            bytes=nbytes(*problem.layouts, *problem.outputs),
            tail_bytes=nbytes(problem.result),
            tail_ops=2 + len(self.after_sum(problem).stages),
            saves_memory=self.ends_block or problem.operands["lora_a"].dtype != problem.dtype,
        )

    def backward_flops(self, problem: Problem) -> float:
        """Each weight is in one product for its own gradient, and in one for the gradient of what it multiplied."""
        weights = self.factors[1:]
        return _flops(problem, [name for name in (*problem.wanted, *self.saved(problem)) if name in weights])


def _branches(names: Collection[str]) -> list[str]:
    return [name for name in (INPUT, UP) if name in names]


def _reads_hidden(wanted: Collection[str]) -> bool:
    return "weight" in wanted or "lora_a" in wanted


def _flops(problem: Problem, weights: Sequence[str]) -> float:
    """Of one product with each of these."""
    return 2 * math.prod(problem.result.shape[:-1]) * sum(problem.operands[name].numel for name in weights)


def hidden_layout(operands: Mapping[str, Layout]) -> Layout:
    return Layout.dense(operands[INPUT].shape, operands[INPUT].dtype)


def low_layout(operands: Mapping[str, Layout]) -> Layout:
    return Layout.dense((*operands[INPUT].shape[:-1], operands["lora_a"].shape[0]), operands["lora_a"].dtype)


LORA_LINEAR = Lora("lora_linear", ["weight", LORA_INPUT], EPILOGUE)
LORA_UPDATE = Lora("lora_update", [BASE], EPILOGUE)
LORA_DOWN = Lora("lora_down", ["weight", UP], Epilogue(*[s for s in EPILOGUE.stages if not isinstance(s, Activate)]))
