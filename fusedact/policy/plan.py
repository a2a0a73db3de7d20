"""A decision with its planned forward and backward, made once for each problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from fusedact import compat
from fusedact.ir import RESULT
from fusedact.ir.backward import Named
from fusedact.ops.base import Argument, Backward, Forward, Halves, Item, Means, Problem, picker
from fusedact.ops.chunks import in_chunks
from fusedact.policy import cost, selection
from fusedact.policy.cache import Winner
from fusedact.policy.decision import Decision, kernel_target
from fusedact.policy.device import warn_once
from fusedact.policy.options import Call
from fusedact.triton_kernels.common.launch import Gpu, KernelFailure


class Plan:
    """How a fused problem runs, forward and backward."""

    route: str
    reason: str
    _forward: Callable[..., Sequence[Tensor]]
    _halves: Halves | None
    _backward: Backward

    def __init__(self, problem: Problem, decision: Decision, forced: bool) -> None:
        self.problem, self.forced = problem, forced
        self.saved = problem.op.saved(problem) if problem.training else []
        self.arguments = problem.op.arguments
        self.pick_saved = picker([*self.arguments, *problem.output_names], self.saved)
        gpu = kernel_target(problem.device, problem.activation, problem.training)
        self._settle(decision, gpu if isinstance(gpu, Gpu) and problem.result.numel else None)

    def _settle(self, decision: Decision, gpu: Gpu | None) -> None:
        """`gpu` is where Triton kernels run, if this plan may use any."""
        op, winner = self.problem.op, decision._tuned or Winner(decision.route)
        selectors = selection.selectors(winner)

        def planned(problem: Problem) -> Forward:
            if decision.route == "triton" and gpu is not None:
                return op.triton(problem, gpu, winner.choice)
            return op.library(problem, gpu, selectors)

        forward = planned(self.problem)
        if rows := cost.chunk_rows(self.problem, forward, gpu):
            forward = in_chunks(self.problem, rows, planned)
        self.route, self.reason = decision.route, f"{decision.reason}; runs as: {forward.description}"
        self._forward, self._halves = forward.run, forward.halves
        if self.problem.training:
            means = Means(decision.route, gpu, winner.choice, cost.LARGEST_BACKWARD_EPILOGUE, selectors)
            self._backward = op.backward(self.problem, means)

    def forward(self, *arguments: Argument) -> Sequence[Tensor]:
        try:
            return self._forward(*arguments)
        except KernelFailure as failure:
            self._give_up_triton(failure)
            return self._forward(*arguments)

    def first_half(self, *arguments: Argument) -> Named:
        return self._run_half(lambda halves: halves.first(*arguments))

    def last_half(self, hidden: Tensor, *arguments: Argument) -> Tensor:
        return self._run_half(lambda halves: halves.last(hidden, *arguments))

    def _run_half(self, run: Callable[[Halves], Item]) -> Item:
        """Only for a block that keeps a tensor of hidden size, whose forward has halves on every route."""
        assert self._halves is not None
        try:
            return run(self._halves)
        except KernelFailure as failure:
            self._give_up_triton(failure)
            return run(self._halves)

    def backward(self, saved: Named, dy: Tensor) -> Named:
        """The operands' gradients, which cannot be differentiated again."""
        with compat.autocast_disabled():  # kernels are planned for forward's dtypes, wherever backward is called
            try:
                return self._backward(saved, {RESULT: dy})
            except KernelFailure as failure:
                self._give_up_triton(failure)
                return self._backward(saved, {RESULT: dy})

    def _give_up_triton(self, failure: KernelFailure) -> None:
        """Go on with PyTorch's kernels. Routes save the same tensors, so this is sound even in backward."""
        tolerate(failure, forced=self.route == "triton" and (self.forced or self.problem.device.type == "cpu"))
        self._settle(Decision("library", str(failure)), None)

    @property
    def call(self) -> Call:
        return Call(self.problem.op.name, self.problem.activation.name, self.route, self.reason, self.problem)


def tolerate(failure: KernelFailure, forced: bool) -> None:
    """Warn once, or raise where Triton was asked for: by the route, or by interpreting kernels on a CPU."""
    if forced:
        raise RuntimeError(f"The forced route 'triton' cannot run: {failure}") from failure
    warn_once(str(failure))
