"""A decision with its planned forward and backward, made once for each problem."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from fusedact import compat
from fusedact.backends.candidate import Candidate, Forward, Halves, Name
from fusedact.backends.chunks import in_chunks
from fusedact.backends.triton import candidates as triton
from fusedact.errors import KernelFailure
from fusedact.ir.backward import Named
from fusedact.ops.base import Argument, Backward, Item, Problem, picker
from fusedact.policy import ranking, trials
from fusedact.policy.checking import Postponed, forced_route, give_way, is_capturing
from fusedact.policy.chunking import chunk_rows
from fusedact.policy.decision import Decision, gpu_for
from fusedact.policy.options import Call


class Plan:
    """Runs the best of a problem's candidates, forward and backward, and moves on to the next if a kernel fails.

    Every candidate saves the same tensors, so that is sound even between a forward and its backward. A call that meets
    an unchecked kernel starts again after the check, so until its last launch it must leave its arguments as they were.
    """

    def __init__(self, problem: Problem, decision: Decision, forced: bool) -> None:
        self.problem = problem
        self.saved = problem.op.saved(problem) if problem.training else []
        self.copied = problem.op.copied(problem) if problem.training else []
        self.spent = problem.op.spent(problem)
        self._saved_shapes = {name: layout.shape for name, layout in problem.operands.items() if name in self.saved}
        self.arguments = problem.op.arguments
        originals = [f"original {name}" if name in self.copied else name for name in self.arguments]
        self.pick_saved = picker([*originals, *self.copied, *problem.output_names], self.saved)
        # A product's gradients are new tensors, and so is a sum. Any other may be the result's own, or a view of it.
        whole = [name for name, layout in problem.wanted.items() if layout.numel == problem.result.numel]
        of_epilogue = [name for name in problem.wanted if name not in problem.op.factors or not problem.op.has_products]
        self.may_share_gradients = len(of_epilogue) > 1 or any(name in whole for name in of_epilogue)
        self._decision, self._forced = decision, forced_route(decision.route, problem.device, is_forced=forced)
        self._gpu, self._tuned = gpu_for(problem), decision._tuned or Name(decision.route)
        self._recovering = threading.Lock()
        self._take_the_best()

    def _take_the_best(self) -> None:
        self.route, self._why = self._decision.route, self._decision.reason
        self._forwards = ranking.forwards(self.problem, self.route, self._gpu, self._tuned)
        self._take_forward(next(self._forwards))
        if self.problem.training:
            self._ranked_backwards = partial(
                ranking.backwards, forward=self.forward_name, gpu=self._gpu, forced=self._forced == "triton"
            )
            self._backwards = self._ranked_backwards(self.problem, tuned=self._tuned)
            self._take_backward(next(self._backwards))

    def _take_forward(self, candidate: Candidate[Forward]) -> None:
        def for_chunk(chunk: Problem) -> Forward:
            chunks.append(chunk)
            return self._forward_for(chunk, candidate.name, self._tuned)

        chunks: list[Problem] = []
        forward = candidate.plan()
        if not forward.hidden_on_chip and (rows := chunk_rows(self.problem, self._gpu)):
            forward = in_chunks(self.problem, rows, for_chunk)
        self.forward_name, self.reason = candidate.name, f"{self._why}; runs as: {forward.description}"
        self._forward, self._halves, self._parts = forward.run, forward.halves, chunks or [self.problem]

    def _take_backward(self, candidate: Candidate[Backward]) -> None:
        self.backward_name, self._backward = candidate.name, candidate.plan()

    def _forward_for(self, smaller: Problem, name: Name, tuned: Name) -> Forward:
        """The candidate of this name, or the nearest to it, for a chunk or a check."""
        return next(ranking.forwards(smaller, name.route, self._gpu, tuned._replace(passes=name.passes))).plan()

    def _forward_to_check(self, smaller: Problem) -> Forward:
        """With this problem's kernel and tile, which the rules might not pick for a smaller one."""
        name, tuned = self.forward_name, self._tuned
        if self._gpu is not None and name.route == "triton":
            kernel, tile = triton.settled(self._parts[0], self._gpu, name)
            tuned = tuned._replace(kernel=kernel, block=tile)
        return self._forward_for(smaller, name, tuned)

    def _backward_to_check(self, smaller: Problem) -> Backward:
        tuned = self._tuned._replace(gradient_kernel=self.backward_name.gradient_kernel)
        return next(self._ranked_backwards(smaller, tuned=tuned)).plan()

    def forward(self, *arguments: Argument) -> Sequence[Tensor]:
        while True:
            run = self._forward
            try:
                return run(*arguments)
            except KernelFailure as failure:
                self._recover_forward(run, failure)

    def first_half(self, *arguments: Argument) -> Named:
        return self._run_half(lambda halves: halves.first(*arguments))

    def last_half(self, hidden: Tensor, *arguments: Argument) -> Tensor:
        return self._run_half(lambda halves: halves.last(hidden, *arguments))

    def _run_half(self, run: Callable[[Halves], Item]) -> Item:
        """Only for a block that keeps a tensor of hidden size, whose forward has halves in every candidate."""
        while True:
            whole, halves = self._forward, self._halves
            assert halves is not None
            try:
                return run(halves)
            except KernelFailure as failure:
                self._recover_forward(whole, failure)

    def backward(self, saved: Named, grads: Named) -> Named:
        """From the results' gradients to the operands', which cannot be differentiated again."""
        for name, shape in self._saved_shapes.items():
            if saved[name].shape != shape:  # as after an assignment to `.data`. A kernel would read past its end
                op, now = self.problem.op.name, tuple(saved[name].shape)
                raise RuntimeError(f"{op}: {name} had the shape {shape} in forward, but now has {now}")
        with compat.autocast_disabled():  # kernels are planned for forward's dtypes, wherever backward is called
            while True:
                run = self._backward
                try:
                    return run(saved, dict(grads))
                except KernelFailure as failure:
                    self._recover_backward(run, failure, saved, grads)

    def _recover_forward(self, failed: Callable[..., Sequence[Tensor]], failure: KernelFailure) -> None:
        with self._recovering:
            if failed is not self._forward:  # another thread has moved on already
                return
            checks = trials.of_forward(self._parts, self._forward_to_check)
            if cause := give_way(failure, self.problem.op.name, self.problem.activation, checks, self._forced):
                self.route, self._why = "library", str(cause)
                self._take_forward(next(self._forwards))
                if isinstance(cause, Postponed):
                    self._forward = partial(self._while_capturing, self._forward, self.forward)

    def _recover_backward(self, failed: Backward, failure: KernelFailure, saved: Named, grads: Named) -> None:
        with self._recovering:
            if failed is not self._backward:
                return
            checks = trials.of_backward(self.problem, self._backward_to_check, saved, grads)
            if cause := give_way(failure, self.problem.op.name, self.problem.activation, checks, self._forced):
                self._take_backward(next(self._backwards))
                if isinstance(cause, Postponed):
                    self._backward = partial(self._while_capturing, self._backward, self.backward)

    def _while_capturing(self, run: Callable[..., Item], afterwards: Callable[..., Item], *arguments: Argument) -> Item:
        if is_capturing(self.problem.device):
            return run(*arguments)
        with self._recovering:
            self._take_the_best()
        return afterwards(*arguments)

    @property
    def call(self) -> Call:
        return Call(self.problem.op.name, self.problem.activation.name, self.route, self.reason, self.problem)
