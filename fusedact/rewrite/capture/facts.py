"""The dtype, rank and device of a traced tensor, where they follow from those of the arguments and the weights.

A fact holds under conditions on those tensors and on autocast. The conditions become guards only when somebody asks
for the fact, so a variant that needs no dtype pays for none and serves them all.

Meta tensors could not give these facts: they need sizes, which a variant leaves open, and they ignore autocast.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from fusedact import compat
from fusedact.rewrite.capture import operations as ops
from fusedact.rewrite.capture.guards import Guards

Value = TypeVar("Value")

_FILLED = {"empty", "zeros", "ones", "rand", "randn"}
_FILLED_ALIKE = {"new_empty", "new_zeros", "new_ones"}
_COPYING = ops.REORDERING | ops.DROPOUTS | {"bernoulli"}
_NEVER_AUTOCAST = _COPYING | ops.RESHAPING | _FILLED_ALIKE | {"getitem", "add", "sub", "mul", "cat", "mean"}
_NEVER_AUTOCAST |= {"relu", "gelu", "silu", "sigmoid", "tanh"}
_KEEPS_RANK = _COPYING | ops.POINTWISE | ops.NORMS | ops.RESIZING | ops.CONVOLUTIONS | ops.CASTS.keys()
_KEEPS_RANK |= {"to", "type_as", "softmax", "prelu", "max_pool2d"}
_PRODUCTS = ops.PRODUCTS | {"addmm"}
_KEEPS_DTYPE = (_KEEPS_RANK - ops.CASTS.keys() - {"to", "type_as", "prelu"}) | _NEVER_AUTOCAST | _PRODUCTS | {"sum"}


@dataclass(frozen=True)
class Fact(Generic[Value]):
    value: Value
    conditions: frozenset[str] = frozenset()

    def given(self, *premises: Fact) -> Fact[Value]:
        return Fact(self.value, self.conditions.union(*(premise.conditions for premise in premises)))


@dataclass(frozen=True)
class Facts:
    """What is known of one tensor. It lies in its node's `meta["facts"]`."""

    guards: Guards
    dtype: Fact[torch.dtype] | None = None
    rank: Fact[int] | None = None
    device: Fact[torch.device] | None = None

    def use(self, fact: Fact[Value] | None) -> Value | None:
        if fact is None:
            return None
        self.guards.require_all(fact.conditions)
        return fact.value


def dtype_of(node: Node) -> torch.dtype | None:
    """The dtype of a node of ours or of Dynamo's, if it is known. Asking guards the answer."""
    if facts := node.meta.get("facts"):
        return facts.use(facts.dtype)
    return example.dtype if isinstance(example := node.meta.get("example_value"), Tensor) else None


def observe(tensor: Tensor, source: str, guards: Guards) -> Facts:
    """The facts of an argument or a weight, which `source` yields when the variant runs."""
    return Facts(
        guards,
        Fact(tensor.dtype, frozenset([f"{source}.dtype is {guards.constant(tensor.dtype)}"])),
        Fact(tensor.ndim, frozenset([f"{source}.ndim == {tensor.ndim}"])),
        Fact(tensor.device, frozenset([f"{source}.device == {guards.constant(tensor.device)}"])),
    )


def infer(node: Node, facts_of: Callable[[Node], Facts], guards: Guards) -> Facts | None:
    """The facts of an operation's result, from those of its operands."""
    name = ops.family_name(node)
    if name in _FILLED:
        dtype = node.kwargs.get("dtype")
        return Facts(guards, Fact(dtype) if isinstance(dtype, torch.dtype) else None, _count_sizes(node.args))
    if not node.args or ops.arguments(node).get("return_indices"):
        return None
    takes_sizes = name in ops.RESHAPING | _FILLED_ALIKE | {"getitem"}
    sources = ops.tensor_inputs(node)
    if takes_sizes or (ops.spelling(node) or "").endswith("_"):
        sources = sources[:1]
    operands = [facts_of(source) for source in sources]
    is_operand = isinstance(node.args[0], Node) or name in ops.ARITHMETIC | {"cat"}
    if not (operands and is_operand):
        return None
    keeps_device = name in _KEEPS_DTYPE | ops.ARITHMETIC and "device" not in node.kwargs
    device = _common([each.device for each in operands]) if keeps_device else None
    if cast := _cast(node, name):
        return replace(operands[0], dtype=Fact(cast)) if operands[0].device else None
    facts = Facts(guards, _dtype(node, name, operands, device, guards), _rank(node, name, operands), device)
    return facts if facts.dtype or facts.rank or facts.device else None


