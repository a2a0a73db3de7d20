"""The kernels with which a GPU runs backends/norms.py."""

from __future__ import annotations

import torch

from fusedact.backends.norms import NormKernels
from fusedact.ir.layout import Layout
from fusedact.triton_kernels.common.binding import Binding
from fusedact.triton_kernels.common.pointwise import plan_pointwise
from fusedact.triton_kernels.norm.statistics import Pooling, plan_pooling, plan_statistics


def _pooling(
    summing: Binding, statistics: Layout, pool: int, count: int, weight: Layout | None, dtype: torch.dtype
) -> Pooling:
    """It also adds up the pass's partial sums, which saves two launches."""
    return plan_pooling(summing.leave_stacked(2), statistics, pool, count, weight, dtype)


KERNELS = NormKernels(plan_pointwise, plan_statistics, _pooling, "pointwise kernel")
