"""A cross-entropy around any back end's row step. A head's products are the vendor's, over chunks of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from fusedact import compat
from fusedact.backends.candidate import Candidate, Forward, Name
from fusedact.ir import RESULT, Operand
from fusedact.ir.backward import Named
from fusedact.ir.layout import conform
from fusedact.ir.rows import RowPlanner, Rows, RowStep, RowTask
from fusedact.ops.base import Backward, Problem
from fusedact.ops.loss import STATISTICS, LinearCrossEntropy, Loss, accumulator
from fusedact.ops.matmul import LINEAR_OP, as_matrix

# The rows in a chunk. With fewer, reading the weight and its gradient again makes the head slower than eager's.
CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 256, 2048
CHUNK_BYTES = 2**24  # a head with few classes takes more rows

# Forward cannot know a loss scale, and most probabilities are below float16's normal numbers. So it has its own.
_FLOAT16_LOSS_SCALE = 2.0**8
_CLASSES_AT_A_TIME = 2048  # where a part of the weight's gradient needs a copy in another dtype


def forward(op: Loss, problem: Problem, name: Name, plan_rows: RowPlanner) -> Candidate[Forward]:
    plan = _head_forward if isinstance(op, LinearCrossEntropy) else _logits_forward
    return Candidate(name, partial(plan, op, problem, name, plan_rows))  # type: ignore[arg-type]


def backward(op: Loss, problem: Problem, name: Name, plan_rows: RowPlanner) -> Candidate[Backward]:
    plan = _head_backward if isinstance(op, LinearCrossEntropy) else _logits_backward
    return Candidate(name, partial(plan, op, problem, plan_rows))  # type: ignore[arg-type]


def _checked_labels(op: Loss, target: Tensor, classes: int) -> Tensor:
    """As a vector. As in PyTorch, a GPU reports a bad one when it gets there, so that the host need not wait."""
    target = target.reshape(-1).contiguous()
    valid = (target == target.clamp(0, classes - 1)) | (target == op.ignore_index)
    rule = f"each label must be from 0 to {classes - 1}, or be the ignore_index, {op.ignore_index}"
    if not target.is_cpu:
        compat.assert_async(valid.all(), f"{op.name}: {rule}")
    elif not valid.all():
        raise IndexError(f"{op.name}: Target {target[~valid][0]} is out of bounds: {rule}")
    return target


def _reduced(op: Loss, problem: Problem, losses: Tensor, target: Tensor) -> Tensor:
    if op.reduction == "none":
        return conform(losses.view(problem.result.shape), problem.result)
    return losses.sum() / (target != op.ignore_index).sum() if op.reduction == "mean" else losses.sum()


def _logits_step(op: Loss, plan_rows: RowPlanner) -> RowStep:
    return plan_rows(RowTask(op.epilogue, {}, op.ignore_index, op.label_smoothing))


def _logits_forward(op: Loss, problem: Problem, name: Name, plan_rows: RowPlanner) -> Forward:
    step = _logits_step(op, plan_rows)

    def run(input: Tensor, target: Tensor) -> Sequence[Tensor]:
        labels = _checked_labels(op, target, input.shape[-1])
        losses, statistics = (input.new_empty(size, dtype=torch.float32) for size in (len(labels), (*target.shape, 2)))
        step(Rows(as_matrix(input), labels, statistics.view(-1, 2), losses), {})
        loss = _reduced(op, problem, losses, labels)
        return [loss, statistics] if problem.training else [loss]

    return Forward(run, f"one {name.passes} step over the rows", passes=1)


def _logits_backward(op: Loss, problem: Problem, plan_rows: RowPlanner) -> Backward:
    step = _logits_step(op, plan_rows)

    def run(saved: Named, grads: Named) -> Named:
        input, target, statistics = saved["input"], saved["target"], saved[STATISTICS].reshape(-1, 2).contiguous()
        upstream = op.upstream(grads[RESULT], target)
        rows = Rows(as_matrix(input), target.reshape(-1).contiguous(), statistics, None, upstream)
        return {"input": step(rows, {})["input"].reshape(input.shape)}

    return run


class _Head:
    """One sweep over a head's chunks, each of which reuses one buffer for its logits and then for their gradient."""

    def __init__(self, op: Loss, problem: Problem, plan_rows: RowPlanner) -> None:
        self.device, self.logits, epilogue = problem.device, op.logits_layout(problem), problem.epilogue
        self.accumulators = {name: accumulator(name, layout) for name, layout in problem.wanted.items()}
        self.adds_bias = LINEAR_OP.starts_with_bias(epilogue.stages, problem.operands)
        self.epilogue = epilogue.after(1) if self.adds_bias else epilogue
        wanted = {name: layout for name, layout in self.accumulators.items() if name in self.epilogue.operands}
        self.step = plan_rows(RowTask(self.epilogue, wanted, op.ignore_index, op.label_smoothing))
        fewest = CPU_CHUNK_ROWS if problem.device.type == "cpu" else GPU_CHUNK_ROWS
        chunk_bytes = fewest * self.logits.shape[1] * problem.dtype.itemsize
        self.chunk_rows = fewest * max(1, CHUNK_BYTES // chunk_bytes)

    @property
    def chunks(self) -> list[slice]:
        return [slice(start, start + self.chunk_rows) for start in range(0, self.logits.shape[0], self.chunk_rows)]

    def sweep(self, operands: Named, labels: Tensor, upstream: Tensor | None, unit: float = 1) -> tuple[Tensor, Named]:
        """Each row's loss. With the losses' gradients, which are multiples of `unit`, the operands' gradients too."""
        input, weight = as_matrix(operands["input"]), operands["weight"]
        bias = operands["bias"].to(input.dtype) if self.adds_bias else None
        accumulators = {} if upstream is None else self.accumulators
        gradients = {name: layout.empty(self.device).zero_() for name, layout in accumulators.items()}
        losses = input.new_empty(len(input), dtype=torch.float32)
        buffer = input.new_empty(min(self.chunk_rows, len(input)), len(weight))
        statistics = losses.new_empty(len(buffer), 2)
        for chunk in self.chunks:
            x = input[chunk]
            z = buffer[: len(x)]
            torch.mm(x, weight.mT, out=z) if bias is None else torch.addmm(bias, x, weight.mT, out=z)
            d_losses = None if upstream is None else upstream[chunk]
            found = self.step(Rows(z, labels[chunk], statistics[: len(x)], losses[chunk], d_losses, True), operands)
            if upstream is None:
                continue
            dz = found.pop(self.epilogue.source)
            if "input" in gradients:
                as_matrix(gradients["input"])[chunk].addmm_(dz, weight, beta=0, alpha=1 / unit)
            if "weight" in gradients:
                _add_product(gradients["weight"], dz.mT, x, 1 / unit)
            if bias is not None and "bias" in gradients:
                found["bias"] = dz.sum(0, dtype=torch.float32)
            for name, gradient in found.items():
                gradients[name].add_(gradient, alpha=1 / unit)
        return losses, gradients


def _head_forward(op: LinearCrossEntropy, problem: Problem, name: Name, plan_rows: RowPlanner) -> Forward:
    head, early = _Head(op, problem, plan_rows), op.early_gradients(problem.wanted)
    is_half = problem.dtype == torch.float16
    unit = _FLOAT16_LOSS_SCALE if is_half else 1.0
    # A large scale in the epilogue does what the loss scale is for, and the two together could overflow.
    scales = [name for name in ("scale", "output_scale") if name in problem.operands and is_half]

    def run(*arguments: Operand) -> Sequence[Tensor]:
        operands = op.named(arguments)
        labels = _checked_labels(op, operands["target"], len(operands["weight"]))
        if not early:
            return [_reduced(op, problem, head.sweep(operands, labels, None)[0], labels)]
        upstream = (labels != op.ignore_index).float().mul_(unit)
        slopes = [operands[name].abs().amax().float().clamp(1, unit) for name in scales]
        for slope in slopes:
            upstream /= slope
        losses, gradients = head.sweep(operands, labels, upstream, unit)
        for slope in slopes:
            for gradient in gradients.values():
                gradient *= slope
        return [_reduced(op, problem, losses, labels), *[gradients[name] for name in early]]

    steps = f"PyTorch's matmul and one {name.passes} step over the rows"
    return Forward(run, f"chunks of up to {head.chunk_rows} rows, each by {steps}", passes=1)


def _head_backward(op: LinearCrossEntropy, problem: Problem, plan_rows: RowPlanner) -> Backward:
    head, early, wanted = _Head(op, problem, plan_rows), op.early_gradients(problem.wanted), problem.wanted

    def scale_early_gradients(saved: Named, dy: Tensor) -> Named:
        target = saved["target"]
        gradients = {name: saved.pop(output).detach().contiguous() for name, output in early.items()}
        if "input" in gradients:
            upstream = op.upstream(dy, target)
            for chunk in head.chunks:  # a CPU multiplies 16 bits by float32 through a copy
                as_matrix(gradients["input"])[chunk].mul_(upstream[chunk, None])
        if sums := [gradient for name, gradient in gradients.items() if name != "input"]:
            count = (target != op.ignore_index).sum()
            common = torch.where(count > 0, dy / count if op.reduction == "mean" else dy, 0)
            for gradient in sums:
                gradient.mul_(common)
        return gradients

    def run(saved: Named, grads: Named) -> Named:
        dy, target = grads[RESULT], saved["target"]
        if early:
            gradients = scale_early_gradients(saved, dy)
        else:
            _, gradients = head.sweep(saved, target.reshape(-1).contiguous(), op.upstream(dy, target))
        return {name: gradients.pop(name).to(layout.dtype) for name, layout in wanted.items()}

    return run


def _add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float) -> None:
    """`total += alpha * a @ b`, where `total` is float32 and the factors may have 16 bits."""
    if a.dtype == total.dtype:
        total.addmm_(a, b, alpha=alpha)
    elif _multiplies_into_float32(a.device, a.dtype):
        torch.addmm(total, a, b, out_dtype=total.dtype, alpha=alpha, out=total)
    else:
        dtype = torch.float32 if a.dtype == torch.float16 else a.dtype  # float16 could overflow
        b = b.to(dtype)
        for part, rows in zip(total.split(_CLASSES_AT_A_TIME), a.split(_CLASSES_AT_A_TIME)):
            with compat.autocast_disabled():
                part.add_(rows.to(dtype) @ b, alpha=alpha)


@cache
def _multiplies_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """That depends on the card, its library and the release of PyTorch. Meta tensors stand for a card that does."""
    if device.type != "cuda":
        return device.type == "meta"
    factor = torch.zeros(8, 8, dtype=dtype, device=device)
    total = factor.float()
    try:
        torch.addmm(total, factor, factor, out_dtype=total.dtype, out=total)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
