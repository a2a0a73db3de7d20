"""Every private PyTorch name that fusedact uses. Ruff keeps such names out of the other files.

If a release of PyTorch drops one, `OBSTACLE` says so, one warning is given, and everything runs unfused. This file
imports nothing else of fusedact, so that any other file can import it.

Where a private function exists, our name is bound directly to it, because the callers count nanoseconds.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.traceback import get_current_meta
from torch.nn.utils.weight_norm import WeightNorm

NAMES: dict[str, bool] = {}  # each name that has been looked up, as "module:attribute", and whether it was found


def _absent(*_: Any, **__: Any) -> None:
    """Takes a missing name's place, so that the way to the unfused route stays open."""


def _find(name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        found = _absent
    NAMES[name] = found is not _absent
    return found


# Settings. The public forms are properties or wrappers, which take several times as long.

fp32_precision: Callable[[str, str], str] = _find("torch._C:_get_fp32_precision_getter")
onednn_enabled: Callable[[], bool] = _find("torch._C:_get_mkldnn_enabled")
cudnn_enabled: Callable[[], bool] = _find("torch._C:_get_cudnn_enabled")
cudnn_deterministic: Callable[[], bool] = _find("torch._C:_get_cudnn_deterministic")
deterministic_algorithms: Callable[[], bool] = _find("torch._C:_get_deterministic_algorithms")

# TorchScript is being removed from PyTorch name by name. Nothing is lost with one, so there is no warning.
_jit = vars(torch.jit) if hasattr(torch, "jit") else {}
JIT_QUERIES = [_jit[name] for name in ("is_scripting", "is_tracing") if name in _jit]
SCRIPT_MODULES: tuple[type, ...] = (_jit["ScriptModule"],) if "ScriptModule" in _jit else ()
is_jit_tracing: Callable[[], object] = getattr(torch._C, "_get_tracing_state", _jit.get("is_tracing", bool))

current_cuda_device: Callable[[], int] = torch.cuda.current_device
if torch.backends.cuda.is_built():
    current_cuda_device = _find("torch._C:_cuda_getDevice")

cuda_sleep: Callable[[int], None] = _find("torch.cuda:_sleep")  # keeps the GPU busy for some cycles


# Autocast.


def _autocast_query() -> Callable[[], bool]:
    private = _find("torch._C:_is_any_autocast_enabled")
    accelerator = torch.accelerator.current_accelerator()
    kind = accelerator.type if accelerator and torch.amp.is_autocast_available(accelerator.type) else "cuda"
    if kind == "cuda":
        return private
    return lambda: private() or torch.is_autocast_enabled(kind)  # the private function overlooks MPS, among others


is_any_autocast_enabled = _autocast_query()  # for the devices that can hold real tensors in this build of PyTorch
autocast_disabled = _find("torch._C:_DisableAutocast")

_has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
AUTOCAST_WIDENS_RMS_NORM = _has_kernel("aten::rms_norm", "AutocastCUDA") is not False  # it is False in torch 2.11


# Tensors.

has_storage: Callable[[Tensor], bool] = _find("torch._C:_has_storage")
is_zero_tensor: Callable[[Tensor], bool] = _find("torch:Tensor._is_zerotensor")
may_be_view: Callable[[Tensor], bool] = _find("torch:Tensor._is_view")

PLAIN_TYPES = (Tensor, nn.Parameter)


wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")  # makes a tensor without memory
torch_functions_disabled = _find("torch._C:DisableTorchFunctionSubclass")
# `data_ptr` counts as asking to write, which copies a copy-on-write tensor. torch 2.11 has no other.
read_only_address = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)


def is_plain(tensor: Tensor) -> bool:
    """Whether kernels can read this tensor's memory: it is no subclass, wrapper of vmap's, or lazy zero or negation."""
    if type(tensor) not in PLAIN_TYPES or not has_storage(tensor):
        return False
    return not (tensor.is_nested or tensor.is_neg() or is_zero_tensor(tensor))


# The classes with which torch.compile traces.
TRACING_TYPES: tuple[type, ...] = (
    _find("torch._subclasses.fake_tensor:FakeTensor"),
    _find("torch._subclasses.functional_tensor:FunctionalTensor"),
)


# Copy-on-write marks, through which a frozen model sees writes to its weights.

_lazy_clone = _find("torch:_lazy_clone")
is_copy_on_write: Callable[[Tensor], bool] = _find("torch._C:_is_cow_tensor")
_storage_users = _find("torch._C:_storage_Use_Count")
thread_frames = sys._current_frames


