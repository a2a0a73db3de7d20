"""What every op family provides, and the description of one call to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.backends.vendor.kernels import PYTORCH_ONLY, Selectors
from fusedact.backends.vendor.problem import VendorProblem
from fusedact.compat import may_be_view
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import Epilogue, Operand
from fusedact.ir.backward import Named
from fusedact.ir.layout import Layout
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import RULES, Choice, Tiling

FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Shape = tuple[int, ...]
Argument = Any  # of a call: an operand, or one of the numbers that follow them
Item = TypeVar("Item")
Picker = Callable[[Sequence[Operand]], tuple[Tensor, ...]]


class Problem(NamedTuple):
    """Everything about a call but its tensors' values. Planning reads it by name, through the properties."""

    op: Op
    activation: Activation
    layouts: tuple[Layout | None, ...]  # in the order of `op.operands`, with None for one that is absent
    needs_grad: tuple[bool, ...]
    device: torch.device
    tf32: bool
    outputs: tuple[Layout, ...]  # the result, then the hidden outputs, which forward writes for backward
    output_names: tuple[str, ...]

    @property
    def operands(self) -> dict[str, Layout]:
        """Those that are present."""
        return self.op.named(self.layouts)

    @property
    def factors(self) -> list[Layout]:
        return [self.operands[name] for name in self.op.factors]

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


class Halves(NamedTuple):
    """A block's forward, cut before its last layer."""

    first: Callable[..., Named]  # from the arguments to the last layer's input and the hidden outputs so far
    last: Callable[..., Tensor]  # from that input and the arguments to the result


class Forward(NamedTuple):
    """A planned forward, from an op's arguments to the problem's outputs."""

    run: Callable[..., Sequence[Tensor]]
    description: str
    tilings: tuple[Tiling, ...] = ()  # of its matmuls on the Triton route
    passes: int = 0  # over the tail, after a vendor's kernel
    launches: int = 1  # of our kernels, where there are no tilings to count
    halves: Halves | None = None


# A planned backward: from what was saved and the outputs' gradients to the operands' gradients, all by name. It may
# empty the first dictionary, to free memory early.
Backward = Callable[[Named, Named], Named]


class Means(NamedTuple):
    """What a backward may use. The defaults allow only PyTorch ops that can be differentiated again."""

    route: str = "unfused"
    gpu: Gpu | None = None
    choice: Choice = RULES
    largest_matmul_epilogue: int = 0  # in elements. A larger gradient is a vendor's matmul and then a pass
    selectors: Selectors = PYTORCH_ONLY


class Work(NamedTuple):
    """What the cost model is told about a forward call."""

    kind: str  # "matmul", "1x1 convolution", "convolution", "depthwise", "norm" or "pointwise"
    flops: float
    bytes: float  # the least that must move
    tail_bytes: float  # the size of the tensor that the epilogue works on
    tail_ops: int  # the pointwise kernels that plain PyTorch runs on it
    products: int = 1
    saves_memory: bool = False  # the fused routes keep less for backward
    broadcast_ops: int = 0  # of the tail's ops
    output_ops: int = 0  # the pointwise kernels that plain PyTorch runs on a block's result
    statistics_kernels: int = 0  # that a norm runs before it normalises, in PyTorch as on our routes


