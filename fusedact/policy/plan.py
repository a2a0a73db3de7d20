"""A decision with its planned forward and backward, made once for each problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from fusedact import compat
from fusedact.backends.candidate import Candidate, Forward, Halves, Winner
from fusedact.backends.chunks import in_chunks
from fusedact.ir.backward import Named
from fusedact.ops.base import Argument, Backward, Item, Problem, picker
from fusedact.policy import ranking
from fusedact.policy.chunking import chunk_rows
from fusedact.policy.decision import Decision, gpu_for
from fusedact.policy.device import warn_once
from fusedact.policy.options import Call
from fusedact.triton_kernels.common.launch import KernelFailure


class Plan:
    """Runs the best of a problem's candidates, forward and backward, and moves on to the next if a kernel fails.

    Every candidate saves the same tensors, so that is sound even between a forward and its backward.
    """

    def __init__(self, problem: Problem, decision: Decision, forced: bool) -> None:
        self.problem, self.route, self._why = problem, decision.route, decision.reason
        self.saved = problem.op.saved(problem) if problem.training else []
        self.copied = problem.op.copied(problem) if problem.training else []
        self.arguments = problem.op.arguments
        originals = [f"original {name}" if name in self.copied else name for name in self.arguments]
        self.pick_saved = picker([*originals, *self.copied, *problem.output_names], self.saved)
        # A product's gradients are new tensors, and so is a sum. Any other may be the result's own, or a view of it.
        whole = [name for name, layout in problem.wanted.items() if layout.numel == problem.result.numel]
        of_epilogue = [name for name in problem.wanted if name not in problem.op.factors or not problem.op.has_products]
        self.may_share_gradients = len(of_epilogue) > 1 or any(name in whole for name in of_epilogue)
        # Triton was asked for, by the route or by interpreting kernels on a CPU.
        self.forced = self.route == "triton" and (forced or problem.device.type == "cpu")
        self._gpu, self._tuned = gpu_for(problem), decision._tuned or Winner(decision.route)

        self._forwards = ranking.forwards(problem, self.route, self._gpu, self._tuned)
        self._take_forward(next(self._forwards))
        if problem.training:
            self._backwards = ranking.backwards(problem, self.forward_name, self._gpu, self._tuned, forced=self.forced)
            self._take_backward(next(self._backwards))

    def _take_forward(self, candidate: Candidate[Forward]) -> None:
        def for_chunk(chunk: Problem) -> Forward:
            name = candidate.name
            ranked = ranking.forwards(chunk, name.route, self._gpu, self._tuned._replace(passes=name.passes))
            return next(ranked).plan()

        forward = candidate.plan()
        if not forward.hidden_on_chip and (rows := chunk_rows(self.problem, self._gpu)):
            forward = in_chunks(self.problem, rows, for_chunk)
        self.forward_name, self.reason = candidate.name, f"{self._why}; runs as: {forward.description}"
        self._forward, self._halves = forward.run, forward.halves

    def _take_backward(self, candidate: Candidate[Backward]) -> None:
        self.backward_name, self._backward = candidate.name, candidate.plan()

    def forward(self, *arguments: Argument) -> Sequence[Tensor]:
        while True:
            try:
                return self._forward(*arguments)
            except KernelFailure as failure:
                self._replace_forward(failure)

    def first_half(self, *arguments: Argument) -> Named:
        return self._run_half(lambda halves: halves.first(*arguments))

    def last_half(self, hidden: Tensor, *arguments: Argument) -> Tensor:
        return self._run_half(lambda halves: halves.last(hidden, *arguments))

    def _run_half(self, run: Callable[[Halves], Item]) -> Item:
        """Only for a block that keeps a tensor of hidden size, whose forward has halves in every candidate."""
        while True:
            assert self._halves is not None
            try:
                return run(self._halves)
            except KernelFailure as failure:
                self._replace_forward(failure)

    def _replace_forward(self, failure: KernelFailure) -> None:
        tolerate(failure, self.forced)
        self.route, self._why = "library", str(failure)
        self._take_forward(next(self._forwards))

    def backward(self, saved: Named, grads: Named) -> Named:
        """From the results' gradients to the operands', which cannot be differentiated again."""
        with compat.autocast_disabled():  # kernels are planned for forward's dtypes, wherever backward is called
            while True:
                try:
                    return self._backward(saved, dict(grads))
                except KernelFailure as failure:
                    tolerate(failure, self.forced)
                    self._take_backward(next(self._backwards))

    @property
    def call(self) -> Call:
        return Call(self.problem.op.name, self.problem.activation.name, self.route, self.reason, self.problem)


def tolerate(failure: KernelFailure, forced: bool) -> None:
    """Warn once, or raise where Triton was asked for."""
    if forced:
        raise RuntimeError(f"The forced route 'triton' cannot run: {failure}") from failure
    warn_once(str(failure))
