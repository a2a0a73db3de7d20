"""What every op family provides, and the description of one call to it."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedact.activations import Activation
from fusedact.activations.expression import TENSORS
from fusedact.compat import is_jit_tracing
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import RESULT, Activate, Epilogue, Operand
from fusedact.ir.backward import Named
from fusedact.ir.layout import Layout

FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Shape = tuple[int, ...]
Argument = Any  # of a call: an operand, or one of the numbers that follow them
Item = TypeVar("Item")
S = TypeVar("S", Tensor, Layout)
Picker = Callable[[Sequence[Operand]], tuple[Tensor, ...]]


class Problem(NamedTuple):
    """Everything about a call but its tensors' values. Planning reads it by name, through the properties."""

    op: Op
    activation: Activation
    layouts: tuple[Layout | None, ...]  # in the order of `op.operands`, with None for one that is absent
    needs_grad: tuple[bool, ...]
    device: torch.device
    tf32: bool
    outputs: tuple[Layout, ...]  # the results, then the hidden outputs, which forward writes for backward
    output_names: tuple[str, ...]

    @property
    def operands(self) -> dict[str, Layout]:
        """Those that are present."""
        return self.op.named(self.layouts)

    @property
    def factors(self) -> list[Layout]:
        return [self.operands[name] for name in self.op.factors]

    @property
    def floating(self) -> list[Layout]:
        """The operands that are no indices."""
        return [layout for name, layout in self.operands.items() if name not in self.op.integers]

    @property
    def wanted(self) -> dict[str, Layout]:
        """The operands that need a gradient."""
        return {name: self.operands[name] for name, needed in zip(self.op.operands, self.needs_grad) if needed}

    @property
    def written(self) -> dict[str, Layout]:
        """The outputs."""
        return dict(zip(self.output_names, self.outputs))

    @property
    def result(self) -> Layout:
        return self.outputs[0]

    @property
    def epilogue(self) -> Epilogue:
        return self.op.epilogue.select(self.activation, self.operands)

    @property
    def values(self) -> dict[str, Layout]:
        """The operands, and the values of the epilogue, which lie as the result does."""
        operands, epilogue = self.operands, self.epilogue
        return epilogue.layouts(self.result.to(self.dtype), operands) | operands

    @property
    def training(self) -> bool:
        return any(self.needs_grad)

    @property
    def dtype(self) -> torch.dtype:
        return self.factors[0].dtype

    def writing(self, name: str, layout: Layout) -> Problem:
        """The same problem with one more hidden output."""
        return self._replace(outputs=(*self.outputs, layout), output_names=(*self.output_names, name))

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={layout.shape}" for name, layout in self.operands.items())
        return f"<{self.op.name}({shapes}), {self.activation}, {self.dtype}, {self.device}>"


# A planned backward: from what was saved and the outputs' gradients to the operands' gradients, all by name. It may
# empty both dictionaries, to free memory early.
Backward = Callable[[Named, Named], Named]


class Work(NamedTuple):
    """What the policy is told about a forward call."""

    kind: str  # "matmul", "1x1 convolution", "convolution", "depthwise", "lora", "norm", "loss" or "pointwise"
    flops: float
    bytes: float  # the least that must move
    tail_bytes: float  # the size of the tensor that the epilogue works on
    tail_ops: int  # the pointwise kernels that plain PyTorch runs on it
    products: int = 1
    saves_memory: bool = False  # the fused routes keep less for backward
    output_ops: int = 0  # the pointwise kernels that plain PyTorch runs on a block's result


