"""The ops as `fusedact::*`, which is how torch.compile and dispatch modes see them.

Each returns the result, the hidden outputs, and a new value for each operand that the call updates. The choice between
Triton and the library is made inside, at run time, where reading sizes causes no recompilation. The schemas may change
between releases.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from fusedact import compat
from fusedact.activations import Activation, bind
from fusedact.activations.expression import TENSORS
from fusedact.autograd.function import Gradients, differentiable_gradients, first_order, unshare
from fusedact.autograd.saving import Context, restore, save
from fusedact.backends.candidate import Halves
from fusedact.backends.vendor import cudnn
from fusedact.ir import Operand
from fusedact.ir.layout import Layout, conform
from fusedact.ops.base import FUSED_DTYPES, Argument, Op, Problem, picker
from fusedact.ops.table import OPS, Family
from fusedact.policy.decision import Decision, choose
from fusedact.policy.options import STATE, log
from fusedact.policy.plan import Plan
from fusedact.policy.routing import allows_tf32, needs_grad
from fusedact.version import __version__

_DTYPES = (*FUSED_DTYPES, torch.int64)
_library = torch.library.Library("fusedact", "DEF")

Layouts = Sequence[Layout | None]
Describe = Callable[[Tensor], Layout]


class Settings(NamedTuple):
    """The arguments that follow an op's operands."""

    numbers: list[float]
    attributes: list[int]
    activation: str
    params: list[float]
    in_place: bool
    stamp: str  # changes with the release and with a user's definition, so that no compile cache serves a stale graph
    route: str
    needs_grad: list[bool]

    def bound(self, name: str) -> tuple[Op, Activation]:
        family = OPS[name]
        op = family if isinstance(family, Op) else family.from_attributes(self.attributes)
        activation = bind(self.activation, tuple(self.params), self.in_place)
        return op.extended() if activation.definition.tensors else op, activation

    def problem(self, name: str, layouts: Layouts, device: torch.device) -> Problem:
        op, activation = self.bound(name)
        return op.problem(activation, layouts, self.needs_grad, device, allows_tf32(op))


_SETTINGS = (
    "float[] numbers, int[] attributes, str activation, float[] params, bool in_place, str stamp, str route, "
    "bool[] needs_grad"
)


def _settings(op: Op, activation: Activation, numbers: list[float], wanted: list[bool], route: str) -> Settings:
    stamp, params = __version__ + activation.definition.digest, list(activation.values)
    return Settings(numbers, op.attributes, activation.name, params, activation.in_place, stamp, route, wanted)


def call_registered(op: Op, activation: Activation, route: str, *arguments: Argument) -> Any:
    """Dynamo traces this."""
    operands, numbers = arguments[: len(op.operands)], list(arguments[len(op.operands) :])
    overloads = getattr(torch.ops.fusedact, op.name)
    settings = _settings(op, activation, numbers, needs_grad(operands), route)
    if is_dynamo_compiling() and op.has_products and len(op.results) == 1 and any(settings.needs_grad):
        return overloads.divisible(*operands, *settings)
    outputs = (overloads.extended if activation.definition.tensors else overloads.default)(*operands, *settings)
    updated = list(_updated(op, operands).values())
    for operand, value in zip(updated, outputs[len(outputs) - len(updated) :]):
        # PyTorch's norms leave their statistics' versions alone, and save them. A compiler must see the write, though.
        (operand if is_dynamo_compiling() or not compat.is_plain(operand) else operand.data).copy_(value.detach())
    return outputs[0] if len(op.results) == 1 else tuple(outputs[: len(op.results)])


def registered_halves(problem: Problem, route: str) -> Halves:
    """An op's halves, as a dispatch mode sees them. They have no gradients of their own."""
    op, half = problem.op, torch.ops.fusedact.block_half
    settings = _settings(op, problem.activation, [], list(problem.needs_grad), route)
    names = op.first_outputs(problem)
    return Halves(
        first=lambda *operands: dict(zip(names, half(op.name, None, operands, *settings))),
        last=lambda hidden, *operands: half(op.name, hidden, operands, *settings)[0],
    )


def _updated(op: Op, operands: Sequence[Operand]) -> dict[str, Tensor]:
    """An op that has a gradient may not write to its operands. So it writes to copies of these, and returns them."""
    return {name: operand for name, operand in op.named(operands).items() if name in op.updated}


def _like(tensor: Tensor) -> Tensor:
    """With the very strides that the plan was made for."""
    return Layout.shaped_like(tensor).empty(tensor.device)


