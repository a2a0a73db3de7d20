"""A snapshot's layer as a function of the operands that change from call to call, for one layout of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fusedact.activations import resolve
from fusedact.backends.vendor import packed
from fusedact.backends.vendor.kernels import AS_CONVOLUTION, PYTORCH
from fusedact.backends.vendor.problem import Geometry
from fusedact.dispatch import dispatch
from fusedact.ir import LINEAR
from fusedact.ir.in_place import plan_passes
from fusedact.ir.layout import Layout
from fusedact.ops.base import Picker, picker
from fusedact.ops.convolution import Convolution
from fusedact.policy.selection import frozen_linear_kernel
from fusedact.rewrite.freeze.snapshot import Snapshot
from fusedact.rewrite.patterns.parts import Operands

_LAST_STAGES = ("output_scale", "output_residual")


class Kernel(NamedTuple):
    run: Callable[..., Tensor]  # of the variable operands, in their order
    is_packed: bool = False
    is_whole_step: bool = False  # it takes the step's values as they are, and its result needs no other strides


class _Call(NamedTuple):
    """The operands of the call from which a kernel is made."""

    operands: Operands
    variables: list[str]

    @staticmethod
    def of(snapshot: Snapshot, variables: Operands) -> _Call:
        operands, names = snapshot.operands(variables), list(variables)
        if "output_residual" in names and operands.keys().isdisjoint(("residual", "activation", "output_scale")):
            # Nothing is left between the two sums, and vendors' kernels have only the first.
            operands["residual"] = operands.pop("output_residual")
            names[names.index("output_residual")] = "residual"
        return _Call(operands, names)

    def picker(self, wanted: Sequence[str]) -> tuple[Picker, tuple[Tensor | None, ...]]:
        """`pick` and `constants`, such that `pick(variables + constants)` are the wanted operands."""
        others = [name for name in wanted if name not in self.variables]
        return picker([*self.variables, *others], wanted), tuple(map(self.operands.get, others))


def fused_op(snapshot: Snapshot, variables: Operands) -> Kernel:
    """The layer's ordinary fused op, on whichever route suits it."""
    call, layer = _Call.of(snapshot, variables), snapshot.layer
    (pick, constants), activation = call.picker(layer.operands), call.operands.get("activation")
    return Kernel(lambda *given: dispatch(layer, activation, pick(given + constants)))


def packed_kernel(snapshot: Snapshot, variables: Operands, overwrites_residual: bool) -> Kernel | None:
    """oneDNN's kernel as far as the activation, and then the later stages in place. None where it cannot run."""
    call, layer = _Call.of(snapshot, variables), snapshot.layer
    operands = call.operands
    last = {name: operands[name] for name in _LAST_STAGES if name in operands}
    if "prelu_weight" in operands or not all(tensor.is_cpu for tensor in last.values()):
        return None
    if "output_residual" in last and last["output_residual"].dtype != operands["input"].dtype:
        return None
    if (product := _product(snapshot, operands, overwrites_residual)) is None:
        return None
    snapshot.watch_weights()
    if not last:
        return Kernel(product, is_packed=True)

    layouts = {name: Layout.shaped_like(tensor) for name, tensor in operands.items() if isinstance(tensor, Tensor)}
    layer.check_shapes({name: layout.shape for name, layout in layouts.items()})
    epilogue = layer.epilogue.select(LINEAR, last)
    passes = plan_passes(epilogue, layer.value_layouts(epilogue, layouts), preserved=())
    steps = [(each.run, picker(["input", "residual", *last], each.operands)) for each in passes]
    (pick, constants), aligned = call.picker(["input", "residual", *last]), layer.aligned

    def run(*given: Tensor) -> Tensor:
        picked = pick(given + constants)
        y = product(*picked[:2])
        for apply, pick_operands in steps:
            y = apply(y, None, *map(aligned, pick_operands(picked)))
        return y

    return Kernel(run, is_packed=True)


def _product(snapshot: Snapshot, operands: Operands, overwrite: bool) -> packed.Kernel | None:
    layer, input, weight, residual = snapshot.layer, operands["input"], operands["weight"], operands.get("residual")
    if not isinstance(layer, Convolution):
        name = frozen_linear_kernel(Layout.shaped_like(input), Layout.shaped_like(weight))
        if name == PYTORCH:
            return None
        return snapshot.packed().linear(input, residual, as_convolution=name == AS_CONVOLUTION)
    epilogue = layer.epilogue.select(resolve(operands.get("activation")), operands)
    output = layer.product_layout(epilogue, Layout.shaped_like(input), Layout.shaped_like(weight))
    before, after = zip(*layer.padding(input.shape, weight.shape))
    if before != after or not layer.suits_onednn:
        return None
    geometry = Geometry(layer.stride, before, layer.dilation, layer.groups)
    if layer.transposed:
        return snapshot.packed().transposed_convolution(input, residual, geometry, layer.output_padding, output)
    return snapshot.packed().convolution(input, residual, geometry, output, overwrite=overwrite)