class Op(ABC):
    """A family of ops says what it computes, what it keeps and what its gradients are. The back ends say how."""

    name: str
    operands: tuple[str, ...]  # the arguments of a call, in order. The first is the input
    factors: tuple[str, ...]  # which of them are multiplied: required, and of one dtype
    epilogue: Epilogue  # the stages that end the op, whichever of them a call uses
    integers: tuple[str, ...] = ()  # the operands that hold int64 indices, such as labels
    # The operands that backward may read where PyTorch's ops keep a copy or nothing, and that are too large to copy.
    borrowed: tuple[str, ...] = ()
    results: tuple[str, ...] = (RESULT,)  # the outputs that the caller gets. Several come as a tuple
    spatial_dims: int = 0  # how many of the result's dimensions follow its channels
    # The Python numbers that follow the operands in a call, each with a typical value. No plan depends on them.
    numbers: ClassVar[Mapping[str, float]] = {}
    autocasts: ClassVar[bool] = True
    has_products: ClassVar[bool] = True  # it runs a matmul or a convolution
    precision_flag: ClassVar[str] = "matmul"  # whose TF32 setting applies

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*self.operands, *self.numbers)

    @property
    def updated(self) -> tuple[str, ...]:
        """The operands that forward writes to."""
        return ()

    @property
    def attributes(self) -> list[int]:
        """The integers from which `from_attributes` rebuilds this op inside a compiled graph."""
        return []

    @classmethod
    def from_attributes(cls, attributes: Sequence[int]) -> Op:
        return cls(*attributes)

    def extended(self) -> Op:
        """The same op for a traced activation that has tensors, which follow the other operands."""
        return _extended(self)

    def preactivation(self, operands: Mapping[str, Tensor]) -> tuple[Shape, torch.dtype]:
        """The shape and dtype of what the activation is applied to."""
        factors, residual = [operands[name] for name in self.factors], operands.get("residual")
        dtype = factors[0].dtype if residual is None else torch.result_type(factors[0], residual)
        return self.product_shape(*[tuple(factor.shape) for factor in factors]), dtype

    def arrange(self, **operands: Item) -> tuple[Item | None, ...]:
        """The operands in the order in which a call takes them."""
        for name in operands:
            if name not in self.operands:
                raise TypeError(f"{self.name} has no operand named {name}")
        return tuple([operands.get(name) for name in self.operands])

    def named(self, operands: Sequence[Item | None]) -> dict[str, Item]:
        """The reverse of `arrange`: the operands that are present, by name."""
        return {name: operand for name, operand in zip(self.operands, operands) if operand is not None}

    def picker(self, names: Sequence[str | None]) -> Picker:
        """A function from a call's arguments to the ones with these names."""
        return picker(self.arguments, names)

    def aligned(self, operand: S) -> S:
        """An epilogue's operand, so that it broadcasts to the result: a 1-D one is per channel."""
        if not self.spatial_dims or len(operand.shape) != 1:
            return operand
        if isinstance(operand, Tensor):
            return operand.view(operand.shape[0], *[1] * self.spatial_dims)
        return operand.permute(0, *[None] * self.spatial_dims)

    def all_aligned(self, operands: Mapping[str, S]) -> dict[str, S]:
        return {name: self.aligned(operand) for name, operand in operands.items()}

    def aligned_picker(self, problem: Problem, names: Sequence[str]) -> Picker:
        """`picker` for operands that PyTorch's ops will broadcast."""
        pick, layouts = self.picker(names), [problem.operands[name] for name in names]
        if all(self.aligned(layout) == layout for layout in layouts):
            return pick
        return lambda operands: tuple([self.aligned(operand) for operand in pick(operands)])

    def takes_number(self, name: str) -> bool:
        """Whether a call may give a Python number for this operand."""
        return name not in self.factors and name in [stage.name for stage in self.epilogue.stages if stage.takes_number]

    def check(self, activation: Activation, operands: Sequence[object]) -> None:
        """Raise for a call that no route can run. Dynamo traces this."""
        tensors: dict[str, Tensor] = {}
        first = self.operands[0]
        for name, tensor in zip(self.operands, operands):
            if tensor is None and name not in self.factors and name not in self.integers:
                continue
            if not isinstance(tensor, Tensor):
                expected = "a tensor or a number" if self.takes_number(name) else "a tensor"
                raise ArgumentTypeError(f"{self.name}: {name} must be {expected}, got {type(tensor).__name__}")
            tensors[name] = tensor
            input = tensors[first]
            if tensor.device != input.device and not (tensor.dim() == 0 and tensor.device.type == "cpu"):
                raise ArgumentValueError(f"{self.name}: {name} is on {tensor.device}, but {first} is on {input.device}")
            self._check_dtype(name, tensor.dtype, input.dtype)
        check_slope(self, activation, tensors.get("prelu_weight"))
        if not tensors[first].is_nested:  # which has no shape
            self.check_shapes({name: untraced(tensor.shape) for name, tensor in tensors.items()})

    def _check_dtype(self, name: str, dtype: torch.dtype, of_input: torch.dtype) -> None:
        if name in self.integers:
            if dtype != torch.int64:
                raise ArgumentTypeError(f"{self.name}: {name} is {dtype}, but must be torch.int64")
            return
        may_be_float32 = name not in self.factors and of_input.is_floating_point and of_input != torch.float32
        if dtype != of_input and not (may_be_float32 and dtype == torch.float32) and not self.epilogue.promotes(name):
            allowed = f"the dtype of {self.operands[0]}, {of_input}{', or be float32' if may_be_float32 else ''}"
            raise ArgumentTypeError(f"{self.name}: {name} is {dtype}, but must have {allowed}")

    def product_shape(self, *factors: Shape) -> Shape:
        """The shape on which the epilogue works, or an ArgumentValueError that quotes the factors' shapes."""
        return factors[0]

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        """Raise an ArgumentValueError that quotes the shapes at fault, if any are."""
        output = self.product_shape(*[shapes[name] for name in self.factors])
        for name, shape in shapes.items():
            if name not in self.factors:
                self.check_broadcast(name, shape, output)

    def check_broadcast(self, name: str, shape: Shape | None, output: Shape) -> None:
        trailing = self.spatial_dims if shape is not None and len(shape) == 1 else 0
        if shape is not None and not broadcasts((*shape, *[1] * trailing), output):
            raise ArgumentValueError(
                f"{self.name}: {name} of shape {shape} does not broadcast to the output's shape {output}"
            )

    def problem(
        self,
        activation: Activation,
        layouts: Sequence[Layout | None],
        needs_grad: Sequence[bool],
        device: torch.device,
        tf32: bool,
    ) -> Problem:
        wanted = [name for name, needed in zip(self.operands, needs_grad) if needed]
        operands = self.named(layouts)
        stages = self.epilogue.select(activation, operands).stages
        if wanted and stages and isinstance(stages[-1], Activate):
            activation = activation.as_result
        outputs = self.outputs(activation, operands, wanted, device)
        layouts, needs_grad = tuple(layouts), tuple(needs_grad)
        return Problem(self, activation, layouts, needs_grad, device, tf32, tuple(outputs.values()), tuple(outputs))

    def unfused(self, problem: Problem) -> Callable[..., Tensor]:
        """`reference` for one problem. An op may settle its branches here, once, to spare tiny calls their cost."""
        return partial(self.reference, problem.activation)

    def copied(self, problem: Problem) -> list[str]:
        """The saved operands that PyTorch's ops do not keep. The caller may edit them, so backward reads copies."""
        return []

    def spent(self, problem: Problem) -> list[str]:
        """The saved outputs that the fused backward overwrites. It gets copies if anything may read them again."""
        return []

    def first_outputs(self, problem: Problem) -> dict[str, Layout]:
        """What the first half of forward computes, if it has halves. The last half reads the first of these."""
        return {}

    def last_half_flops(self, problem: Problem) -> float:
        return 0

    def backward_flops(self, problem: Problem) -> float:
        return self.work(problem).flops * sum(name in problem.wanted for name in self.factors)

    @abstractmethod
    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str], device: torch.device
    ) -> dict[str, Layout]:
        """The layouts of the results, which are eager's, and then of the hidden outputs. Every route writes these."""

    @abstractmethod
    def saved(self, problem: Problem) -> list[str]:
        """The operands and outputs that backward reads. They are the same on every route."""

    @abstractmethod
    def reference(self, activation: Activation, *arguments: Argument) -> Tensor:
        """The unfused route: plain PyTorch ops. Dynamo traces this."""

    @abstractmethod
    def backward(self, problem: Problem) -> Backward:
        """As PyTorch ops that can be differentiated again."""

    @abstractmethod
    def work(self, problem: Problem) -> Work: ...