def _plan(problem: Problem, route: str) -> Plan:
    threads = torch.get_num_threads()
    return _cached_plan(problem, route, STATE.epoch, torch.backends.mkldnn.enabled, cudnn.is_allowed(), threads)


@lru_cache(1024)
def _cached_plan(problem: Problem, route: str, *environment: object) -> Plan:
    decision = choose(problem, route)
    # The graph already holds this op, and the library route with PyTorch's kernels is the nearest to unfused.
    return Plan(problem, decision or Decision("library", decision.reason), forced=route != "auto")


def register_divisible(divide: Callable[[Op, Activation, Sequence[Operand]], Tensor | None]) -> None:
    """Implement the overload `divisible` of each op with a product, as `divide`'s result or else the op itself.

    Dynamo cannot tell whether it is tracing a checkpoint. AOTAutograd can, and it expands this overload.
    """

    def expand(name: str, count: int, *arguments: Argument) -> Tensor:
        y = divide(*Settings(*arguments[count:]).bound(name), arguments[:count])
        return getattr(torch.ops.fusedact, name).default(*arguments)[0] if y is None else y

    for op in OPS.values():
        if op.has_products:
            _library.impl(
                f"{op.name}.divisible", partial(expand, op.name, len(op.operands)), "CompositeImplicitAutograd"
            )


