"""Calls the C function that launches a compiled kernel, without the Python that Triton wraps around it.

That function is private, and its arguments differ between Triton's versions and vendors. So their order is not written
down here. Triton's own wrappers run once with a recorder in the C function's place, and later calls repeat the record
with other tensors and the current stream. Whatever does not fit raises, and the caller keeps to the public path.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch

from fusedact.language import driver
from fusedact.triton_kernels.common.descriptors import enter_context

# A step of training uses about ten addresses for each layer, and PyTorch's allocator repeats them in the next step.
# Each map takes under 1 KiB.
MAX_TENSOR_MAPS = 8192

_STREAM = object()  # marks the stream's place in the record. No C function accepts it, so recording cannot launch.


def can_call_directly(compiled: Any, has_descriptors: bool) -> bool:
    """False where Triton's wrappers have work of their own on each launch, such as allocating scratch memory."""
    metadata = compiled.metadata
    if has_descriptors and not metadata.tensordesc_meta:  # without TMA, the wrappers take descriptors apart
        return False
    work = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
    return not any(getattr(metadata, name, None) for name in work)


class Encoder:
    """Makes one descriptor parameter's tensor map, for any address. It keeps no tensor."""

    def __init__(self, device: torch.device, backend: Any, descriptor: Any, metadata: Any) -> None:
        self.device, self.metadata, self.expand = device, metadata, backend.make_tensordesc_arg
        self.fields = {name: getattr(descriptor, name) for name in vars(descriptor) if name != "base"}
        self.unused = (None,) * (len(inspect.signature(self.expand).parameters) - 2)  # Triton 3.8 has a third

    def encode(self, address: int) -> tuple[Any, ...]:
        """The arguments that a descriptor becomes: its tensor map, its shape and its strides."""
        enter_context(self.device)
        descriptor = SimpleNamespace(base=SimpleNamespace(data_ptr=lambda: address), **self.fields)
        return tuple(self.expand(descriptor, self.metadata, *self.unused))


# A tensor map depends only on the address and the geometry, so it is right for whichever tensor lies there next. It
# never changes, and each launch copies it, so threads, streams and CUDA graphs can share it and outlive it.
encoded = lru_cache(MAX_TENSOR_MAPS)(Encoder.encode)


def direct_call(
    compiled: Any,
    device: torch.device,
    grid: Sequence[int],
    tensors: Sequence[Any],
    descriptors: Mapping[int, Any],
    arguments: Sequence[Any],
) -> Callable[[Sequence[Any]], None]:
    """A function of tensors like `tensors` that launches `compiled` on the current device's current stream.

    `descriptors` holds Triton's descriptor for each of `tensors` that has one, by position.
    """
    launcher = copy.copy(compiled.run)
    record: list[Any] = []
    c_launch, launcher.launch = launcher.launch, lambda *sent: record.extend(sent)
    encoders: list[Encoder | None] = [None] * len(tensors)
    if descriptors:
        backend, metadata = sys.modules[type(launcher).__module__], compiled.metadata.tensordesc_meta
        c_launch = inspect.getclosurevars(c_launch).nonlocals["launcher"]
        launcher.launch = backend.wrap_handle_tensordesc(launcher.launch, compiled.src.signature, metadata)
        for position, map_metadata in zip(sorted(descriptors), metadata, strict=True):
            encoders[position] = Encoder(device, backend, descriptors[position], map_metadata)
    if not inspect.isbuiltin(c_launch):
        raise TypeError(f"Triton's launcher calls {c_launch!r}, and not a C function")

    described = [descriptors.get(position, tensor) for position, tensor in enumerate(tensors)]
    no_hooks = None, None, None  # what the hooks would be told, and the hooks before and after the launch
    launcher(*grid, _STREAM, compiled.function, compiled.packed_metadata, *no_hooks, *described, *arguments)
    settings, packed = _split(record, [*_expand(tensors, encoders), *arguments])
    before, after = settings[: settings.index(_STREAM)], settings[settings.index(_STREAM) + 1 :]
    current_stream, card = driver.active.get_current_stream, driver.active.get_current_device()
    arguments = _plain(tuple(arguments))
    has_descriptors = bool(descriptors)  # the descriptors themselves hold tensors, which `launch` must not keep

    def launch(tensors: Sequence[Any]) -> None:
        if has_descriptors:
            tensors = _expand(tensors, encoders)
        if packed:
            c_launch(*before, current_stream(card), *after, (*tensors, *arguments))
        else:
            c_launch(*before, current_stream(card), *after, *tensors, *arguments)

    return launch


def _expand(tensors: Sequence[Any], encoders: Sequence[Encoder | None]) -> list[Any]:
    expanded = []
    for tensor, encoder in zip(tensors, encoders):
        if encoder is None:
            expanded.append(tensor)
        else:
            expanded += encoded(encoder, tensor.data_ptr())
    return expanded


def _plain(argument: Any) -> Any:
    """With plain tuples for named ones, which the C function would copy or index through Python on every launch."""
    return tuple(map(_plain, argument)) if isinstance(argument, tuple) else argument


def _split(record: list[Any], expected: Sequence[Any]) -> tuple[list[Any], bool]:
    """What precedes the kernel's arguments in `record`, and whether these come as one sequence, as in Triton 3.8."""
    if _agree(record[-len(expected) :], expected):
        settings, packed = record[: -len(expected)], False
    elif record and _agree(record[-1], expected):
        settings, packed = record[:-1], True
    else:
        raise TypeError("Triton's launcher does not end with the kernel's arguments")
    for setting in settings:  # anything else, such as a buffer, may be good for one launch only
        if not (setting is None or setting is _STREAM or isinstance(setting, int | bytes | tuple | list)):
            raise TypeError(f"Triton's launcher passes a {type(setting).__name__} of its own")
    return settings, packed


def _agree(recorded: Any, expected: Any) -> bool:
    if recorded is expected:
        return True
    if isinstance(expected, tuple | list):
        same_length = isinstance(recorded, tuple | list) and len(recorded) == len(expected)
        return same_length and all(map(_agree, recorded, expected))
    if type(recorded) is not type(expected):
        return False
    return recorded == expected if isinstance(expected, int) else type(expected).__name__ == "PyCUtensorMap"
