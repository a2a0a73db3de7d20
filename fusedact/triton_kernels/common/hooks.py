"""The hooks with which other libraries, such as vLLM and the Proton profiler, watch Triton compile and launch."""

from __future__ import annotations

import inspect
import json
from functools import partial
from typing import Any

from fusedact.language import runtime_knobs


def launches_are_watched() -> bool:
    # Each is a chain of hooks, unless a user has replaced it with a single function or with None.
    on_enter, on_exit = runtime_knobs.launch_enter_hook, runtime_knobs.launch_exit_hook
    return bool(getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit))


def compilation_can_be_vetoed() -> bool:
    """A `jit_cache_hook` that returns True makes Triton skip the compilation, and the launch too, without an error."""
    return getattr(runtime_knobs, "jit_cache_hook", None) is not None and not runtime_knobs.interpret


def allow_compile_hooks(kernel: Any) -> None:
    """Let `kernel` compile while `jit_cache_hook` or `jit_post_compile_hook` is set.

    Triton writes a kernel's constants as JSON for these hooks, and raises on those that JSON cannot hold: our epilogues
    and activations, and Gluon's layouts. The hooks are given their names instead. No other kernel is affected.
    """
    call_hook = getattr(kernel, "_call_hook", None)
    if inspect.ismethod(call_hook):  # it is no longer a method once it has been replaced
        kernel._call_hook = partial(_call_hook_with_json, call_hook)


def _call_hook_with_json(call_hook: Any, hook: Any, *args: Any, **kwargs: Any) -> Any:
    if not hook:
        return None
    try:
        call_hook(lambda **_: None, *args, **kwargs)  # a dry run, so that a TypeError cannot be the hook's own
    except TypeError:
        call = inspect.signature(call_hook).bind(hook, *args, **kwargs)
        call.arguments["constants"] = {path: _as_json(value) for path, value in call.arguments["constants"].items()}
        return call_hook(*call.args, **call.kwargs)
    return call_hook(hook, *args, **kwargs)


def _as_json(constant: Any) -> Any:
    return json.loads(json.dumps(getattr(constant, "value", constant), default=str))
