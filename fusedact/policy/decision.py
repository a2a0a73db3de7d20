"""should_fuse: first which routes can run, then which of those is fastest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fusedact.activations import Activation, ActivationLike, resolve
from fusedact.ir.layout import Layout
from fusedact.ops.base import FUSED_DTYPES, Problem
from fusedact.policy import cache, ranking
from fusedact.policy.device import STAND_INS, describe
from fusedact.policy.options import ROUTES, STATE, check_route
from fusedact.triton_kernels.common.launch import Gpu


@dataclass(frozen=True)
class Decision:
    """What `should_fuse` returns: a `route`, and the `reason` for it. It is true unless the route is "unfused".

    Example:
        >>> decision = fusedact.should_fuse(2, "relu")
        >>> bool(decision), decision.route
        (False, 'unfused')
    """

    route: str
    reason: str
    _tuned: cache.Name | None = field(default=None, repr=False)  # the kernels and the tile that tuning found

    def __bool__(self) -> bool:
        return self.route != "unfused"


def should_fuse(gradient_depth: int, activation: ActivationLike, problem: Problem | None = None) -> Decision:
    """Whether a call with this activation is fused, and on which route. The ops decide by the same rules.

    Args:
        gradient_depth: 0 is inference, 1 is training, and 2 is a backward pass that is itself differentiated.
        activation: A name, an `Activation`, a `torch.nn` activation module, or None.
        problem: The `problem` of a recorded call, which holds its shapes. Without one, no route can be picked, and a
            decision to fuse has the route that `options` has set, which by default is "auto".

    Raises:
        TypeError: `gradient_depth` is not an integer, or `problem` is not from a recorded call.
        ValueError: `gradient_depth` is negative, or the activation is unknown.
        RuntimeError: A forced route cannot run the problem.

    Example:
        >>> bool(fusedact.should_fuse(1, "gelu"))
        True
        >>> with fusedact.record() as calls:
        ...     y = fusedact.linear(torch.ones(2, 2), torch.ones(2, 2))
        >>> fusedact.should_fuse(0, "gelu", calls[0].problem).route  # so small a call would not gain
        'unfused'
    """
    if not isinstance(gradient_depth, int) or isinstance(gradient_depth, bool):
        raise TypeError(f"gradient_depth must be an integer, got {gradient_depth!r}")
    if gradient_depth < 0:
        raise ValueError(f"gradient_depth must not be negative, got {gradient_depth}")
    if problem is not None and not isinstance(problem, Problem):
        raise TypeError(f"problem must come from a call that fusedact.record() logged, got {type(problem).__name__}")
    activation = resolve(activation)
    refusal = refuse(gradient_depth, activation)
    if refusal is not None:
        return Decision("unfused", refusal)
    if problem is None:
        return Decision(STATE.route, f"{activation.name} fuses at gradient depth {gradient_depth}")
    needs_grad = problem.needs_grad
    if problem.training != (gradient_depth > 0):
        needs_grad = tuple(gradient_depth > 0 and layout is not None for layout in problem.layouts)
    return choose(
        problem.op.problem(activation, problem.layouts, needs_grad, problem.device, problem.tf32), STATE.route
    )


def refuse(gradient_depth: int, activation: Activation) -> str | None:
    """The reason not to fuse that outranks a forced route, if there is one. Dynamo traces this."""
    check_route(STATE.route, "FUSEDACT_ROUTE")
    if activation.name != "linear" and gradient_depth >= 2:
        return "a backward that is itself differentiated runs as PyTorch ops"
    if activation.name != "linear" and gradient_depth == 1 and not STATE.fuse_training:
        return "fuse_training is off"
    return "the route 'unfused' is forced" if STATE.route == "unfused" else None


def unfused_because(obstacle: str, route: str) -> Decision:
    """The decision for a call that no fused route can run."""
    if route != "auto":
        raise RuntimeError(f"The forced route {route!r} cannot run: {obstacle}")
    return Decision("unfused", obstacle)


def unsupported(device: torch.device, tensors: Sequence[torch.Tensor | Layout | None]) -> str | None:
    """Why no fused route can run on these tensors or layouts, whatever their sizes. Dynamo traces this."""
    if device.type not in ("cpu", "cuda") and device.type not in STAND_INS:
        return f"there are no fused kernels for {device.type} tensors"
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in FUSED_DTYPES:
            return f"there are no fused kernels for {tensor.dtype}"
    return None


def kernel_target(device: torch.device, activation: Activation, training: bool) -> Gpu | str:
    """The card on which Triton kernels can run this activation, or why they cannot."""
    return activation.lacks_kernel(training) or describe(device)


def gpu_for(problem: Problem) -> Gpu | None:
    """Where Triton kernels can run the problem, if they can."""
    target = kernel_target(problem.device, problem.activation, problem.training)
    return target if isinstance(target, Gpu) else None


def choose(problem: Problem, route: str) -> Decision:
    """`route` is "auto" or the one that is forced."""
    obstacle = unsupported(problem.device, problem.floating)
    if obstacle is not None:
        return unfused_because(obstacle, route)
    gpu = kernel_target(problem.device, problem.activation, problem.training)
    if route == "triton" and isinstance(gpu, str):
        return unfused_because(gpu, route)
    runnable = ROUTES if isinstance(gpu, Gpu) else ROUTES[1:]
    tuned = cache.lookup(problem)
    if route != "auto":
        return Decision(route, f"the route {route!r} is forced", tuned)
    if isinstance(gpu, Gpu) and problem.device.type == "cpu":
        return Decision("triton", "kernels are being interpreted")
    if tuned is not None and tuned.route in runnable:
        return Decision(tuned.route, "the fastest when it was tuned on this machine", tuned)
    route, reason = ranking.default_route(problem, gpu if isinstance(gpu, Gpu) else None)
    return Decision(route, reason if isinstance(gpu, Gpu) else f"{reason}; {gpu}")
