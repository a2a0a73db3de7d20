"""A kernel launch whose every argument but the tensors is settled."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedact import trust
from fusedact.compat import current_cuda_device
from fusedact.errors import KernelFailure
from fusedact.language import MISSING, OutOfResources, TensorDescriptor, driver, tl
from fusedact.triton_kernels.common.descriptors import Geometry, enter_context
from fusedact.triton_kernels.common.direct import can_call_directly, direct_call
from fusedact.triton_kernels.common.hooks import allow_compile_hooks, compilation_can_be_vetoed, launches_are_watched

INTERPRETED = object()  # what our interpreter returns in place of a compiled kernel

Repeat = Callable[[Sequence[Any]], object]  # launches again, on other tensors


class Gpu(NamedTuple):
    """What the tile rules need to know about a card."""

    vendor: str  # "nvidia" or "amd"
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # the most bytes that one block can have

    @property
    def has_tma(self) -> bool:
        # Elsewhere descriptors still compile, but to scalar loads that spill.
        return self.vendor == "nvidia" and self.capability >= 90 and TensorDescriptor is not None


class Launch:
    """`launch(device, *tensors)` runs `kernel[grid](*tensors, *arguments, **constants)`.

    The first call asks whether the kernel is trusted, and goes through Triton's JIT. Later ones call the compiled
    kernel directly, which is sound because a plan is only ever run on tensors of the layouts that it was made for.

    `descriptors` names the kernel's parameters that are TMA descriptors. The caller passes a plain tensor for each, or
    None on every call. They cannot be inside tuples, which Triton 3.6 does not search for descriptors.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: Any,
        descriptors: Mapping[str, Geometry] | None = None,
        **constants: Any,
    ) -> None:
        self.kernel, self.grid = kernel, (*grid, 1, 1)[:3]
        named = [constants.pop(name) for name in kernel.arg_names if name in constants]
        self.arguments = *arguments, *named
        self.options = {"enable_fp_fusion": True, **constants}  # from Triton 3.10 on, FMAs must be asked for
        self.geometries = {kernel.arg_names.index(name): geometry for name, geometry in (descriptors or {}).items()}
        self._repeats: dict[object, Repeat] = {}  # by card

    def __call__(self, device: torch.device, *tensors: Any) -> None:
        card = device.index
        if card is None:  # meta tensors stand for the card that the driver stands in for
            card = driver.active if device.type == "meta" else None
        elif card != current_cuda_device():
            with torch.cuda.device(card):
                return self(device, *tensors)
        repeat = self._repeats.get(card)
        if repeat is not None:
            repeat(tensors)
            return
        compiled = self._through_jit(device, tensors, needs_trust=trust.is_required(device))
        if MISSING:
            _warn_of_slower_path(MISSING[0])
        if compiled is not None and compiled is not INTERPRETED and not trust.is_in_trial():
            self._repeats[card] = self._fastest_repeat(compiled, device, tensors)

    def _through_jit(self, device: torch.device, tensors: Sequence[Any], needs_trust: bool = False) -> Any:
        """Launch, and return the compiled kernel."""
        try:
            allow_compile_hooks(self.kernel)
            arguments = *self._described(device, tensors), *self.arguments
            source, compile = partial(self._source, arguments), partial(self._compile, arguments)
            if needs_trust and not trust.admit(self.kernel.__name__, device, source, compile):
                return None
            compiled = self.kernel[self.grid](*arguments, **self.options)
            if compiled is None and compilation_can_be_vetoed():
                raise RuntimeError("triton.knobs.runtime.jit_cache_hook did not let it compile")
        except (torch.OutOfMemoryError, trust.UncheckedKernel):
            raise
        except Exception as error:  # a missing C compiler, a full disk and a failed pass each have their own type
            too_large = OutOfResources is not None and isinstance(error, OutOfResources)
            if too_large and self.options.get("num_stages", 1) > 2:
                self.options["num_stages"] -= 1  # the tile rules only estimate an epilogue's shared memory
                return self._through_jit(device, tensors, needs_trust)
            raise KernelFailure(f"Triton could not run {self.kernel.__name__}: {_root_cause(error)}") from error
        return compiled

    def _compile(self, arguments: Sequence[Any]) -> str | None:
        """The compiled kernel's hash. It is also loaded, which shows whether it fits the card."""
        compiled = self.kernel.run(*arguments, grid=self.grid, warmup=True, **self.options)
        if compiled is None or compiled is INTERPRETED:
            return None
        compiled[self.grid]
        return compiled.hash

    def _source(self, arguments: Sequence[Any]) -> Hashable:
        """The kernel, with the types, constants and divisibilities on which Triton would specialise it."""
        try:
            *_, bind = self.kernel.device_caches[driver.active.get_current_device()]
            _, specialization, _ = bind(*arguments)
        except Exception:  # these names are private. Without them, a check compiles kernels that it does not need
            specialization = None
        return self.kernel.__name__, repr(specialization)

    def _fastest_repeat(self, compiled: Any, device: torch.device, tensors: Sequence[Any]) -> Repeat:
        """Triton's C launcher, or else `compiled[grid]`, or else the JIT. Each needs less of Triton than the last."""
        try:
            run_compiled, _ = compiled[self.grid], compiled.run  # the first would miss the second only at a launch
        except Exception as error:
            _warn_of_slower_path(_root_cause(error))
            return partial(self._through_jit, device)

        def public(tensors: Sequence[Any]) -> None:
            run_compiled(*self._described(device, tensors), *self.arguments)

        try:
            descriptors = self._descriptors(device, tensors)
            if device.type == "meta" or not can_call_directly(compiled, bool(descriptors)):
                return public
            launches_are_watched()  # raises now, and not in a later launch, if the hooks have moved
            direct = direct_call(compiled, device, self.grid, tensors, descriptors, self.arguments)
        except Exception as error:
            _warn_of_slower_path(_root_cause(error))
            return public
        # `public` also keeps `compiled` alive. Triton unloads a kernel's code when that object is deleted.
        return lambda tensors: public(tensors) if launches_are_watched() else direct(tensors)

    def _descriptors(self, device: torch.device, tensors: Sequence[Any]) -> dict[int, Any]:
        """Triton's descriptors, by their positions among `tensors`."""
        descriptors = {}
        for position, geometry in self.geometries.items():
            if tensors[position] is not None:
                enter_context(device)
                descriptors[position] = geometry.describe(tensors[position])
        return descriptors

    def _described(self, device: torch.device, tensors: Sequence[Any]) -> list[Any]:
        """The tensors as Triton's public interfaces take them."""
        descriptors = self._descriptors(device, tensors)
        return [descriptors.get(position, tensor) for position, tensor in enumerate(tensors)]


_warned = False


def _warn_of_slower_path(cause: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        message = f"fusedact's kernels run, but more slowly, because this Triton differs from those it knows. {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(count: int, low: int, high: int) -> int:
    """The smallest power of two that holds `count`, within low..high."""
    return max(low, min(high, 1 << (count - 1).bit_length()))


def index_type(*extents: int) -> Any:
    """The integer type for offsets up to `extents`, with room for the masked lanes of a last tile."""
    return tl.int32 if max(extents) < 2**31 - 2**16 else tl.int64