def _register(family: Family) -> None:
    name = family.name

    def parse(
        arguments: Sequence[Argument], describe: Describe = Layout.shaped_like
    ) -> tuple[Sequence[Operand], Settings, Problem]:
        count = len(arguments) - len(Settings._fields)
        operands, settings = arguments[:count], Settings(*arguments[count:])
        layouts = [None if operand is None else describe(operand) for operand in operands]
        return operands, settings, settings.problem(name, layouts, operands[0].device)

    def forward(*arguments: Argument) -> list[Tensor]:
        operands, settings, problem = parse(arguments, Layout.of)
        plan = _plan(problem, settings.route)
        copies = {name: _like(operand).copy_(operand) for name, operand in _updated(problem.op, operands).items()}
        outputs = plan.forward(*map(copies.get, problem.op.operands, operands), *settings.numbers)
        if STATE.logs:
            log(plan.call)
        return [*outputs, *copies.values()]

    def fake(*arguments: Argument) -> list[Tensor]:
        operands, _, problem = parse(arguments)
        copies = map(_like, _updated(problem.op, operands).values())
        return [*(layout.empty(problem.device) for layout in problem.outputs), *copies]

    def flops(*arguments: Argument, **_: object) -> float:
        *_unused, problem = parse(arguments)
        return problem.op.work(problem).flops

    def setup_context(ctx: Context, inputs: Sequence[Argument], output: list[Tensor]) -> None:
        operands, ctx.settings, problem = parse(inputs)
        ctx.problem, names = problem, problem.op.saved(problem)
        pick_saved = picker([*problem.op.operands, *problem.output_names], names)
        save(ctx, problem.op, names, pick_saved((*operands, *output)), output[0])

    def backward(ctx: Context, grads: Gradients) -> tuple[Tensor | list[Tensor] | None, ...]:
        problem, saved, of_results = ctx.problem, restore(ctx), first_order(ctx.problem, grads)
        if of_results and all(map(compat.has_storage, of_results.values())):  # vmap has no rule for our backward op
            tensors = [*of_results.values()], [*saved.values()]
            found = torch.ops.fusedact.backward(name, *tensors, _flatten(problem.layouts), *ctx.settings)
            gradients = dict(zip(problem.wanted, found))
        else:
            gradients = differentiable_gradients(problem, saved, grads)
            unshare(gradients, grads)
        # PyTorch takes an empty list for a list of tensors, and wants a list of gradients back.
        return *map(gradients.get, problem.op.operands), *([] if setting == [] else None for setting in ctx.settings)

    def parameters(operands: Sequence[str]) -> str:
        return "".join(f"Tensor{'' if each in family.factors else '?'} {each}, " for each in operands) + _SETTINGS

    for overload, operands in (name, family.operands), (f"{name}.extended", (*family.operands, *TENSORS)):
        _library.define(f"{overload}({parameters(operands)}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
        _library.impl(overload, forward, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusedact::{overload}", fake, lib=_library)
        torch.library.register_autograd(f"fusedact::{overload}", backward, setup_context=setup_context, lib=_library)
    if family.has_products:  # before the FLOP formula, whose key changes its hash with each new overload
        _library.define(f"{name}.divisible({parameters(family.operands)}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    register_flop_formula(getattr(torch.ops.fusedact, name), get_raw=True)(flops)


def _flatten(layouts: Layouts) -> list[int]:
    """Forward's layouts as integers, since backward is not handed the tensors that it has no use for."""
    flat: list[int] = []
    for layout in layouts:
        flat += [len(layout.shape), _DTYPES.index(layout.dtype), *layout.shape, *layout.strides] if layout else [-1]
    return flat


def _unflatten(flat: list[int]) -> Layouts:
    items, layouts = iter(flat), list[Layout | None]()
    for rank in map(int, items):
        if rank < 0:
            layouts.append(None)
        else:
            dtype = _DTYPES[next(items)]
            layouts.append(Layout(tuple(islice(items, rank)), tuple(islice(items, rank)), dtype))
    return layouts


def _backward(name: str, grads: list[Tensor], saved: list[Tensor], layouts: list[int], *rest: Argument) -> list[Tensor]:
    settings = Settings(*rest)
    plan = _plan(settings.problem(name, _unflatten(layouts), grads[0].device), settings.route)
    with torch.no_grad():
        read = {name: tensor.clone() if name in plan.spent else tensor for name, tensor in zip(plan.saved, saved)}
        gradients = plan.backward(read, dict(zip(plan.problem.op.results, grads)))
    results: list[Tensor] = []
    for operand, layout in plan.problem.wanted.items():
        gradient = conform(gradients[operand], layout.like())
        aliased = any(gradient.untyped_storage() is other.untyped_storage() for other in (*grads, *results))
        results.append(gradient.clone() if aliased else gradient)
    return results


def _fake_backward(
    name: str, grads: list[Tensor], saved: list[Tensor], layouts: list[int], *rest: Argument
) -> list[Tensor]:
    needed = Settings(*rest).needs_grad
    return [
        layout.like().empty(grads[0].device) for layout, wanted in zip(_unflatten(layouts), needed) if layout and wanted
    ]


def _backward_flops(
    name: str, grads: list[Tensor], saved: list[Tensor], layouts: list[int], *rest: Argument, **_: object
) -> float:
    problem = Settings(*rest).problem(name, _unflatten(layouts), grads[0].device)
    return problem.op.backward_flops(problem)


def _register_half() -> None:
    """Without `hidden`, the op is another's first half. With it, it is the last."""

    def parse(name: str, operands: Sequence[Tensor], rest: Sequence[Argument], describe: Describe) -> Problem:
        layouts = [None if operand is None else describe(operand) for operand in operands]
        return Settings(*rest).problem(name, layouts, operands[0].device)

    def forward(name: str, hidden: Tensor | None, operands: Sequence[Tensor], *rest: Argument) -> list[Tensor]:
        plan = _plan(parse(name, operands, rest, Layout.of), Settings(*rest).route)
        if hidden is None and STATE.logs:
            log(plan.call)
        return [*plan.first_half(*operands).values()] if hidden is None else [plan.last_half(hidden, *operands)]

    def fake(name: str, hidden: Tensor | None, operands: Sequence[Tensor], *rest: Argument) -> list[Tensor]:
        problem = parse(name, operands, rest, Layout.shaped_like)
        layouts = problem.op.first_outputs(problem).values() if hidden is None else [problem.result]
        return [layout.empty(problem.device) for layout in layouts]

    def flops(name: str, hidden: Tensor | None, operands: Sequence[Tensor], *rest: Argument, **_: object) -> float:
        problem = parse(name, operands, rest, Layout.shaped_like)
        last = problem.op.last_half_flops(problem)
        return problem.op.work(problem).flops - last if hidden is None else last

    _library.define(f"block_half(str op, Tensor? hidden, Tensor?[] operands, {_SETTINGS}) -> Tensor[]")
    _library.impl("block_half", forward, "CompositeExplicitAutograd")
    torch.library.register_fake("fusedact::block_half", fake, lib=_library)
    register_flop_formula(torch.ops.fusedact.block_half, get_raw=True)(flops)


_register_half()
_library.define(
    f"backward(str op, Tensor[] grads, Tensor?[] saved, SymInt[] layouts, {_SETTINGS}) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("fusedact::backward", _fake_backward, lib=_library)
register_flop_formula(torch.ops.fusedact.backward, get_raw=True)(_backward_flops)
for _family in OPS.values():
    _register(_family)
