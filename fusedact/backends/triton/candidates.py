"""What runs on a GPU: our kernels on the Triton route, and the vendors' with one pass of ours on the library route."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from fusedact.backends import losses, norms, rms_norm
from fusedact.backends.candidate import TRITON, Candidate, Forward, Name
from fusedact.backends.triton import blocks, layers, lora
from fusedact.backends.triton.norms import KERNELS as NORM_KERNELS
from fusedact.backends.vendor import candidates as vendor
from fusedact.ops.base import Backward, Problem
from fusedact.ops.block import Block
from fusedact.ops.layer import Layer
from fusedact.ops.lora import Lora
from fusedact.ops.loss import Loss
from fusedact.ops.norm_base import Norm
from fusedact.ops.rms_norm import RMSNorm
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.pointwise import plan_pointwise
from fusedact.triton_kernels.common.tiling import KERNELS, RULES, TILES, Choice
from fusedact.triton_kernels.loss.rows import plan_rows
from fusedact.triton_kernels.norm import rms

_RMS = rms_norm.RMSKernels(rms.plan_forward, rms.plan_backward, plan_pointwise)


def forwards(problem: Problem, route: str, gpu: Gpu) -> Iterator[Candidate[Forward]]:
    """On the Triton route, the first is the tile rules' own pick. The others are planned only if they are asked for."""
    if isinstance(problem.op, Norm):  # no vendor's norm has an epilogue, so both routes do the same
        yield Candidate(Name(route, passes=TRITON), partial(norms.forward, NORM_KERNELS, problem.op, problem))
    elif isinstance(problem.op, Loss):
        yield losses.forward(problem.op, problem, Name(route, passes=TRITON), plan_rows)
    elif isinstance(problem.op, RMSNorm):
        if problem.op.width(problem.result.shape) <= rms.WIDEST_ROW:
            yield Candidate(Name(route, passes=TRITON), partial(rms_norm.forward, _RMS, problem.op, problem))
    elif route == "library":
        yield from vendor.forwards(problem, layers.ONE_PASS)
    else:
        for choice in _choices(problem, gpu):
            name = Name(route, choice.kernel, choice.block, passes=TRITON)
            yield Candidate(name, partial(_forward, problem, gpu, choice))


def backwards(problem: Problem, forward: Name, gpu: Gpu) -> Iterator[Candidate[Backward]]:
    op = problem.op
    if isinstance(op, Norm):
        yield Candidate(Name(forward.route, passes=TRITON), partial(norms.backward, NORM_KERNELS, op, problem))
    if isinstance(op, Loss):
        yield losses.backward(op, problem, Name(forward.route, passes=TRITON), plan_rows)
    if isinstance(op, RMSNorm):
        yield Candidate(Name(forward.route, passes=TRITON), partial(rms_norm.backward, _RMS, op, problem))
    yield from vendor.backwards(problem, layers.ONE_PASS)
    if forward.route == "triton" and isinstance(op, Layer):
        yield from layers.backwards(op, problem)
    if forward.route == "triton" and isinstance(op, Block):
        yield from blocks.backwards(op, problem, gpu, Choice(forward.kernel, forward.block))


def kernel(problem: Problem, gpu: Gpu, choice: Choice = RULES) -> Kernel | None:
    """Our kernel for the problem's first product, if we have one."""
    if isinstance(problem.op, Block):
        return blocks.kernel(problem.op, problem, gpu, choice)
    if isinstance(problem.op, Lora):
        return lora.kernel(problem.op, problem, gpu, choice)
    return layers.kernel(problem.op, problem, gpu, choice) if isinstance(problem.op, Layer) else None


def settled(problem: Problem, gpu: Gpu, name: Name) -> Choice:
    """The kernel and the tile that a candidate's name comes to, with what it leaves to the tile rules filled in."""
    choice = Choice(name.kernel, name.block)
    planned = kernel(problem, gpu, choice)
    if planned is None or not planned.tilings:
        return choice
    tiling, *_ = planned.tilings
    tile = tiling.m, tiling.n
    return Choice(tiling.kernel, tile if tile in KERNELS[tiling.kernel] else None)


def _choices(problem: Problem, gpu: Gpu) -> Iterator[Choice]:
    default = kernel(problem, gpu)
    if default is None:
        return
    yield RULES
    if problem.op.work(problem).kind == "depthwise":
        yield Choice(layers.GENERAL_DEPTHWISE)
    if not default.tilings:
        return
    for name, tiles in KERNELS.items():
        named = kernel(problem, gpu, Choice(name))
        if named is not None and named.tilings[0].kernel == name:  # or the tile rules have fallen back on another
            yield from (Choice(name, tile) for tile in dict.fromkeys([None, *tiles]))
    yield from (Choice(None, tile) for tile in TILES)


def _forward(problem: Problem, gpu: Gpu, choice: Choice) -> Forward:
    planned = kernel(problem, gpu, choice)
    assert planned is not None and isinstance(problem.op, Block | Layer | Lora)
    if isinstance(problem.op, Lora):
        return lora.forward(problem.op, problem, planned)
    if isinstance(problem.op, Block):
        return blocks.forward(problem.op, problem, gpu, planned)
    return layers.forward(problem.op, problem, planned)
