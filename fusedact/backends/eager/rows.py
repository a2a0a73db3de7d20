"""The rows of a cross-entropy as PyTorch's ops, on so few at a time that their float32 copies stay in the cache."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fusedact.ir import Values
from fusedact.ir.backward import Named, summed, walk_back
from fusedact.ir.rows import Rows, RowStep, RowTask

# In logits. On a GPU there must be enough to hide the launches.
_CPU_PIECE_FOR_EACH_THREAD, _GPU_PIECE = 2**18, 2**25


def plan_rows(task: RowTask) -> RowStep:
    source = task.epilogue.source

    def run(rows: Rows, operands: Mapping[str, Tensor]) -> Named:
        z, gradients = rows.z, {}
        if rows.upstream is not None:
            gradients = {name: layout.empty(z.device).zero_() for name, layout in task.wanted.items()}
            gradients[source] = z if rows.overwrites else z.new_empty(z.shape)
        piece = _CPU_PIECE_FOR_EACH_THREAD * torch.get_num_threads() if z.is_cpu else _GPU_PIECE
        count = max(1, piece // z.shape[1])
        for start in range(0, len(z), count):
            part = slice(start, start + count)
            values = Values(task.epilogue, {**operands, source: z[part].float()})
            d_logits = _of_logits(task, values[task.epilogue.result], rows, part)
            if d_logits is not None:
                found = dict(walk_back(values, d_logits, gradients, {}))
                for name, gradient in summed(found.items(), task.wanted).items():
                    gradients[name] += gradient
                gradients[source][part] = found[source]
        return gradients

    return run


def _of_logits(task: RowTask, logits: Tensor, rows: Rows, part: slice) -> Tensor | None:
    """Write these rows' losses and return their logits' gradient, as far as either is asked for."""
    smoothing, classes = task.label_smoothing, logits.shape[1]
    target, (largest, log_sum) = rows.target[part, None], rows.statistics[part].split(1, dim=1)
    label = target.clamp(0, classes - 1)
    if rows.losses is not None:
        largest.copy_(logits.amax(1, keepdim=True))
    shifted = logits - largest
    if rows.losses is None:
        exponentials = shifted.exp_()
    else:
        expected = shifted.gather(1, label)
        if smoothing:
            expected = expected * (1 - smoothing) + shifted.mean(1, keepdim=True) * smoothing
        exponentials = shifted.exp_()
        log_sum.copy_(exponentials.sum(1, keepdim=True).log_())
        rows.losses[part, None] = torch.where(target == task.ignore_index, 0, log_sum - expected)
    if rows.upstream is None:
        return None
    upstream = rows.upstream[part, None]
    gradient = exponentials.mul_(upstream / log_sum.exp()).scatter_add_(1, label, upstream * (smoothing - 1))
    return gradient.sub_(upstream * (smoothing / classes)) if smoothing else gradient
