"""How a Function keeps tensors for backward, with the two checks that autograd leaves out under saved-tensor hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from fusedact import compat
from fusedact.checkpoints import counts_edits
from fusedact.ir.backward import Named
from fusedact.ops.base import Op

Context = Any  # autograd's `ctx`, which takes any attribute

# If a checkpoint's recomputation is fused where its forward was not, it pairs the saved tensors of different graphs.
# With square shapes its own check would not notice, and the gradients would be wrong. So a tensor of a shape that plain
# PyTorch ops do not save goes first. An op that saves nothing must not make a checkpoint run it again, and has none.
_MARKER_SHAPE = (1,) * 7


def save(ctx: Context, op: Op, names: Sequence[str], tensors: Sequence[Tensor], result: Tensor) -> None:
    ctx.set_materialize_grads(False)
    ctx.saved_names, ctx.staleness = names, {}
    if op.borrowed and compat.saved_tensor_hooks(False) is not None and compat.checkpoint_hook() is None:
        borrowed = {name: tensor for name, tensor in zip(names, tensors) if name in op.borrowed}
        ctx.staleness = {name: _staleness(tensor) for name, tensor in borrowed.items() if counts_edits(tensor)}
    marker = _marker(result.dtype, result.device) if tensors and type(result) is Tensor else None
    ctx.save_for_backward(marker, *tensors)


def restore(ctx: Context) -> Named:
    """The saved tensors, in a dictionary that is their last owner unless the graph is retained."""
    marker, *tensors = ctx.saved_tensors
    if not is_compiled_autograd(ctx):
        compat.clear_saved_tensors(ctx)
    if marker is not None and marker.shape != _MARKER_SHAPE:
        raise RuntimeError("A checkpointed fusedact call was recomputed on another route than its forward took")
    saved = dict(zip(ctx.saved_names, tensors))
    for name, is_stale in ctx.staleness.items():
        if is_stale(saved[name]):
            raise RuntimeError(
                f"The {name} of a fusedact call has been modified by an inplace operation, and backward needs it. "
                "Write x = x + y in place of x += y"
            )
    return saved


def is_compiled_autograd(ctx: Context) -> bool:
    """It passes a stand-in for the context."""
    return not isinstance(ctx, torch.autograd.function.BackwardCFunction)


def _staleness(tensor: Tensor) -> Callable[[Tensor], bool]:
    """Tells whether what a hook gives back for this tensor is its own memory, and has been edited since."""
    was_edited, storage = compat.watch_for_edits(tensor), ref(tensor.untyped_storage())
    return lambda unpacked: was_edited() and compat.has_storage(unpacked) and unpacked.untyped_storage() is storage()


@cache
def _marker(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like the other saved tensors, so that hooks which compress them can take it too."""
    with torch.inference_mode(False), compat.modes_disabled():
        return torch.ones(_MARKER_SHAPE, dtype=dtype, device=device)
