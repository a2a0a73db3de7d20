"""An eval-mode BatchNorm as a scale and a bias, in one launch where PyTorch's ops would take six."""

from __future__ import annotations

from fusedact.language import jit, tl
from fusedact.triton_kernels.common.launch import Launch, cdiv

BLOCK = 128


@jit
def fold_kernel(
    bias_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The bias, gain and offset may be None."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < channels
    scale = 1.0 / tl.sqrt_rn(tl.load(variance_ptr + offs, mask, 1.0).to(tl.float32) + eps)
    shift = -tl.load(mean_ptr + offs, mask).to(tl.float32)
    if gain_ptr is not None:
        scale *= tl.load(gain_ptr + offs, mask).to(tl.float32)
    if bias_ptr is not None:
        shift += tl.load(bias_ptr + offs, mask).to(tl.float32)
    shift *= scale
    if offset_ptr is not None:
        shift += tl.load(offset_ptr + offs, mask).to(tl.float32)
    tl.store(scale_ptr + offs, scale, mask)
    tl.store(shift_ptr + offs, shift, mask)


def plan_fold(channels: int, eps: float) -> Launch:
    return Launch(fold_kernel, (cdiv(channels, BLOCK),), channels, float(eps), BLOCK=BLOCK)