@lru_cache(1024)
def _extended(op: Op) -> Op:
    extended, old = copy.copy(op), op.epilogue
    stages = [Activate(*TENSORS) if isinstance(stage, Activate) else stage for stage in old.stages]
    epilogue = Epilogue(*stages, source=old.source, result=old.result)
    vars(extended).update(operands=(*op.operands, *TENSORS), epilogue=epilogue)  # some ops are frozen
    return extended


def picker(names: Sequence[str], picked: Sequence[str | None]) -> Picker:
    """A function from a tuple whose items have `names` to a tuple of the `picked` ones. None picks None.

    Names become positions here, once for each plan, so that a call searches nothing.
    """
    if None in picked:
        pick = picker([*names, "nothing"], [name or "nothing" for name in picked])
        return lambda items: pick((*items, None))
    positions = [names.index(name) for name in picked]
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))  # one index gives no tuple


def check_slope(op: Op | None, activation: Activation, slope: Tensor | None) -> None:
    if activation.name != "prelu":
        if slope is not None:
            raise ArgumentValueError(
                f"prelu_weight was given, but the activation is {activation.name!r} and not 'prelu'"
            )
    elif op is not None and "prelu_weight" not in op.operands:
        raise ArgumentValueError(f"{op.name} does not take 'prelu' or any other activation with a learned parameter")
    elif slope is None:
        raise ArgumentValueError("The activation 'prelu' needs prelu_weight")


def fitted(gradients: Named, wanted: Mapping[str, Layout]) -> Named:
    """Each wanted gradient in its operand's shape and dtype. One that has both is not made a view."""
    for name, layout in wanted.items():
        if gradients[name].shape != layout.shape or gradients[name].dtype != layout.dtype:
            gradients[name] = gradients[name].reshape(layout.shape).to(layout.dtype)
    return gradients


def untraced(shape: Sequence[int]) -> Shape:
    """Under torch.jit.trace a size is a tensor, and the trace cannot record all of our arithmetic on it."""
    return tuple(map(int, shape)) if not is_dynamo_compiling() and is_jit_tracing() else tuple(shape)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    fits = [(size == 1) | (size == full) for size, full in zip(shape[::-1], target[::-1])]  # `or` would need values
    return len(shape) <= len(target) and all(fits)
