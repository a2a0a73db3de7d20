"""From LLVM's text to code that PyTorch's threads can run. llvmlite is loaded when the first kernel is compiled."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedact.backends.cpu.target import Target

_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")

_names = itertools.count()
_compiling = threading.Lock()
if sys.platform != "win32":  # a child would inherit LLVM's locks from a thread that it does not have
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Loaded(NamedTuple):
    address: int
    digest: str  # of the machine code
    library: object  # which owns the memory


def load(text: str, target: Target) -> Loaded:
    """Raises if the processor lacks an instruction, or if the code needs a symbol that the process lacks."""
    with _compiling:
        llvm = _llvm()
        present = llvm.get_host_cpu_features() if sys.platform != "darwin" else {"neon": True}  # macOS lists none
        if missing := [feature for feature in target.features if not present.get(feature)]:
            raise RuntimeError(f"the processor lacks {', '.join(missing)}")
        image = machine_code(text, target, llvm.get_process_triple())
        library = llvm.JITLibraryBuilder().add_object_img(image).export_symbol("kernel").link(_jit(), str(next(_names)))
        return Loaded(library["kernel"], hashlib.sha256(image).hexdigest(), library)


def machine_code(text: str, target: Target, triple: str) -> bytes:
    """An object file. The text is vector code already, so of the optimiser only the cheapest passes run."""
    llvm = _llvm()
    features = ",".join(f"+{feature}" for feature in target.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features, opt=2, jit=True)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return machine.emit_object(module)


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@cache
def _jit() -> Any:
    return _llvm().create_lljit_compiler(suppress_errors=True)


@cache
def parallel_for() -> Callable[[int, int, int, int, bytes], int]:
    """`(begin, end, grain, kernel, arguments)`, from PyTorch's stable C interface. ctypes releases the GIL for it."""
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _TORCH_LIBRARY)).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
    return function
