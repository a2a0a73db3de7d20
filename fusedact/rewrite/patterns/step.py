"""The call that replaces a chain.

A step checks in each call that its fused op means what the original nodes meant. Where it does not, the step fuses
fewer stages or none, and runs the other nodes as they were. That also leaves bad input to PyTorch's own errors.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import Argument

from fusedact import compat
from fusedact.activations import resolve
from fusedact.checkpoints import as_in_forward
from fusedact.compat import PLAIN_TYPES
from fusedact.errors import ArgumentError
from fusedact.policy.chains import POINTWISE_COST, too_small_to_fuse, too_small_to_trace
from fusedact.policy.options import STATE, Call, log
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.capture.codegen import compile_nodes
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.parts import Draft, Operands, Part, is_dense
from fusedact.rewrite.patterns.rules import ExpressionPart

StepValues = Sequence[Any]  # those of `Step.arguments`, in one call

_SIZES = tuple, list, torch.Size
# A DTensor or a quantised weight must see the calls that its author expects.
PLAIN = frozenset([Tensor, nn.Parameter, type(None), bool, float, int, torch.dtype, *_SIZES, *compat.TRACING_TYPES])

observer: ContextVar[Callable[[Step, Callable[[], Tensor]], Tensor] | None] = ContextVar("observer", default=None)


def compute_dtype(input: Tensor) -> torch.dtype:
    """The dtype in which a layer runs on this input."""
    dtype = autocast_dtype(input) if compat.is_any_autocast_enabled() or type(input) is not Tensor else None
    return input.dtype if dtype is None or input.dtype == torch.float64 else dtype


def parts_with_positions(chain: Chain) -> list[tuple[Part, slice]]:
    """Each part, with where its arguments stand among the chain's."""
    found, start = [], len(chain.operands)
    for part in chain.parts:
        found.append((part, slice(start, start := start + len(part.arguments))))
    return found


class Attempt(NamedTuple):
    """One way to run a chain: its first stages in the fused op, and the rest as they were."""

    parts: list[tuple[Part, slice]]
    finishing: list[tuple[Part, slice]]
    operands: slice  # the values that go to the fused op
    rest: Callable[[StepValues], Tensor] | None


class Step(ABC):
    """Called with the values of `arguments(chain)`, of which `names` names the leading ones."""

    def __init__(self, chain: Chain) -> None:
        self.__name__ = f"fused_{chain.op}"
        self.op, self.activation = chain.op, chain.activation
        self.names = tuple(name for name, _ in chain.arguments)
        self.ends_plainly = not any(part.finishes for part in chain.parts)
        self._head, self._has_layers = tuple(chain.operands), bool(chain.layers)
        self._has_expression = any(isinstance(part, ExpressionPart) for part in (chain.middle, *chain.parts))
        self._original = compile_nodes(self.arguments(chain), chain.nodes)
        # A stage after the activation must never cost the layer what it could have fused without that stage.
        self._attempts = [
            self._attempt(chain, prefix)
            for prefix in chain.prefixes()
            if prefix.is_bare == chain.is_bare and prefix.activation == chain.activation
        ]

    @staticmethod
    def arguments(chain: Chain) -> list[Argument]:
        known = [argument for _, argument in chain.arguments]
        others = {source: None for node in chain.nodes for source in node.all_input_nodes}
        return known + [source for source in others if source not in known and source not in chain.nodes]

    @abstractmethod
    def draft(self, operands: Operands) -> Draft | None:
        """A call with the head's operands, or None where the fused op would mean something else."""

    @abstractmethod
    def call(self, operands: Operands) -> Tensor:
        """Run the fused op. It raises an ArgumentError, and does nothing else, for operands that it does not take."""

    def apply(self, operands: Operands, values: StepValues) -> Tensor:
        """`call`, where every stage of the chain is among the operands. A frozen step overrides this."""
        return self.call(operands)

    def _attempt(self, chain: Chain, prefix: Chain) -> Attempt:
        parts, left = parts_with_positions(prefix), chain.nodes[len(prefix.nodes) :]
        finishing = [(part, position) for part, position in parts if part.finishes]
        rest = compile_nodes([prefix.output, *self.arguments(chain)], left) if left else None
        return Attempt(parts, finishing, slice(len(prefix.arguments)), rest)

    def worthwhile(self, values: StepValues) -> Sequence[Attempt]:
        """The attempts that the policy expects to be faster than the original nodes, the best first."""
        input, weight = values[0], values[self._has_layers]
        if self._has_expression and (reason := too_small_to_trace(input, self.growth(values))):
            return self.decline(f"its activation {reason}")
        is_product = self._has_layers and type(weight) in PLAIN_TYPES and weight.ndim
        reason = too_small_to_fuse(input, weight.shape[0] if is_product else POINTWISE_COST)
        return self.decline(reason) if reason else self._attempts

    def growth(self, values: StepValues) -> float:
        """How many elements the first layer writes for each that it reads."""
        try:
            return self._growth(*values[:2]) if self._has_layers else 1
        except (AttributeError, IndexError, RuntimeError, ZeroDivisionError, ArgumentError):
            return math.inf  # bad operands: the other checks see to them

    def _growth(self, input: Tensor, weight: Tensor) -> float:
        return 1

    def decline(self, reason: str) -> Sequence[Attempt]:
        """No attempts. No op will see this call, so `record` learns of it here."""
        if STATE.logs:
            log(Call(self.op, resolve(self.activation).name, "unfused", reason, None))
        return ()

    def __call__(self, *values: Any) -> Tensor:
        if (observe := observer.get()) is not None:
            return observe(self, lambda: self._run(values))
        return self._run(values)

    def _run(self, values: StepValues) -> Tensor:
        for attempt in as_in_forward(self, self.worthwhile, values):
            try:
                output = self._fuse(attempt, values)
            except ArgumentError:  # as for a residual that enlarges the output
                continue
            if output is None:
                continue
            for part, position in attempt.finishing:
                output = part.finish(output, *values[position])
            return output if attempt.rest is None else attempt.rest((output, *values))
        return self._original(values)

    def _fuse(self, attempt: Attempt, values: StepValues) -> Tensor | None:
        operands = dict(zip(self._head, values))
        if not PLAIN.issuperset(map(type, values[attempt.operands])):
            return None
        if not is_dense(operands["input"]) or (draft := self.draft(operands)) is None:
            return None
        for part, position in attempt.parts:
            if not part.bind(draft, *values[position]):
                return None
        if draft.dtype != draft.fused_dtype:
            return None
        return self.apply(operands, values) if attempt.rest is None else self.call(operands)
