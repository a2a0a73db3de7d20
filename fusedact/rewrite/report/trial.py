"""Run a model and leave no trace of it: in its inputs, its own state or the random number generators."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from fusedact.compat import tree_leaves, tree_map_only

# Hooks, children and parameters are left to PyTorch: lazy modules and FSDP edit them, and keep their own records of it.
_BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}


def trial_outputs(model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[object, Tensor]:
    """By their places, the tensors that the model returns for copies of these arguments."""
    copies = _Copies(model)
    args, kwargs = list(map(copies.of, args)), {name: copies.of(value) for name, value in kwargs.items()}
    with leaving_no_trace(model):
        return {place: tensor.detach().clone() for place, tensor in places(model(*args, **kwargs))}


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Put back the model's state and the random number generators."""
    devices = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    with _restoring(model), torch.random.fork_rng(devices), contextlib.ExitStack() as undo:
        # Models draw from these two for LayerDrop and SpecAugment.
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield


def places(value: Any, place: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Tensor]]:
    """Each tensor with its keys, by which the others still pair up where an option of `fuse` leaves one out."""
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from places(item, (*place, key))
    elif dataclasses.is_dataclass(value):
        yield from places({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}, place)
    else:
        for index, tensor in enumerate(tensors_in(value)):
            yield (*place, index), tensor


def tensors_in(output: object) -> Iterator[Tensor]:
    """Dense tensors with the output's values."""
    for leaf in tree_leaves(output):
        if dataclasses.is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
        elif isinstance(leaf, Tensor) and not leaf.is_meta:
            yield from leaf.unbind() if leaf.is_nested else [leaf if leaf.layout == torch.strided else leaf.to_dense()]


class _Copies(TorchFunctionMode):
    """Deep copies that reach into objects such as a KV cache, and refer to the model itself as the originals do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._memo: dict[int, object] = {id(part): part for part in (*model.modules(), *model.parameters())}

    def of(self, value: object) -> object:
        memo = dict(self._memo)
        try:
            with self:
                copied = copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):  # it holds something that has no copy, such as a lock
            return tree_map_only(Tensor, Tensor.clone, value)
        self._memo = memo
        return copied

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is Tensor.__deepcopy__:  # which refuses a tensor that has a history
            tensor = args[0]
            return tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_leaf else tensor.clone()
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Put back the modules' attributes and buffers, with the containers, tensors and generators in them."""
    with contextlib.ExitStack() as undo:
        seen: set[int] = set()

        def save(value: Any) -> None:
            if id(value) in seen:
                return
            seen.add(id(value))
            if isinstance(value, Tensor) and _has_values(value):
                undo.callback(_refill_tensor, value, value.detach().clone())
            elif isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())
            elif type(value) in (list, deque, set):
                undo.callback(_refill_items, value, value.copy())
            elif type(value) in (dict, OrderedDict, defaultdict):
                undo.callback(_refill_dict, value, value.copy())
            if isinstance(value, (tuple, list, deque, dict)):
                for item in value.values() if isinstance(value, dict) else value:
                    save(item)

        for module in model.modules():
            if not any(map(is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False)))):
                undo.callback(_refill_dict, vars(module), vars(module).copy())
                for name in vars(module).keys() - _BOOKKEEPING:
                    save(vars(module)[name])
        yield


def _has_values(tensor: Tensor) -> bool:
    """Whether it is state that can be copied. FSDP keeps views of storage that it has freed."""
    if isinstance(tensor, nn.Parameter) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    return type(tensor) is not Tensor or tensor.untyped_storage().nbytes() > 0


def _refill_items(items: list[object] | deque[object] | set[object], saved: Iterable[object]) -> None:
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(saved)


def _refill_dict(items: dict[str, object], saved: dict[str, object]) -> None:
    for key in items.keys() - saved.keys():
        del items[key]
    items.update(saved)


def _refill_tensor(tensor: Tensor, values: Tensor) -> None:
    if not _has_values(tensor):
        return
    if tensor.shape != values.shape:  # as a quantisation observer's, which grows in its first call
        tensor.data = values
    elif not torch.equal(tensor, values):
        tensor.detach().copy_(values)
