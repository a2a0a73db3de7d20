"""What runs on a CPU's vector kernels: the vendors' products with one pass of ours, norms and some convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from fusedact.backends import losses, norms, rms_norm
from fusedact.backends.candidate import VECTOR, Candidate, Forward, Name
from fusedact.backends.cpu import depthwise, one_tap, target
from fusedact.backends.cpu.language import can_lower
from fusedact.backends.cpu.norms import KERNELS as NORM_KERNELS
from fusedact.backends.cpu.pointwise import VectorPass, merged_axes
from fusedact.backends.cpu.rms_norm import KERNELS as RMS_KERNELS
from fusedact.backends.cpu.rows import plan_rows
from fusedact.backends.problem import VendorProblem
from fusedact.backends.rendered import OnePass
from fusedact.backends.vendor import candidates as vendor
from fusedact.backends.vendor import layers
from fusedact.backends.vendor.kernels import product_of
from fusedact.ops.base import Backward, Problem
from fusedact.ops.block import Block
from fusedact.ops.convolution import Convolution
from fusedact.ops.loss import Loss
from fusedact.ops.norm_base import Norm
from fusedact.ops.rms_norm import RMSNorm

ONE_PASS = OnePass(VECTOR, "then one vector pass", VectorPass)

_NAME = Name("library", passes=VECTOR)


def can_run(problem: Problem) -> bool:
    op, activation = problem.op, problem.activation
    if problem.device.type != "cpu" or isinstance(target.HOST, str) or not problem.result.numel:
        return False
    if (isinstance(op, RMSNorm) and op.axes > 1) or activation.lacks_kernel(problem.training):
        return False
    definition, params = activation.definition, len(activation.values)
    if not definition.digest or definition.derive:  # its Triton functions are all ours
        return True
    has_backward = not problem.training or can_lower(definition.backward, 2 + params)
    return can_lower(definition.forward, 1 + params) and has_backward


def forwards(problem: Problem) -> Iterator[Candidate[Forward]]:
    op = problem.op
    if isinstance(op, Norm):
        yield Candidate(_NAME, partial(norms.forward, NORM_KERNELS, op, problem))
    elif isinstance(op, RMSNorm):
        yield Candidate(_NAME, partial(rms_norm.forward, RMS_KERNELS, op, problem))
    elif isinstance(op, Loss):
        yield losses.forward(op, problem, _NAME, plan_rows)
    elif isinstance(op, Convolution) and (product := depthwise_product(problem)):
        kernel = depthwise.forward(product, op.is_channels_last(problem.device, *problem.factors))
        yield from layers.forwards(op, problem, ONE_PASS, own={VECTOR: kernel})
    elif isinstance(op, Convolution) and (product := one_tap_product(problem)):
        yield from layers.forwards(op, problem, ONE_PASS, own={VECTOR: one_tap.forward(product)})
    else:
        yield from vendor.forwards(problem, ONE_PASS)


def backwards(problem: Problem) -> Iterator[Candidate[Backward]]:
    op = problem.op
    if isinstance(op, Norm):
        yield Candidate(_NAME, partial(norms.backward, NORM_KERNELS, op, problem))
    elif isinstance(op, RMSNorm):
        yield Candidate(_NAME, partial(rms_norm.backward, RMS_KERNELS, op, problem))
    elif isinstance(op, Loss):
        yield losses.backward(op, problem, _NAME, plan_rows)
    elif isinstance(op, Convolution) and needs_both_gradients(problem) and (product := depthwise_product(problem)):
        gradients = depthwise.gradients(product, op.is_channels_last(problem.device, *problem.factors))
        yield from layers.backwards(op, problem, ONE_PASS, own={VECTOR: gradients})
    elif isinstance(op, Convolution) and (product := one_tap_product(problem)):
        yield from layers.backwards(op, problem, ONE_PASS, own={VECTOR: one_tap.gradients(product)})
    else:
        yield from vendor.backwards(problem, ONE_PASS)


def depthwise_product(problem: Problem) -> VendorProblem | None:
    """If our kernels can run it."""
    product = product_of(problem.op, problem) if isinstance(problem.op, Convolution) else None
    return product if product and depthwise.can_run(product) else None


def one_tap_product(problem: Problem) -> VendorProblem | None:
    """If it is a 1x1 convolution whose results PyTorch makes contiguous."""
    op = problem.op
    if not isinstance(op, Convolution) or (product := product_of(op, problem)) is None or not product.is_one_tap:
        return None
    return None if op.is_channels_last(problem.device, *problem.factors) else product


def needs_both_gradients(problem: Problem) -> bool:
    return all(name in problem.wanted for name in problem.op.factors)


def row_length(problem: Problem) -> int:
    """The elements in the innermost loop of its passes."""
    op, result = problem.op, problem.result
    if isinstance(op, Block):
        return row_length(op.activated_gate(problem))
    if isinstance(op, Loss):
        return op.logits_layout(problem).shape[-1]
    if isinstance(op, RMSNorm):
        return result.shape[-1]
    layouts = [op.aligned(problem.operands[name]) for name in problem.epilogue.operands]
    if isinstance(op, Norm):
        layouts.append(op.statistics_layout(result))
    return merged_axes(result, [result, *layouts])[-1].size
