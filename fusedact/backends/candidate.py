"""What a back end lists: a name, and a way to plan what runs under it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from fusedact.backends.problem import VendorProblem
from fusedact.ir import Epilogue
from fusedact.ir.backward import EpilogueBackward, Named
from fusedact.ops.base import Argument, Backward, Problem

Planned = TypeVar("Planned", covariant=True)

PYTORCH = "pytorch"  # the kernel that eager calls, which runs every product
IN_PLACE, TRITON, VECTOR = "in_place", "triton", "vector"  # the back ends that run epilogues as passes


class Name(NamedTuple):
    """A candidate's name, as the tuning cache stores it. What is None does not apply, or is left to the defaults."""

    route: str
    kernel: str | None = None  # of a layer, or of a block's first layer
    block: tuple[int, int] | None = None  # the Triton kernel's tile
    second_kernel: str | None = None  # on the library route, of a block's second layer
    gradient_kernel: str | None = None  # of the gradients of the input and the weights
    passes: str | None = None  # the back end that runs what the products' kernels leave
    frozen_kernel: str | None = None  # for which a frozen model packs the weight. "unpacked" leaves it to the above

    def __str__(self) -> str:
        tile = self.block and "x".join(map(str, self.block))
        second = self.second_kernel and f"second layer {self.second_kernel}"
        gradients = self.gradient_kernel and f"gradients {self.gradient_kernel}"
        passes = self.route == "library" and self.passes not in (None, IN_PLACE) and f"{self.passes} passes"
        frozen = self.frozen_kernel and f"{self.frozen_kernel} when frozen"
        parts = self.route, self.kernel, tile, second, gradients, passes, frozen
        return ", ".join(part for part in parts if part)


class Candidate(Generic[Planned]):
    """One way to run a problem's forward or its backward. It gives eager's results, up to rounding.

    `product` and `second_product` are what the vendors' kernels in its name would run, for the policy's rules to read.
    """

    def __init__(
        self,
        name: Name,
        plan: Callable[[], Planned],
        product: VendorProblem | None = None,
        second_product: VendorProblem | None = None,
    ) -> None:
        self.name, self.plan, self.product, self.second_product = name, plan, product, second_product


class Halves(NamedTuple):
    """A forward, cut where it has computed all that backward reads: a block's, before its last layer."""

    first: Callable[..., Named]  # from the arguments to the op's `first_outputs`
    last: Callable[..., Tensor]  # from the first of those and the arguments to the result


class Forward(NamedTuple):
    """A planned forward, from an op's arguments to the problem's outputs."""

    run: Callable[..., Sequence[Tensor]]
    description: str
    passes: int = 0  # over the result of a vendor's kernel
    halves: Halves | None = None
    hidden_on_chip: bool = False  # a block's hidden tensor is never in memory


Finish = Callable[[Tensor, Sequence[Argument]], Sequence[Tensor]]  # from a product and the arguments to the outputs


class Passes(Protocol):
    """How a back end runs an epilogue on a product that is in memory."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    def forward(self, problem: Problem, rest: Epilogue) -> Finish:
        """`rest` is the end of the problem's epilogue. Its source may be overwritten, unless backward reads it."""

    def backward(self, epilogue: EpilogueBackward) -> Backward: ...
