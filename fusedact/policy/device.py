"""The one place that says what a device is, so that the testing contexts can stand in for a card."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from fusedact.language import NOT_INSTALLED, UNUSABLE, driver
from fusedact.policy.options import STATE
from fusedact.triton_kernels.common.launch import Gpu

STAND_INS: dict[str, Gpu] = {}  # by device type


@contextmanager
def stand_in(device_type: str, gpu: Gpu) -> Iterator[None]:
    """Treat tensors of this device type as tensors on `gpu`."""
    before = dict(STAND_INS)
    STAND_INS[device_type] = gpu
    STATE.epoch += 1
    try:
        yield
    finally:
        STAND_INS.clear()
        STAND_INS.update(before)
        STATE.epoch += 1


def describe(device: torch.device) -> Gpu | str:
    """The card on which Triton kernels run for this device, or why there is none."""
    if UNUSABLE is not None:
        if UNUSABLE != NOT_INSTALLED and (device.type == "cuda" or device.type in STAND_INS):
            warn_once(UNUSABLE)
        return UNUSABLE
    if device.type in STAND_INS:
        return STAND_INS[device.type]
    if device.type != "cuda":
        return f"Triton kernels need a GPU, and the tensors are on {device}"
    return _describe_card(device.index)


@cache
def _describe_card(index: int) -> Gpu | str:
    card = torch.cuda.get_device_properties(index)
    vendor, capability = "nvidia" if torch.version.hip is None else "amd", card.major * 10 + card.minor
    if vendor == "nvidia" and capability < 80:
        return f"Triton kernels need compute capability 8.0, and {card.name} has {card.major}.{card.minor}"
    try:
        shared_memory = driver.active.utils.get_device_properties(index)["max_shared_mem"]
    except Exception as error:  # Triton builds its driver module here, with the machine's C compiler
        reason = f"Triton cannot start: {error}"
        warn_once(reason)
        return reason
    return Gpu(vendor, capability, card.multi_processor_count, shared_memory)


_warned = False


def warn_once(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"fusedact is using PyTorch's kernels instead of its own. {reason}", RuntimeWarning, stacklevel=2)
