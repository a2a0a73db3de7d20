"""Runs seeded random calls through the compiled kernels, forward and backward, against float64.

It prints a line of JSON for each call, whose "failure" is null if it passed, and exits with 1 if any failed.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from random import Random
from unittest import mock

import torch
from torch import Tensor

import fusedact
from fusedact.bench.accuracy import on_the_triton_route
from fusedact.language import TRITON_VERSION, tl
from fusedact.triton_kernels.common.launch import index_type
from tests.support.harness import exact_noise, reference, relocate
from tests.support.ptx import Fault, executed_for
from tests.support.ptx.cases import Verdict
from tests.support.ptx.context import TARGETS
from tests.support.ptx.problems import REPEATS, Problem, family_of, problem_of

Results = dict[str, Tensor]


def upstream(y: Tensor, kind: str) -> Tensor:
    rng = Random(y.numel())
    if kind == "expanded":
        return exact_noise([rng.choice([1, size]) for size in y.shape]).to(y.dtype).expand(y.shape)
    if kind == "like the output":
        return torch.empty_like(y).copy_(exact_noise(y.shape))
    order = rng.sample(range(y.dim()), y.dim())
    return torch.empty_permuted(y.shape, order, dtype=y.dtype).copy_(exact_noise(y.shape))


def evaluate(problem: Problem, fused: bool, dtype: torch.dtype | None = None) -> Results:
    tensors = {key: relocate(value, "cpu", dtype) for key, value in problem.arguments.items() if torch.is_tensor(value)}
    leaves = {key: t.requires_grad_() for key, t in tensors.items() if problem.training and key not in problem.frozen}
    y = (getattr(fusedact, problem.op) if fused else reference(problem.op))(**problem.arguments | tensors)
    results = {"output": y.detach()} | {key: tensor for key, tensor in tensors.items() if key.startswith("running")}
    if leaves:
        gradients = torch.autograd.grad(y, list(leaves.values()), upstream(y, problem.gradient), materialize_grads=True)
        results |= dict(zip(leaves, gradients))
    return results


@contextmanager
def settings_of(problem: Problem) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(on_the_triton_route(problem.choice))
        for name, module in list(sys.modules.items()) if problem.wide_indices else []:
            if name.startswith("fusedact") and vars(module).get("index_type") is index_type:
                stack.enter_context(mock.patch.object(module, "index_type", lambda *extents: tl.int64))
        yield


def errors(got: Tensor, exact: Tensor) -> Tensor:
    """In norm and at the worst element, relative to the exact result."""
    error = got.double() - exact
    return torch.stack([error.norm() / (exact.norm() + 1e-30), error.abs().max() / (exact.abs().max() + 1e-30)])


def check(problem: Problem) -> str | None:
    """Four roundings in norm and eight for an element, or else twice the error of PyTorch in the same dtypes."""
    with settings_of(problem):
        first, second = evaluate(problem, True), evaluate(problem, True)
    exact, eager = evaluate(problem, False, torch.float64), None
    rounding = max(torch.finfo(t.dtype).eps / 2 for t in problem.arguments.values() if torch.is_tensor(t))
    rounding = max(rounding, 2**-21)  # sums of float32 add many roundings
    for name, got in first.items():
        error, allowed = errors(got, exact[name]), torch.tensor([4.0, 8.0]).double() * rounding
        if not (error <= allowed).all():
            eager = eager or evaluate(problem, False)
            if not (error <= allowed + 2 * errors(eager[name], exact[name])).all():
                return f"{name} of {got.numel()} is off by {error[0]:.1e}, and one element by {error[1]:.1e}"
        if not torch.equal(got, second[name]):
            return f"{name} differs between two runs"
    return None


def verdict(problem: Problem, target: str, seed: int = 0) -> Verdict:
    with executed_for(target, problem.multiprocessors, seed) as launches:
        try:
            failure = check(problem)
        except (Fault, Exception) as error:
            failure = f"{type(error).__name__}: {error}"
    return Verdict.of(failure or (None if launches else "no kernel ran"), launches)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.support.ptx.sweep", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    arguments, results = parser.parse_args(), []
    for seed, repeat in itertools.product(range(arguments.start, arguments.stop), range(REPEATS)):
        results.append(verdict(problem_of(seed, repeat), arguments.target, seed + repeat))
        call = {"seed": seed, "repeat": repeat, "family": family_of(seed), "target": arguments.target}
        print(json.dumps(results[-1]._asdict() | call | {"triton": TRITON_VERSION}), flush=True)
    failures = sum(result.failure is not None for result in results)
    kernels = {digest for result in results for digest in result.digests}
    print(f"{failures} of {len(results)} calls failed. They ran {len(kernels)} distinct kernels.", file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
