"""When a block in inference goes through its rows in chunks.

On a CPU, a narrow block's chunk should stay in the cache, yet have enough rows to repay the packing of the weights. Any
other chunk is only there to bound memory. It is so large that packing costs a CPU little, and that a GPU's launches are
hidden.
"""

from __future__ import annotations

import math

import torch

from fusedact.ir.layout import nbytes
from fusedact.ops.base import Problem
from fusedact.policy.gpu_rules import peak_rates
from fusedact.triton_kernels.common.launch import Gpu

CPU_CHUNK_BYTES, CPU_CHUNK_ROWS, CPU_WIDE_CHUNK_ROWS = 2**20, 512, 2048  # all for each thread
CPU_NARROW_WIDTH = 128
GPU_CHUNK_BYTES = 2**30
GPU_CHUNK_SECONDS = 80e-6  # for a Llama block at an H100's peak rate: each matmul ends in a half-empty wave of tiles
GPU_CHUNK_COST = 0.02  # the most that chunks may add to a block's time


def chunk_rows(problem: Problem, gpu: Gpu | None) -> int | None:
    """The most rows in one chunk, or None if the call should run whole."""
    work = problem.op.work(problem)
    if work.products < 2 or problem.training or not work.tail_bytes:
        return None
    rows = math.prod(problem.result.shape[:-1])
    row_bytes = int(work.tail_bytes) // rows
    if gpu is None:
        fewest = CPU_CHUNK_ROWS if problem.result.shape[-1] <= CPU_NARROW_WIDTH else CPU_WIDE_CHUNK_ROWS
        most = torch.get_num_threads() * max(fewest, CPU_CHUNK_BYTES // row_bytes)
        return most if problem.device.type == "cpu" and rows >= 2 * most else None
    most, peak = max(1, GPU_CHUNK_BYTES // row_bytes), peak_rates(problem, gpu)
    added = (
        2 * nbytes(problem.result) / peak.bytes + rows / most * GPU_CHUNK_SECONDS
    )  # a copy joins the chunks' results
    return most if rows >= 2 * most and added <= GPU_CHUNK_COST * work.flops / peak.flops else None
