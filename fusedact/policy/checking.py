"""The check at first use: it answers the barrier in trust.py from a stored verdict, or else from a trial."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache, partial

import torch

from fusedact import trust
from fusedact.activations import Activation
from fusedact.activations.definition import Definition
from fusedact.errors import KernelFailure
from fusedact.policy import verdicts
from fusedact.policy.cache import processor_name
from fusedact.policy.device import warn_once
from fusedact.policy.trials import Trial
from fusedact.policy.verdicts import Key, Verdict
from fusedact.trust import UncheckedKernel
from fusedact.version import __version__


class Refusal(KernelFailure):
    """The kernel has not passed its check."""


class Mismatch(Refusal):
    """It differs from PyTorch."""


class Postponed(Refusal):
    """It cannot be checked until the capture of a CUDA graph has ended."""


_warned_of: set[tuple[type, str, str]] = set()


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def forced_route(route: str, device: torch.device, *, is_forced: bool) -> str | None:
    """The route that the caller asked for. Interpreting kernels on a CPU asks for Triton."""
    is_interpreted = route == "triton" and device.type == "cpu" and not trust.is_required(device)
    return route if is_forced or is_interpreted else None


def give_way(
    failure: KernelFailure, op: str, activation: Activation, trials: Iterable[Trial], forced: str | None
) -> KernelFailure | None:
    """None if the kernel only lacked its check, and may now run. Otherwise it warns once, and returns the cause.

    The route "triton" has nothing to fall back on, and no route that is `forced` hides a wrong kernel: those raise.
    """
    cause = _check(failure, op, activation, trials) if isinstance(failure, UncheckedKernel) else failure
    if cause is None:
        return None
    if forced == "triton" or (forced and isinstance(cause, Mismatch)):
        raise RuntimeError(f"The forced route {forced!r} cannot run: {cause}") from cause
    if not isinstance(cause, Refusal):
        warn_once(str(cause))
    elif (type(cause), op, activation.name) not in _warned_of:
        _warned_of.add((type(cause), op, activation.name))
        warnings.warn(f"{cause}. fusedact goes on without it", RuntimeWarning, stacklevel=2)
    return cause


def _check(failure: UncheckedKernel, op: str, activation: Activation, trials: Iterable[Trial]) -> Refusal | None:
    device, subject = failure.device, f"The kernel {failure.name} for {op} with the activation {activation}"
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    may_run = not is_capturing(device)
    try:
        verdict = _in_new_thread(partial(_verdict, failure, op, activation, trials if may_run else None, stream))
    except Exception as error:  # such as running out of memory, which says nothing about the kernel
        return Refusal(f"{subject} could not be checked: {type(error).__name__}: {error}")
    if verdict is None:
        return Postponed(f"{subject} cannot be checked while a CUDA graph is captured: run one step before that")
    if verdict.fault is not None:
        return Mismatch(f"{subject} does not match PyTorch on {processor_name(device)}: {verdict.fault}")
    trust.grant([failure.code], device)
    return None


def _in_new_thread(work: Callable[[], Verdict | None]) -> Verdict | None:
    """It has none of the caller's modes, hooks, checkpoints, transforms, autocast or memory pool.

    A ThreadPoolExecutor would refuse the work once the main thread has ended.
    """
    outcome: Future[Verdict | None] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the check's tensors
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="fusedact check")
    thread.start()
    thread.join()
    return outcome.result()


def _verdict(
    kernel: UncheckedKernel,
    op: str,
    activation: Activation,
    trials: Iterable[Trial] | None,
    stream: torch.cuda.Stream | None,
) -> Verdict | None:
    """A trial that passes clears every kernel in it. One that fails shows which is wrong only if the rest are cleared.

    If it does not, the verdict holds for this op and activation alone, since others may share the kernel.
    """

    def key(code: str) -> Key:
        return code, processor_name(kernel.device), __version__, _fingerprint(activation.definition)

    in_this_company = (*key(kernel.code), op, activation.name)
    verdict = verdicts.lookup(key(kernel.code)) or verdicts.lookup(in_this_company)
    if verdict is not None or trials is None:
        return verdict
    verdict, codes = _first_trial_with(kernel, trials, stream)
    unjudged = {code for code in codes if verdicts.lookup(key(code)) is None}
    if verdict.fault is None:
        for code in unjudged:
            verdicts.store(key(code), verdict)
        trust.grant(unjudged, kernel.device)
    else:
        is_alone = all(verdicts.lookup(key(code)) == Verdict(None) for code in codes - {kernel.code})
        verdicts.store(key(kernel.code) if is_alone else in_this_company, verdict)
    return verdict


def _first_trial_with(
    kernel: UncheckedKernel, trials: Iterable[Trial], stream: torch.cuda.Stream | None
) -> tuple[Verdict, set[str]]:
    """The verdict of the first trial that runs this kernel, and the kernels in it that were not trusted."""
    with contextlib.ExitStack() as stack:
        if stream is not None:  # the caller's, whose cached memory can then be used
            torch.cuda.set_device(stream.device)
            stack.enter_context(torch.cuda.stream(stream))
        # The caller may be autograd's own thread for this device, and it waits for ours.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.no_grad())
        if torch.is_anomaly_enabled():  # data outside an activation's domain has gradients of NaN
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        for trial in trials:
            with trust.dry_run() as sources:
                trial.rehearse()
            if kernel.source in sources:
                with trust.trial_run() as codes:
                    fault = trial.fault()
                if kernel.code in codes:
                    return Verdict(fault), codes
    raise LookupError("no trial ran it")


@cache
def _fingerprint(definition: Definition) -> str:
    """A verdict on a user's activation holds only while its reference gives the same values and gradients."""
    if not definition.digest:
        return ""
    # On a GPU, the gradient would wait for autograd's thread, which may be waiting for this one.
    z = torch.linspace(-8, 8, 257, dtype=torch.float32, device="cpu", requires_grad=True)
    try:
        with trust.trial_run():
            y = definition.reference(z.clone(), *definition.defaults.values())
            gradients = torch.autograd.grad(y.sum(), z) if y.requires_grad else ()
    except Exception:  # it runs only on a GPU
        return definition.digest
    return hashlib.sha256(repr([each.tolist() for each in (y, *gradients)]).encode()).hexdigest()
