"""Why a chain ends where it does."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from torch.fx import Node


class MissKind(Enum):
    """Code compares the members. Each has the two sentences that reports print: what is wrong, and what to do."""

    READ_ELSEWHERE = (
        "the value before the activation is also read elsewhere",
        "A fused op returns only its last value. If the other reader is for logging or debugging, remove it.",
    )
    OPERAND_INSIDE = (
        "an intermediate value also serves as a weight or a residual",
        "Compute that operand from something other than this layer's result.",
    )
    SIDE_EFFECT = "a call in the middle of the chain could change its operands", "Move that call before the layer."
    STATISTICS_READ = "a call in the middle of the chain could read the norm's statistics", "Move it before the norm."
    SHAPE_READ = "the shape or dtype of an intermediate value is read", "Read it from the input or the result."
    SHARED_SUM = "the sum is written into a tensor that others can see", "Write `a = a + b` in place of `a += b`."
    SYNC_BATCH_NORM = (
        "SyncBatchNorm takes its statistics across processes, which no fused op does",
        "Use BatchNorm if one process's batch is large enough.",
    )
    TRACKED_INSTANCE_NORM = (
        "InstanceNorm keeps running statistics, which no fused op does for single samples",
        "Pass track_running_stats=False if the model does not need them.",
    )

    def __init__(self, what: str, advice: str) -> None:
        self.what, self.advice = what, advice


class Miss(NamedTuple):
    kind: MissKind
    node: Node  # what broke the chain
