"""Every private PyTorch name that fusedact uses, each with a public stand-in or a way to do without it.

A release of PyTorch that drops one costs speed and one warning. Ruff keeps such names out of the other files. This
file imports nothing else of fusedact, so that any other file can import it.

Where a private function exists, our name is bound directly to it, because the callers count nanoseconds.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.traceback import get_current_meta
from torch.nn.utils.weight_norm import WeightNorm

NAMES: dict[str, bool] = {}  # each name that has been looked up, as "module:attribute", and whether it was found
_warned = False


def _find(name: str, stand_in: Any = None) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        NAMES[name] = False
        return stand_in
    NAMES[name] = True
    return found


def _warn_once() -> None:
    global _warned
    missing = [name.replace(":", ".") for name, found in NAMES.items() if not found]
    if missing and not _warned:
        _warned = True
        warnings.warn(
            f"PyTorch {torch.__version__} lacks {', '.join(missing)}. fusedact gives the same results, but may be "
            "slower. A later release of fusedact may support this PyTorch in full",
            RuntimeWarning,
            stacklevel=2,
        )


# Settings. The public forms are properties or wrappers, which take several times as long.


def _public_fp32_precision(backend: str, flag: str) -> str:
    settings: Any = torch.backends.cuda.matmul if flag == "matmul" else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return settings.fp32_precision


fp32_precision: Callable[[str, str], str] = _find("torch._C:_get_fp32_precision_getter", _public_fp32_precision)
onednn_enabled: Callable[[], bool] = _find("torch._C:_get_mkldnn_enabled", lambda: torch.backends.mkldnn.enabled)
cudnn_enabled: Callable[[], bool] = _find("torch._C:_get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)
cudnn_deterministic: Callable[[], bool] = _find(
    "torch._C:_get_cudnn_deterministic", lambda: torch.backends.cudnn.deterministic
)
deterministic_algorithms: Callable[[], bool] = _find(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)

# TorchScript is being removed from PyTorch name by name. Nothing is lost with one, so there is no warning.
_jit = vars(torch.jit) if hasattr(torch, "jit") else {}
JIT_QUERIES = [_jit[name] for name in ("is_scripting", "is_tracing") if name in _jit]
SCRIPT_MODULES: tuple[type, ...] = (_jit["ScriptModule"],) if "ScriptModule" in _jit else ()
is_jit_tracing: Callable[[], object] = getattr(torch._C, "_get_tracing_state", _jit.get("is_tracing", bool))

current_cuda_device: Callable[[], int] = torch.cuda.current_device
if torch.backends.cuda.is_built():
    current_cuda_device = _find("torch._C:_cuda_getDevice", current_cuda_device)

# Keeps the GPU busy for some cycles. Without it, a measured GPU time includes the host's time to launch.
cuda_sleep: Callable[[int], None] = _find("torch.cuda:_sleep", lambda cycles: None)


# Autocast.


def _autocast_query() -> Callable[[], bool]:
    private = _find("torch._C:_is_any_autocast_enabled")
    accelerator = torch.accelerator.current_accelerator()
    kind = accelerator.type if accelerator and torch.amp.is_autocast_available(accelerator.type) else "cuda"
    if private is None:
        kinds = dict.fromkeys(["cpu", "cuda", "xla", kind])
        return lambda: any(map(torch.is_autocast_enabled, kinds))
    if kind == "cuda":
        return private
    return lambda: private() or torch.is_autocast_enabled(kind)  # the private function overlooks MPS, among others


@contextlib.contextmanager
def _public_autocast_disabled() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


is_any_autocast_enabled = _autocast_query()  # for the devices that can hold real tensors in this build of PyTorch
autocast_disabled = _find("torch._C:_DisableAutocast", _public_autocast_disabled)


# Tensors.


def _public_has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _public_is_zero_tensor(tensor: Tensor) -> bool:
    return tensor.data_ptr() == 0 and tensor.numel() > 0 and not tensor.is_meta


has_storage: Callable[[Tensor], bool] = _find("torch._C:_has_storage", _public_has_storage)
is_zero_tensor: Callable[[Tensor], bool] = _find("torch:Tensor._is_zerotensor", _public_is_zero_tensor)
may_be_view: Callable[[Tensor], bool] = _find("torch:Tensor._is_view", lambda tensor: True)

PLAIN_TYPES = (Tensor, nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether kernels can read this tensor's memory: it is no subclass, wrapper of vmap's, or lazy zero or negation."""
    if type(tensor) not in PLAIN_TYPES or not has_storage(tensor):
        return False
    return not (tensor.is_nested or tensor.is_neg() or is_zero_tensor(tensor))