def _common(facts: Sequence[Fact[Value] | None]) -> Fact[Value] | None:
    known = [fact for fact in facts if fact is not None]
    return known[0].given(*known) if len(known) == len(facts) and len({fact.value for fact in known}) == 1 else None


def _cast(node: Node, name: str) -> torch.dtype | None:
    """The dtype that the node converts to, if it does nothing else."""
    given = [*node.args[1:], *node.kwargs.values()]
    if name == "to" and len(given) == 1 and isinstance(given[0], torch.dtype):
        return given[0]
    return ops.CASTS.get(name) if node.op == "call_method" else None


def _count_sizes(sizes: Sequence[object]) -> Fact[int] | None:
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        return Fact(len(sizes[0]))
    return Fact(len(sizes)) if len(sizes) > 1 or (sizes and type(sizes[0]) is int) else None


def _are_sizes(given: Sequence[object]) -> bool:
    """Whether these arguments of `view` cannot be a dtype. GPT-2 passes the sum `x.size()[:-1] + (n,)`."""
    is_sum = len(given) == 1 and isinstance(given[0], Node) and ops.family_name(given[0]) == "add"
    return is_sum or _count_sizes(given) is not None


def _axes_added(node: Node, name: str) -> int | None:
    if name == "unsqueeze":
        return 1
    index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    is_basic = all(type(each) in (type(None), type(...), slice, int) for each in index)
    return sum((each is None) - (type(each) is int) for each in index) if is_basic else None


def _rank(node: Node, name: str, operands: list[Facts]) -> Fact[int] | None:
    if name in _FILLED_ALIKE | {"view", "reshape", "expand"}:
        return _count_sizes(node.args[1:])
    if name in _KEEPS_RANK or (name in ("mean", "sum") and node.kwargs.get("keepdim") is True):
        return operands[0].rank
    ranks = [each.rank for each in operands if each.rank is not None]
    if len(ranks) < len(operands):
        return None
    if name in ops.ARITHMETIC | {"cat"}:
        return Fact(max(rank.value for rank in ranks)).given(*ranks)
    if name in ("getitem", "unsqueeze") and (added := _axes_added(node, name)) is not None:
        return Fact(ranks[0].value + added).given(*ranks)
    if name == "linear" and [rank.value for rank in ranks[1:]] in ([2], [2, 1]) and not node.kwargs.get("weight"):
        return ranks[0].given(*ranks)
    return None


def _dtype(
    node: Node, name: str, operands: list[Facts], device: Fact[torch.device] | None, guards: Guards
) -> Fact[torch.dtype] | None:
    dtypes = [each.dtype for each in operands if each.dtype is not None and each.dtype.value.is_floating_point]
    retypes = any(isinstance(value, (torch.dtype, complex)) for value in (*node.args, *node.kwargs.values()))
    by_symbol = "dtype" in node.kwargs or (name == "view" and not _are_sizes(node.args[1:]))
    if name not in _KEEPS_DTYPE | ops.ARITHMETIC or len(dtypes) < len(operands) or retypes or by_symbol:
        return None
    result = _common(dtypes)
    if result is None and name in ops.ARITHMETIC:
        ranks = [each.rank for each in operands if each.rank and each.rank.value]  # a 0-D tensor promotes nothing
        widest = functools.reduce(torch.promote_types, (dtype.value for dtype in dtypes))
        result = Fact(widest).given(*dtypes, *ranks) if len(ranks) == len(operands) else None
    # Autocast narrows products, and widens to float32 a list of other ops that depends on the device.
    if name in _NEVER_AUTOCAST or (name not in _PRODUCTS and result and result.value.itemsize >= 4):
        return result
    if not compat.is_any_autocast_enabled():
        return result and result.given(
            Fact(None, frozenset([f"not {guards.constant(compat.is_any_autocast_enabled)}()"]))
        )
    if name not in _PRODUCTS or device is None or any(dtype.value.itemsize not in (2, 4) for dtype in dtypes):
        return None
    return _autocast_dtype(device.value.type, guards).given(device, *dtypes) if _autocasts(device.value.type) else None


def _autocasts(device_type: str) -> bool:
    return device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)


def _autocast_dtype(device_type: str, guards: Guards) -> Fact[torch.dtype]:
    dtype, module = torch.get_autocast_dtype(device_type), guards.constant(torch)
    enabled = f"{module}.is_autocast_enabled({device_type!r})"
    return Fact(
        dtype, frozenset([enabled, f"{module}.get_autocast_dtype({device_type!r}) is {guards.constant(dtype)}"])
    )
