"""The kinds of stage: a multiplication, an addition and an activation."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fusedact import compat
from fusedact.activations import Activation, resolve
from fusedact.activations.expression import Expression, Z
from fusedact.ir.derived import Lowered
from fusedact.ir.graph import Activated, Apply, Primitive, Value
from fusedact.ir.layout import Layout
from fusedact.ir.stage import Needs, Saved, Stage, T, destination

LINEAR = resolve(None)


class Scale(Stage):
    """`z * scale`."""

    defers_rounding = True
    takes_number = True

    def forward(self, z: T, *operands: T) -> T:
        (scale,) = operands
        return z * scale

    def in_place(self, z: Tensor, target: Layout | None, *operands: Tensor) -> Tensor:
        return torch.mul(z, *operands, out=destination(z, target))

    def needs(self, input_gradient: bool, operand_gradient: bool) -> Needs:
        return Needs(input=operand_gradient, operand=input_gradient)  # a scale of 0 cannot be divided out of the output

    def input_gradient(self, dy: T, saved: Saved[T]) -> T:
        return dy * saved.operand

    def operand_gradient(self, dy: T, saved: Saved[T]) -> T:
        return dy * saved.input


class Add(Stage):
    """`z + bias`, or with `promotes`, `z + residual`."""

    def __init__(self, operand: str, *, promotes: bool = False) -> None:
        super().__init__(operand)
        self.promotes, self.defers_rounding = promotes, not promotes

    def forward(self, z: T, *operands: T) -> T:
        (addend,) = operands
        return z + addend

    def in_place(self, z: Tensor, target: Layout | None, *operands: Tensor) -> Tensor:
        return torch.add(z, *operands, out=destination(z, target))

    def needs(self, input_gradient: bool, operand_gradient: bool) -> Needs:
        return Needs()

    def input_gradient(self, dy: T, saved: Saved[T]) -> T:
        return dy

    def operand_gradient(self, dy: T, saved: Saved[T]) -> T:
        return dy


class Activate(Stage):
    """The call's activation, whose formulas are in its definition. Its operands are its tensors, or PReLU's slope.

    With `owns_gradient`, nothing else reads the gradient of its output, so backward may overwrite that.
    """

    name = "activation"
    recomputed = True

    def __init__(self, *operands: str, activation: Activation = LINEAR, owns_gradient: bool = False) -> None:
        self.operands, self.activation, self.owns_gradient = operands, activation, owns_gradient
        self._definition, self._values, self._saves = activation.definition, activation.values, activation.saves

    def select(self, activation: Activation, operands: Container[str]) -> Stage | None:
        if activation.name == "linear":
            return None
        own = activation.definition.tensors or [name for name in self.operands if name in operands]
        return Activate(*own, activation=activation, owns_gradient=self.owns_gradient)

    @property
    def passes(self) -> int:  # type: ignore[override]
        is_derived = self._definition.derive is not None and not self.activation.lacks_kernel(False)
        return len(self._expression.terms) if is_derived else 1

    @property
    def _expression(self) -> Expression:
        assert self._definition.derive is not None
        return self._definition.derive(self._values)

    def result_layout(self, z: Layout, layouts: Mapping[str, Layout]) -> Layout:
        return z.to(torch.float32) if self._definition.widens else z

    def forward(self, z: T, *operands: T) -> T:
        if isinstance(z, Tensor):
            return self._definition.reference(z, *operands, *self._values)
        if self._definition.derive is not None:
            return Lowered(self._expression, z, operands).result
        return self._in_kernel(z, *operands)

    def in_place(self, z: Tensor, target: Layout | None, *operands: Tensor) -> Tensor:
        definition = self._definition
        formula = definition.inplace if target is None and definition.inplace else definition.reference
        y = formula(z, *operands, *self._values)
        return y.clone() if y is z and target is not None else y

    def needs(self, input_gradient: bool, operand_gradient: bool) -> Needs:
        # A user's activation has no PyTorch formula for its gradient, so autograd may have to find it from the input.
        needs_input = self._saves == "input" or self._definition.gradient is None
        return Needs(input=needs_input, output=self._saves == "output", operand=True)

    def gradients(self, dy: T, saved: Saved[T], wanted: Sequence[str]) -> Iterator[T]:
        if isinstance(dy, Tensor):
            if self._definition.gradient is None:
                return self._by_autograd(dy, saved.input, saved.operands, wanted)
        elif self._definition.derive is not None:
            gradients = Lowered(self._expression, saved.input, saved.operands).gradients(dy)
            return (gradients[name] for name in (*wanted, Z))
        return super().gradients(dy, saved, wanted)

    def input_gradient(self, dy: T, saved: Saved[T]) -> T:
        definition, slope = self._definition, saved.operands
        if isinstance(dy, Tensor):
            assert definition.gradient is not None
            point = self._point(dy, saved)
            in_place = definition.inplace_gradient if self.owns_gradient else None
            return (in_place or definition.gradient)(dy.to(point.dtype), point, *slope, *self._values)
        return self._in_kernel(dy, self._point(dy, saved), *slope, backward=True)

    def operand_gradient(self, dy: T, saved: Saved[T]) -> T:
        if isinstance(dy, Tensor):
            return torch.where(saved.input > 0, 0, dy * saved.input)
        return Apply(Primitive.SLOPE_GRADIENT, (dy, saved.input))

    def _point(self, dy: T, saved: Saved[T]) -> T:
        """What the derivative is computed from."""
        if self._saves == "nothing":
            return dy
        return saved.input if self._saves == "input" else saved.output

    def _in_kernel(self, *sources: Value, backward: bool = False) -> Value:
        return Apply(Activated(self._definition, backward), sources, self._values)

    def _by_autograd(
        self, dy: Tensor, z: Tensor, operands: Sequence[Tensor], wanted: Sequence[str]
    ) -> Iterator[Tensor]:
        """For a user's activation, differentiate its reference. Registered ops run with autograd off."""
        differentiable = torch.is_grad_enabled()
        with compat.autograd_enabled(), torch.enable_grad():
            given = dict(zip((Z, *self.operands), (z, *operands)))
            for name in (*wanted, Z):  # a view, or an operand's gradient would take in the path through z's history
                has_history = differentiable and given[name].requires_grad
                given[name] = given[name].view_as(given[name]) if has_history else given[name].detach().requires_grad_()
            y = self.forward(*given.values())
            if not y.requires_grad:
                return iter([torch.zeros_like(dy)])
            return iter(torch.autograd.grad(y, [given[name] for name in (*wanted, Z)], dy, create_graph=differentiable))