class Op(ABC):
    name: str
    operands: tuple[str, ...]  # the arguments of a call, in order. The first is the input
    factors: tuple[str, ...]  # which of them are multiplied: required, and of one dtype
    epilogue: Epilogue  # the stages that end the op, whichever of them a call uses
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
    def geometry(self) -> list[int]:
        """The integers from which `from_geometry` rebuilds this op inside a compiled graph."""
        return []

    @classmethod
    def from_geometry(cls, geometry: Sequence[int]) -> Op:
        return cls(*geometry)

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

    def takes_number(self, name: str) -> bool:
        """Whether a call may give a Python number for this operand."""
        return name not in self.factors and name in [stage.name for stage in self.epilogue.stages if stage.takes_number]

    def check(self, activation: Activation, operands: Sequence[object]) -> None:
        """Raise for a call that no route can run. Dynamo traces this."""
        tensors: dict[str, Tensor] = {}
        first = self.operands[0]
        for name, tensor in zip(self.operands, operands):
            is_factor = name in self.factors
            if tensor is None and not is_factor:
                continue
            if not isinstance(tensor, Tensor):
                expected = "a tensor or a number" if self.takes_number(name) else "a tensor"
                raise ArgumentTypeError(f"{self.name}: {name} must be {expected}, got {type(tensor).__name__}")
            tensors[name] = tensor
            input = tensors[first]
            if tensor.device != input.device and not (tensor.dim() == 0 and tensor.device.type == "cpu"):
                raise ArgumentValueError(f"{self.name}: {name} is on {tensor.device}, but {first} is on {input.device}")
            may_be_float32 = not is_factor and input.is_floating_point() and input.dtype != torch.float32
            wider = may_be_float32 and tensor.dtype == torch.float32
            if tensor.dtype != input.dtype and not wider and not self.epilogue.promotes(name):
                allowed = ", or be float32" if may_be_float32 else ""
                raise ArgumentTypeError(
                    f"{self.name}: {name} is {tensor.dtype}, but must have the dtype of {first}, {input.dtype}{allowed}"
                )
        check_slope(self, activation, tensors.get("prelu_weight"))
        if not tensors[first].is_nested:  # which has no shape
            self.check_shapes({name: untraced(tensor.shape) for name, tensor in tensors.items()})

    def check_broadcast(self, name: str, shape: Shape | None, output: Shape, trailing: int = 0) -> None:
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
        outputs = self.outputs(activation, self.named(layouts), wanted)
        layouts, needs_grad = tuple(layouts), tuple(needs_grad)
        return Problem(self, activation, layouts, needs_grad, device, tf32, tuple(outputs.values()), tuple(outputs))

    def unfused(self, problem: Problem) -> Callable[..., Tensor]:
        """`reference` for one problem. An op may settle its branches here, once, to spare tiny calls their cost."""
        return partial(self.reference, problem.activation)

    def vendor_problem(self, problem: Problem) -> VendorProblem | None:
        """The op's last product without its epilogue, if it is one that a vendor's kernel might run."""
        return None

    def backward_flops(self, problem: Problem) -> float:
        return self.work(problem).flops * sum(name in problem.wanted for name in self.factors)

    @abstractmethod
    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        """Raise an ArgumentValueError that quotes the shapes at fault, if any are."""

    @abstractmethod
    def outputs(
        self, activation: Activation, operands: Mapping[str, Layout], wanted: Collection[str]
    ) -> dict[str, Layout]:
        """The layouts of the result and then of the hidden outputs. They are the same on every route."""

    @abstractmethod
    def saved(self, problem: Problem) -> list[str]:
        """The operands and outputs that backward reads. They are the same on every route."""

    @abstractmethod
    def reference(self, activation: Activation, *arguments: Argument) -> Tensor:
        """The unfused route: plain PyTorch ops. Dynamo traces this."""

    @abstractmethod
    def triton(self, problem: Problem, gpu: Gpu, choice: Choice = RULES) -> Forward:
        """Our kernels. `choice` overrides the tile rules where it can run the problem."""

    @abstractmethod
    def library(self, problem: Problem, gpu: Gpu | None, selectors: Selectors = PYTORCH_ONLY) -> Forward:
        """A vendor's kernel. What it leaves undone is one Triton pass on `gpu`, or else PyTorch ops in place."""

    @abstractmethod
    def backward(self, problem: Problem, means: Means) -> Backward: ...

    @abstractmethod
    def work(self, problem: Problem) -> Work: ...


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


def untraced(shape: Sequence[int]) -> Shape:
    """Under torch.jit.trace a size is a tensor, and the trace cannot record all of our arithmetic on it."""
    return tuple(map(int, shape)) if torch.jit.is_tracing() else tuple(shape)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    fits = [(size == 1) | (size == full) for size, full in zip(shape[::-1], target[::-1])]  # `or` would need values
    return len(shape) <= len(target) and all(fits)


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """`tensor` with exactly these strides and not a view, which autograd would not let users modify in place."""
    if tensor.stride() != layout.strides:
        if any(size > 1 and a != b for size, a, b in zip(layout.shape, tensor.stride(), layout.strides)):
            return layout.empty(tensor.device).copy_(tensor)
        tensor = tensor.as_strided(layout.shape, layout.strides)
    return tensor.detach() if may_be_view(tensor) else tensor


def nbytes(*layouts: Layout | None) -> int:
    return sum(layout.numel * layout.dtype.itemsize for layout in layouts if layout)