def mark_copy_on_write(tensor: Tensor) -> bool:
    """Make `is_copy_on_write` true of its storage until the next write to it, if that can be done."""
    if _RESIZE_IGNORES_MARKS:
        _unmark_before_resizing()
    try:
        _lazy_clone(tensor.detach())  # the clone is dropped at once, so a write has nothing to copy
    except RuntimeError:  # the memory is mapped, shared or another library's
        return False
    return is_copy_on_write(tensor)  # on a GPU, PyTorch may have made a real copy instead


# These releases leave a marked storage broken once it has grown: the next write to it, or torch.save, fails an assert.
_RESIZE_IGNORES_MARKS = "2.12" <= torch.__version__ < "2.16"


@functools.cache
def _unmark_before_resizing() -> None:
    """On the classes, because any alias can resize a weight, and an instance's attribute would be pickled."""

    def wrap(cls: type, name: str) -> None:
        resize = getattr(cls, name)

        @functools.wraps(resize)
        def unmark_and_resize(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_plain = type(self) in (Tensor, nn.Parameter) and not torch.compiler.is_compiling() and has_storage(self)
            storage = self.untyped_storage() if is_plain else self
            if "fusedact_mark" in vars(storage):
                storage.data_ptr()  # counts as asking to write
            return resize(self, *args, **kwargs)

        setattr(cls, name, unmark_and_resize)

    wrap(Tensor, "resize_")
    wrap(Tensor, "resize_as_")
    wrap(torch.UntypedStorage, "resize_")  # FSDP resizes its weights' storages at every call


def move_to_own_memory(tensor: Tensor) -> torch.UntypedStorage | None:
    """Move it and all its aliases to memory that PyTorch allocated, if that can be done. Returns what it left."""
    storage: Any = tensor.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(left := storage.clone())
        return left
    if _storage_users(storage._cdata) != 2:  # the tensor and `storage`. In torch 2.11, an alias could not follow
        return None
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.new_empty(0).set_(storage.clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return storage


# Frees the saved tensors before backward returns.
clear_saved_tensors: Callable[[Any], None] = _find(
    "torch.autograd.function:BackwardCFunction.maybe_clear_saved_tensors"
)
keeps_graph: Callable[[], bool] = _find("torch._C:_autograd._get_current_graph_task_keep_graph")
assert_async: Callable[[Tensor, str], None] = _find("torch:_assert_async")


# PyTorch's choice of kernel, on which the strides of a result depend.

_select_convolution = _find("torch._C:_select_conv_backend")
_format_of_convolution = _find("torch._C:_conv_determine_backend_memory_format")
_select_batch_norm = _find("torch._C:_select_batch_norm_backend")


class _Hollow(Tensor):
    @classmethod
    def __torch_dispatch__(cls, op: object, *_: Any, **__: Any) -> None:  # type: ignore[override]
        raise RuntimeError(f"{op} cannot run on a tensor without memory")


def hollow_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return wrapper_subclass(_Hollow, shape, strides=strides, dtype=dtype, device=device)


def convolves_in_channels_last(input: Tensor, weight: Tensor, *geometry: object) -> bool:
    """For factors of which one is in that format. `geometry` has aten.convolution's arguments after the bias."""
    if input.device.type not in ("cpu", "cuda"):
        return True
    kernel = _select_convolution(input, weight, None, *geometry)
    return _format_of_convolution(input, weight, kernel) != torch.contiguous_format


def normalizes_natively(input: Tensor, parameter: Tensor, training: bool) -> bool:
    """Whether BatchNorm runs neither cuDNN nor MIOpen, where its parameters and statistics are like `parameter`."""
    return _select_batch_norm(input, *[parameter] * 4, training, 1e-5).name == "Native"


# Transforms and dispatch modes.

_functorch_is_active = _find("torch._C:_are_functorch_transforms_active")
_find("torch.autograd.forward_ad:_current_level")
dispatch_mode_count: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack")
modes_disabled = _find("torch.utils._python_dispatch:_disable_current_modes")
_exclude_key = _find("torch._C:_SetExcludeDispatchKeyGuard")
_autograd_key = _find("torch._C:DispatchKey.AutogradFunctionality")


def may_be_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active, or there is no telling. Dynamo traces this."""
    return OBSTACLE is not None or _functorch_is_active() or forward_ad._current_level >= 0


def autograd_enabled() -> contextlib.AbstractContextManager[Any]:
    """Let autograd record inside a registered op, where the dispatcher has switched it off."""
    return contextlib.nullcontext() if OBSTACLE else _exclude_key(_autograd_key, False)


_function_mode_count = _find("torch._C:_len_torch_function_stack")
_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
_default_device_mode = _find("torch.utils._device:DeviceContext")


def is_intercepted() -> bool:
    """Whether a TorchFunctionMode may expect to see a model's own calls. A default device touches only factories."""
    return bool(_function_mode_count()) and any(type(mode) is not _default_device_mode for mode in _function_modes())


_dispatch_mode = _find("torch.utils._python_dispatch:TorchDispatchMode")


def noting_writes(note: Callable[[Tensor], None]) -> contextlib.AbstractContextManager[object]:
    """Within it, `note` gets each tensor that an op is about to write."""
    if OBSTACLE:
        return contextlib.nullcontext()

    class Writes(_dispatch_mode):  # type: ignore[misc, valid-type]
        supports_higher_order_operators = True  # such as flex_attention, which have no schema and write nothing

        def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
            formals = op._schema.arguments if hasattr(op, "_schema") else ()
            actuals = dict(zip((formal.name for formal in formals), args), **kwargs or {})
            for target in tree_leaves([actuals.get(formal.name) for formal in formals if formal.is_write]):
                if isinstance(target, Tensor):
                    note(target)
            return op(*args, **kwargs or {})

    return Writes()


# Checkpointing.

saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_POLICY_MODES = [_find(f"torch.utils.checkpoint:_{kind}TorchDispatchMode") for kind in ("Caching", "Cached")]


def checkpoint_hook() -> Callable[..., Any] | None:
    """The hook that packs saved tensors now, if it is a non-reentrant checkpoint's."""
    hooks = saved_tensor_hooks(False)
    if hooks is None:
        return None
    is_checkpoints = getattr(hooks[0], "__qualname__", "").startswith(("_checkpoint_hook.", "_recomputation_hook."))
    return hooks[0] if is_checkpoints else None


def checkpoint_of(hook: Callable[..., Any]) -> tuple[object, bool]:
    """The hook's checkpoint, or None if there is no telling, and whether the hook is that of a recomputation."""
    function: Any = inspect.unwrap(hook)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def watch_for_edits(tensor: Tensor) -> Callable[[], bool]:
    """Tells whether the tensor or a view of it has been edited since. It keeps the version counter, and no memory."""
    with modes_disabled():
        witness = tensor.detach()
        witness.data = tensor.new_empty(0)
    version = witness._version
    return lambda: witness._version != version


def watching_checkpoint() -> Literal["selective", "compiled"] | None:
    """The kind of checkpoint whose policy is asked about each op. torch.compile gives an ordinary one a policy too."""
    policies = [getattr(mode, "policy_fn", None) for mode in _dispatch_modes() if type(mode) in _POLICY_MODES]
    if any(getattr(policy, "__name__", None) != "_always_prefer_recompute" for policy in policies):
        return "selective"
    return "compiled" if policies or "recompute" in get_current_meta() else None  # torch 2.11 tags the graph's nodes


# Compilers.


def _constant_result(function: Callable[..., bool]) -> Callable[..., bool]:
    """torch.compiler.assume_constant_result, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant_result  # torch 2.11's Dynamo reads it as true under a plain compile
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@_constant_result  # torch 2.11's Dynamo cannot trace it
def is_autocast_available(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def is_dynamo_wrapper(function: Callable[..., Any]) -> bool:
    """Whether torch.compile or torch.compiler.disable returned it, or it has copied such a function's attributes."""
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiled_function(function: Callable[..., Any]) -> bool:
    """Whether torch.compile returned it."""
    return is_dynamo_wrapper(function) and not getattr(function, "_torchdynamo_disable", False)


def compile_with_inductor(
    graph: torch.fx.GraphModule, inputs: Any, mode: str, options: dict[str, Any]
) -> Callable[..., Any]:
    """Inductor's entry points are looked up late, as they are slow to import."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = {name.replace("-", "_"): value for name, value in (list_mode_options(mode) | options).items()}
    return cast(Callable[..., Any], compile_fx(graph, inputs, config_patches=patches))


# Vendors' kernels.

addmm_activation = _find("torch:_addmm_activation")
cudnn_convolution_relu = _find("torch:cudnn_convolution_relu")
cudnn_convolution_add_relu = _find("torch:cudnn_convolution_add_relu")


def _onednn(name: str) -> Any:
    """A build without oneDNN is not expected to have its ops, and they are never called there."""
    return _find(f"torch:ops.mkldnn.{name}") if torch.backends.mkldnn.is_available() else _absent


onednn_has_bfloat16: Callable[[], bool] = _onednn("_is_mkldnn_bf16_supported")
onednn_has_float16: Callable[[], bool] = _onednn("_is_mkldnn_fp16_supported")
onednn_may_use_acl: Callable[[], bool] = _onednn("_is_mkldnn_acl_supported")
onednn_linear = _onednn("_linear_pointwise.default")
onednn_linear_binary = _onednn("_linear_pointwise.binary")
onednn_convolution = _onednn("_convolution_pointwise.default.op")  # `op` skips a Python wrapper
onednn_convolution_binary = _onednn("_convolution_pointwise.binary.op")
onednn_convolution_binary_in_place = _onednn("_convolution_pointwise_.binary.op")
onednn_transposed_convolution = _onednn("_convolution_transpose_pointwise.default.op")
onednn_pack_transposed = _onednn("_reorder_convolution_transpose_weight")
onednn_pack_linear = _onednn("_reorder_linear_weight")
onednn_pack_convolution = _onednn("_reorder_convolution_weight")
_onednn_descriptor = _onednn("_get_mkldnn_serialized_md")


def onednn_format(packed: Tensor) -> bytes:
    """The same for two packed weights if they lie alike. The upper half of a word may be uninitialised padding."""
    return bytes(byte for index, byte in enumerate(_onednn_descriptor(packed).tolist()) if index % 8 < 4)


# Modules. The rewriter reads a module's own dictionaries by name, also in the code that it generates.

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_FIELDS = ("_parameters", "_buffers", "_modules", "_compiled_call_impl", *(f"_{hooks}" for hooks in _HOOKS))
NAMES.update({f"torch.nn:Module.{field}": hasattr(nn.Module(), field) for field in _FIELDS})
GLOBAL_HOOKS = tuple(_find(f"torch.nn.modules.module:_global_{hooks}") for hooks in _HOOKS)


def has_hooks(module: nn.Module) -> bool:
    """Whether it has hooks of its own, or there is no telling."""
    return OBSTACLE is not None or bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run in its forward pass."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def weight_norm_hook(module: nn.Module) -> WeightNorm | None:
    """The hook of `torch.nn.utils.weight_norm`, if the module has no other."""
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return None
    hooks = list(module._forward_pre_hooks.values())
    return hooks[0] if len(hooks) == 1 and type(hooks[0]) is WeightNorm else None


def hooks_source(namespace: str) -> str:
    """`has_hooks` as an expression, given one for the module's `__dict__`."""
    return " or ".join(f"{namespace}['_{hooks}']" for hooks in _HOOKS)


def is_compiled_module(module: nn.Module) -> bool:
    """Whether its `compile` method has been called."""
    return module._compiled_call_impl is not None


def compiled_module_source(namespace: str) -> str:
    """`is_compiled_module` as an expression, given one for the module's `__dict__`."""
    return f"'_compiled_call_impl' in {namespace} and {namespace}['_compiled_call_impl']"


BATCH_NORMS = _find("torch.nn.modules.batchnorm:_BatchNorm")


# Functions that the rewriter recognises in a model's code. One that it does not recognise ends a trace.

log_api_usage = _find("torch._C:_log_api_usage_once")
traceable_assert = _find("torch:_assert")

_op_modules = [_find(f"torch._C:{name}") for name in ("_nn", "_special", "_linalg", "_fft")]
_OP_MODULE_NAMES = {module.__name__ for module in _op_modules}
_OP_PREFIX = torch.addmm.__qualname__.removesuffix("addmm")  # the private class whose methods are torch's functions


def is_native_op(builtin: Callable[..., Any]) -> bool:
    """Whether a built-in function is one of PyTorch's tensor operations."""
    return builtin.__module__ in _OP_MODULE_NAMES or (bool(_OP_PREFIX) and builtin.__qualname__.startswith(_OP_PREFIX))


# Nested containers.

tree_map_only = _find("torch.utils._pytree:tree_map_only")
tree_leaves = _find("torch.utils._pytree:tree_leaves")


_missing = [name.replace(":", ".") for name, found in NAMES.items() if not found]
OBSTACLE = f"this PyTorch lacks {', '.join(_missing)}" if _missing else None  # why nothing can be fused
if OBSTACLE:
    _message = f"fusedact runs everything unfused, because {OBSTACLE}. A later release of fusedact may support it"
    warnings.warn(_message, RuntimeWarning, stacklevel=2)