# The classes with which torch.compile traces. One that is missing counts as any other subclass, which runs unfused.
_fake_tensor = _find("torch._subclasses.fake_tensor:FakeTensor")
_functional_tensor = _find("torch._subclasses.functional_tensor:FunctionalTensor")
TRACING_TYPES: tuple[type, ...] = tuple(cls for cls in (_fake_tensor, _functional_tensor) if cls is not None)


# Copy-on-write marks, through which a frozen model sees writes to its weights. Without them it takes no snapshots.

_lazy_clone = _find("torch:_lazy_clone", lambda tensor: None)
is_copy_on_write: Callable[[Tensor], bool] = _find("torch._C:_is_cow_tensor", lambda tensor: False)
_storage_users = _find("torch._C:_storage_Use_Count", lambda address: 0)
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


# Without it, the saved tensors live until backward returns.
clear_saved_tensors: Callable[[Any], None] = _find(
    "torch.autograd.function:BackwardCFunction.maybe_clear_saved_tensors", lambda ctx: None
)


# PyTorch's choice of kernel, on which the strides of a result depend.

_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
_select_convolution = _find("torch._C:_select_conv_backend")
_format_of_convolution = _find("torch._C:_conv_determine_backend_memory_format")
_select_batch_norm = _find("torch._C:_select_batch_norm_backend")


class _Hollow(Tensor):
    @classmethod
    def __torch_dispatch__(cls, op: object, *_: Any, **__: Any) -> None:  # type: ignore[override]
        raise RuntimeError(f"{op} cannot run on a tensor without memory")


def hollow_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return _wrapper_subclass(_Hollow, shape, strides=strides, dtype=dtype, device=device)


def convolves_in_channels_last(input: Tensor, weight: Tensor, *geometry: object) -> bool:
    """For factors of which one is in that format. `geometry` has aten.convolution's arguments after the bias."""
    if input.device.type not in ("cpu", "cuda"):
        return True
    kernel = _select_convolution(input, weight, None, *geometry)
    return _format_of_convolution(input, weight, kernel) != torch.contiguous_format


def normalizes_natively(input: Tensor, parameter: Tensor, training: bool) -> bool:
    """Whether BatchNorm runs neither cuDNN nor MIOpen, where its parameters and statistics are like `parameter`."""
    return _select_batch_norm(input, *[parameter] * 4, training, 1e-5).name == "Native"


# Transforms and dispatch modes. Nothing public stands in for these, and kernels are only safe with all of them.

_ESSENTIAL = {
    name: _find(name)
    for name in (
        "torch._C:_are_functorch_transforms_active",
        "torch.autograd.forward_ad:_current_level",
        "torch._C:_len_torch_dispatch_stack",
        "torch.utils._python_dispatch:_disable_current_modes",
        "torch._C:_SetExcludeDispatchKeyGuard",
        "torch._C:DispatchKey.AutogradFunctionality",
    )
}
_functorch_is_active, _, _dispatch_stack_length, modes_disabled, _exclude_key, _autograd_key = _ESSENTIAL.values()


def _lack(found: dict[str, Any]) -> str | None:
    missing = [name.replace(":", ".") for name, value in found.items() if value is None]
    return f"this PyTorch lacks {', '.join(missing)}" if missing else None


OPS_OBSTACLE = _lack(_ESSENTIAL)  # why every op must run unfused, if it must
dispatch_mode_count: Callable[[], int] = _dispatch_stack_length or (lambda: 0)


def may_be_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active, or there is no telling. Dynamo traces this."""
    return OPS_OBSTACLE is not None or _functorch_is_active() or forward_ad._current_level >= 0


def autograd_enabled() -> contextlib.AbstractContextManager[Any]:
    """Let autograd record inside a registered op, where the dispatcher has switched it off."""
    return contextlib.nullcontext() if OPS_OBSTACLE else _exclude_key(_autograd_key, False)


_function_mode_count = _find("torch._C:_len_torch_function_stack", lambda: torch.overrides.has_torch_function((None,)))
_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
_default_device_mode = _find("torch.utils._device:DeviceContext")


def is_intercepted() -> bool:
    """Whether a TorchFunctionMode may expect to see a model's own calls. A default device touches only factories."""
    if not _function_mode_count():
        return False
    return _function_modes is None or any(type(mode) is not _default_device_mode for mode in _function_modes())


_dispatch_mode = _find("torch.utils._python_dispatch:TorchDispatchMode")


def noting_writes(note: Callable[[Tensor], None]) -> contextlib.AbstractContextManager[object]:
    """Within it, `note` gets each tensor that an op is about to write."""
    if _dispatch_mode is None:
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


# Checkpointing. Without these names, a checkpoint computes some fused matmuls again that it could have skipped.

saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: None)
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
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
    """Without Inductor's entry points, the graph runs as it is. They are looked up late, as they are slow to import."""
    compile_fx = _find("torch._inductor.compile_fx:compile_fx")
    list_mode_options = _find("torch._inductor:list_mode_options", lambda mode: {})
    _warn_once()
    if compile_fx is None:
        return graph.forward
    patches = {name.replace("-", "_"): value for name, value in (list_mode_options(mode) | options).items()}
    return compile_fx(graph, inputs, config_patches=patches)


# Vendors' kernels. Each is None where it is missing, and PyTorch's public ops then do the work.

addmm_activation = _find("torch:_addmm_activation")
cudnn_convolution_relu = _find("torch:cudnn_convolution_relu")
cudnn_convolution_add_relu = _find("torch:cudnn_convolution_add_relu")


def _onednn(name: str, stand_in: Any = None) -> Any:
    """A build without oneDNN is not expected to have its ops, so it gives no warning."""
    return _find(f"torch:ops.mkldnn.{name}", stand_in) if torch.backends.mkldnn.is_available() else stand_in


onednn_has_bfloat16: Callable[[], bool] = _onednn("_is_mkldnn_bf16_supported", lambda: False)
onednn_has_float16: Callable[[], bool] = _onednn("_is_mkldnn_fp16_supported", lambda: False)
onednn_may_use_acl: Callable[[], bool] = _onednn("_is_mkldnn_acl_supported", lambda: True)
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

HAS_ONEDNN_KERNELS = all([onednn_linear, onednn_linear_binary, onednn_convolution])
HAS_ONEDNN_PACKING = all(
    [
        onednn_pack_linear,
        onednn_pack_convolution,
        onednn_convolution_binary,
        onednn_convolution_binary_in_place,
        onednn_transposed_convolution,
        onednn_pack_transposed,
        _onednn_descriptor,
    ]
)


def onednn_format(packed: Tensor) -> bytes:
    """The same for two packed weights if they lie alike. The upper half of a word may be uninitialised padding."""
    return bytes(byte for index, byte in enumerate(_onednn_descriptor(packed).tolist()) if index % 8 < 4)


# Modules. The rewriter reads a module's own dictionaries by name, also in the code that it generates. It may do so
# only where MODULES_OBSTACLE is None.

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_FIELDS = ("_parameters", "_buffers", "_modules", "_compiled_call_impl", *(f"_{hooks}" for hooks in _HOOKS))


def _find_module_fields() -> dict[str, Any]:
    module = nn.Module()
    present = {f"torch.nn:Module.{field}": hasattr(module, field) for field in _FIELDS}
    NAMES.update(present)
    return {name: found or None for name, found in present.items()}


_global_hooks = {name: _find(name) for name in (f"torch.nn.modules.module:_global_{hooks}" for hooks in _HOOKS)}
GLOBAL_HOOKS = tuple(_global_hooks.values())
MODULES_OBSTACLE = _lack(_global_hooks | _find_module_fields())  # why every module must be called as it is, if it must


def has_hooks(module: nn.Module) -> bool:
    """Whether it has hooks of its own, or there is no telling."""
    return MODULES_OBSTACLE is not None or bool(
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


BATCH_NORMS = _find(
    "torch.nn.modules.batchnorm:_BatchNorm", (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
)


# Functions that the rewriter recognises in a model's code. One that it does not recognise ends a trace.

log_api_usage = _find("torch._C:_log_api_usage_once")
traceable_assert = _find("torch:_assert")

_op_modules = [_find(f"torch._C:{name}") for name in ("_nn", "_special", "_linalg", "_fft")]
_OP_MODULE_NAMES = {module.__name__ for module in _op_modules if module is not None}
_OP_PREFIX = torch.addmm.__qualname__.removesuffix("addmm")  # the private class whose methods are torch's functions


def is_native_op(builtin: Callable[..., Any]) -> bool:
    """Whether a built-in function is one of PyTorch's tensor operations."""
    return builtin.__module__ in _OP_MODULE_NAMES or (bool(_OP_PREFIX) and builtin.__qualname__.startswith(_OP_PREFIX))


# Nested containers. The stand-ins know only Python's own.


def _public_tree_map_only(cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(_public_tree_map_only(cls, function, item) for item in tree)
    if type(tree) is dict:
        return {key: _public_tree_map_only(cls, function, item) for key, item in tree.items()}
    return function(tree) if isinstance(tree, cls) else tree


def _public_tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(tree, leaves.append)
    return leaves


tree_map_only = _find("torch.utils._pytree:tree_map_only", _public_tree_map_only)
tree_leaves = _find("torch.utils._pytree:tree_leaves", _public_tree_leaves)

_warn_once()
