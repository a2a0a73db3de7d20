"""`F.cross_entropy` in traced code, with the casts and reshapes that only it reads."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusedact.checkpoints import as_in_forward
from fusedact.policy.chains import POINTWISE_COST, too_small_to_fuse
from fusedact.rewrite.capture.operations import arguments
from fusedact.rewrite.loss.calls import with_fused_loss
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.nodes import operation
from fusedact.rewrite.patterns.parts import Draft, Operands
from fusedact.rewrite.patterns.step import Step, StepValues

_ON_THE_WAY = {"float", "to", "contiguous", "view", "reshape", "flatten"}


def loss_at(loss: Node) -> Chain | None:
    """The longest chain that ends in this node."""
    if loss.target is not F.cross_entropy or not isinstance(input := arguments(loss)["input"], Node):
        return None
    chain = Chain("cross_entropy", (loss,), {"input": input})
    while operation(input) in _ON_THE_WAY and input.args and isinstance(source := input.args[0], Node):
        longer = Chain(chain.op, (input, *chain.head), {"input": source})
        if len(input.users) > 1 or longer.obstacle():
            break
        chain, input = longer, source
    return chain


class LossStep(Step):
    """It runs the chain's own nodes on deferred logits, which know what the fused op takes."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        self._refusal = "the model overwrites its logits, which the fused loss would keep" if chain.edits else None

    def draft(self, operands: Operands) -> Draft | None:
        raise NotImplementedError

    def call(self, operands: Operands) -> Tensor:
        raise NotImplementedError

    def _run(self, values: StepValues) -> Tensor:
        if reason := self._refusal or as_in_forward(self, too_small_to_fuse, values[0], POINTWISE_COST):
            self.decline(reason)
            return self._original(values)
        return with_fused_loss(lambda *values: self._original(values), *values)
