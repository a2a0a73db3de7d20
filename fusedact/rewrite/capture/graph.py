"""The targets of the nodes that are no operations of PyTorch's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NoReturn

from torch import Tensor, nn
from torch.fx import Graph
from torch.nn.utils.weight_norm import WeightNorm


def unpack(values: Iterable[object], count: int) -> None:
    """Marks `a, b = values`. Its result is the tuple of the items."""


def normalize_weight(module: nn.Module, hook: WeightNorm) -> Tensor:
    """Run the hook of `torch.nn.utils.weight_norm`, and return the weight that it has left on the module."""
    hook(module, ())
    return getattr(module, hook.name)


def expect(condition: object, expected: bool) -> None:
    """Marks an input check. A variant that fails one leaves the call to the original, which raises its own error."""


def fork(condition: object, *live: object) -> None:
    """Marks a branch that the variant takes at run time. It ends its graph.

    Its `meta["arms"]` holds a graph for the rest of the method if the condition is true, and one if it is false.
    Their placeholders are `live`.
    """


def changed_in_mid_call(path: str, child: str) -> NoReturn:
    raise RuntimeError(
        f"{path} changed during the call of {child}, after the fused forward had relied on its value. "
        "Give fuse the module that holds both in `exclude`"
    )


def with_arms(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.find_nodes(op="call_function", target=fork):
        for arm in node.meta["arms"]:
            yield from with_arms(arm)
