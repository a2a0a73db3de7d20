"""What a frozen model folds into its weights, which it packs, and how many images it takes at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedact.backends.vendor import packed
from fusedact.backends.vendor.packed import PACKED, PACKED_AS_CONVOLUTION, UNPACKED
from fusedact.ops.base import Problem
from fusedact.policy import cache
from fusedact.policy.device import STAND_INS
from fusedact.policy.options import STATE
from fusedact.policy.rule import Processor, this_processor

# glibc maps a tensor of 32 MiB afresh every time, and gives back a heap whose free end reaches twice that, as a few
# tensors of half the size can. The page faults then take several times as long as a 1x1 convolution.
LARGEST_REUSED_BYTES = 2**24 - 2**12


def should_fold(stage: str, weight: Tensor) -> bool:
    """Whether a stage that scales each channel by a constant goes into a copy of the weight."""
    if stage == "norm":
        return True
    if weight.dtype == torch.float16:  # a layer scale starts at 1e-5 or so, which would leave nothing of it
        return False
    return stage == "scale" or weight.is_cpu  # an output's scale is free in a GPU's kernel, and not worth a copy


def _may_pack() -> bool:
    if torch.is_autocast_enabled("cpu"):
        return False
    return STATE.route == "library" or (STATE.route == "auto" and "cpu" not in STAND_INS)


def packed_kernel(problem: Problem) -> str | None:
    """The kernel for which to pack the weight, if there is one: the tuned one, or else the default."""
    names = packed.kernels(problem) if _may_pack() else []
    if not names:
        return None
    if (tuned := cache.lookup(problem)) and tuned.frozen_kernel in (*names, UNPACKED):
        return None if tuned.frozen_kernel == UNPACKED else tuned.frozen_kernel
    return _packed_linear_kernel(problem) if PACKED_AS_CONVOLUTION in names else PACKED


def _packed_linear_kernel(problem: Problem) -> str | None:
    """A call into oneDNN costs more than a small matmul takes in all.

    See "raw oneDNN" in the benchmark's row "Tiny 2x16 to 16". With AVX2, oneDNN's matmul loses to MKL's on all but a
    few rows. Its convolution does not, but costs more to call, and is slow from a depth of 4096.
    """
    input, weight = problem.factors
    out_features, depth = weight.shape
    if input.numel * out_features < 2**20:
        return None
    if this_processor() is not Processor.AMD_AVX2 or weight.dtype != torch.float32 or weight.numel < 2**16:
        return PACKED
    if depth < 4096:
        return PACKED_AS_CONVOLUTION
    return PACKED if input.numel <= 128 * depth else None
